"""One batch: a transaction that moves a job's cursor and does the work on the rows that it passed."""

import time
from collections.abc import Mapping
from enum import Enum, auto

from bgops.db.failures import Trouble, trouble
from bgops.db.queries import query
from bgops.db.quoting import milliseconds, set_local
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.keys.walk import WALKING, Step, after_walking
from bgops.pacing.governor import Allowance
from bgops.pacing.sizing import Batch
from bgops.store import jobs
from bgops.store.jobs import Job
from bgops.store.operations import Record
from bgops.store.slots import Slot
from bgops.work.protocol import Timed, Work

# A runner that freezes in mid-batch holds the application's rows for no longer than this.
_IDLE_LIMIT = "3s"


class Phase(Enum):
    WALK = auto()
    CURSOR = auto()
    WORK = auto()


class Failed(Exception):
    """The batch was rolled back, or its COMMIT went unanswered."""

    def __init__(self, error: DatabaseError, phase: Phase, step: Step | None = None, read: int = 0) -> None:
        self.error, self.phase, self.step = error, phase, step
        self.read = read  # the rows that the work had read by then, if known


class TooMany(Exception):
    """The batch changed more rows than it was allowed to, and was rolled back."""

    def __init__(self, step: Step) -> None:
        self.step = step


def settings(record: Record, slot: Slot, lock_timeout: float) -> Mapping[str, object]:
    return {
        **record.settings,
        "application_name": slot.tag,
        "lock_timeout": milliseconds(lock_timeout),
        "statement_timeout": "10s",
        "idle_in_transaction_session_timeout": _IDLE_LIMIT,
    }


def enter_walk(connection: Connection, record: Record, slot: Slot, lock_timeout: float) -> None:
    """Makes the open transaction one in which keys can be read."""
    connection.run(f"{set_local(settings(record, slot, lock_timeout))}; {set_local(WALKING)}")


def require_same_table(unchanged: bool, record: Record) -> None:
    if not unchanged:
        raise DatabaseError(
            f"the table {record.table_name} was replaced, or its key changed type, since the operation was "
            "queued, so its cursors mean nothing; cancel it, and queue what is left with --again",
            "55000",
        )


def run(connection: Connection, slot: Slot, job: Job, work: Work, allowance: Allowance) -> tuple[Step, Batch]:
    record = job.operation
    phase, step, read = Phase.WALK, None, 0
    try:
        began = time.monotonic()
        step = work.look_ahead(job.rest, allowance.rows)
        with connection.transaction(settings(record, slot, allowance.lock_timeout), WALKING):
            timed = Timed(connection, allowance.deadline)
            step = step or record.walk.step(timed, job.rest, allowance.rows)
            conditions = record.walk.conditions(timed, step.span)

            # The walk has locked the table's name, so what is checked here stays true until COMMIT.
            phase = Phase.CURSOR
            first = f"{after_walking(record.settings)}; {timed.limit()}"
            unchanged = jobs.advance(
                connection, job, step, first, also=record.walk.unchanged(record.relation)
            )
            require_same_table(unchanged, record)

            phase = Phase.WORK
            fetched = query("catalog.rows_fetched", tables=record.family) if allowance.wants_hint else None
            before = fetched and connection.run(fetched).rows[0]["rows"]
            try:
                changed = work.run(timed, step, conditions)
            except DatabaseError as error:
                if fetched and trouble(error) in (Trouble.BAD_ROW, Trouble.LOCKED):
                    # In one message, as the backend may reset its counters as soon as it is idle.
                    read = connection.run(f"ROLLBACK; {fetched}").rows[0]["rows"] - before
                raise
            if changed > allowance.most_changed:
                raise TooMany(step)
            worked_at = time.monotonic()
            # Deferred triggers would otherwise run in COMMIT, which no timeout covers.
            deferred = jobs.commit(
                connection, job, changed, f"{timed.limit()}; SET CONSTRAINTS ALL IMMEDIATE"
            )
    except DatabaseError as error:
        raise Failed(error, phase, step, read) from None
    committing = max(time.monotonic() - worked_at - deferred, 0)
    return step, Batch(step.rows, changed, worked_at - began + deferred, committing)


def table_is_locked(connection: Connection, record: Record, slot: Slot, work: Work) -> bool:
    """A locked table and a locked row give the same error. Planning the statement waits only for the first."""
    try:
        with connection.transaction(settings(record, slot, lock_timeout=0.01)):
            connection.run(f"EXPLAIN {work.sql('NULL IS NULL')}")
    except DatabaseError as error:
        if trouble(error) is Trouble.PASSING:
            raise
        return trouble(error) is Trouble.LOCKED
    return False
