"""One batch: a transaction that moves a job's cursor and does the work on the rows that it passed."""

import time
from collections.abc import Mapping
from enum import Enum, auto

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, Range
from bgops.db.queries import query
from bgops.db.quoting import literal, milliseconds, set_local
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.executor import tally
from bgops.executor.canary_keys import CanaryKeys
from bgops.pacing.pacer import Allowance
from bgops.pacing.sizing import BatchStats
from bgops.planning.steps import Step
from bgops.store import jobs
from bgops.store.jobs import Job
from bgops.store.operations import Record
from bgops.store.slots import Slot
from bgops.walkers.protocol import WALKING, after_walking

# A runner that freezes in mid-batch holds the application's rows for no longer than this.
_IDLE_LIMIT = "3s"


class Phase(Enum):
    WALK = auto()
    CURSOR = auto()
    WORK = auto()


class Failed(Exception):
    """The batch was rolled back, or its COMMIT got no reply."""

    def __init__(
        self,
        error: DatabaseError,
        phase: Phase,
        chunk: Chunk | None = None,
        read: int = 0,
        seconds: float = 0.0,
    ) -> None:
        self.seconds = seconds
        self.error, self.phase, self.chunk = error, phase, chunk
        self.read = read  # the rows that the work had read by then, if known


class TooMany(Exception):
    """The batch changed more rows than it was allowed to, and was rolled back."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk


def settings(record: Record, slot: Slot, lock_timeout: float) -> Mapping[str, object]:
    return {
        **record.settings,
        "application_name": slot.tag,
        "bgops.operation": record.id,
        "bgops.step": record.step,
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
            f"queued, so its cursors are no longer valid; bgops show {record.id} lists the keys that are left, so "
            "cancel it and queue those",
            "55000",
        )


def run(
    connection: Connection, slot: Slot, job: Job, step: Step, allowance: Allowance
) -> tuple[Chunk, BatchStats]:
    record, walker = job.operation, step.walker
    phase, chunk, read = Phase.WALK, None, 0
    began = time.monotonic()
    try:
        chunk, rest = step.work.look_ahead(job.rest, allowance.rows), job.rest
        if allowance.skips_gap and chunk is None:
            rest = _from_first_row(connection, slot, job, step, allowance)
            began = time.monotonic()
        messages = connection.messages
        with connection.transaction(settings(record, slot, allowance.lock_timeout), WALKING):
            timed = DeadlineSession(connection, allowance.deadline)
            chunk = chunk or walker.next_chunk(timed, rest, allowance.rows)
            conditions = walker.conditions(timed, chunk.span)

            # The walk has locked the table's name, so what is checked here stays true until COMMIT.
            phase = Phase.CURSOR
            first = f"{after_walking(record.settings)}; {timed.limit()}"
            unchanged = jobs.advance(connection, job, chunk, first, also=walker.unchanged(record.relation))
            require_same_table(unchanged, record)

            phase = Phase.WORK
            fetched = query("catalog.rows_fetched", tables=step.family) if allowance.wants_hint else None
            before = fetched and connection.run(fetched).rows[0]["rows"]
            counting = tally.Tally(connection, step.work)
            canary = CanaryKeys(timed, walker, chunk, conditions) if allowance.names_keys else None
            try:
                step.work.saver.begin_batch(timed)
                changed = step.work.run(timed, chunk, conditions)
            except DatabaseError as error:
                if fetched and classify(error) in (ErrorKind.BAD_ROW, ErrorKind.LOCKED):
                    # These go in one message, because the backend may reset its counters once it is idle.
                    read = connection.run(f"ROLLBACK; {fetched}").rows[0]["rows"] - before
                raise
            written = counting.written(changed)
            counted = tally.total(written) if step.work.limits_count_every_table else changed
            if counted > allowance.most_changed:
                raise TooMany(chunk)
            if canary and counted:
                jobs.add_canary_keys(connection, job, canary.changed())
            worked_at = time.monotonic()
            exist = "".join(f"SELECT {literal(name)}::regclass; " for name in step.work.must_exist)
            # Deferred triggers would otherwise run in COMMIT, which no timeout covers.
            deferred = connection.commit_after(
                f"{timed.limit()}; {exist}SET CONSTRAINTS ALL IMMEDIATE; "
                f"{jobs.count_changed(job, changed, counted, written)}"
            )["seconds"]
    except DatabaseError as error:
        raise Failed(error, phase, chunk, read, time.monotonic() - began) from None
    network = (connection.messages - messages) * connection.fastest_reply
    committing = max(time.monotonic() - worked_at - deferred, 0)
    return chunk, BatchStats(chunk.rows, counted, worked_at - began + deferred, committing, network)


def _from_first_row(connection: Connection, slot: Slot, job: Job, step: Step, allowance: Allowance) -> Range:
    """This locks no row, so it may take longer than a batch."""
    patient = {**settings(job.operation, slot, allowance.lock_timeout), "statement_timeout": "10min"}
    with connection.transaction(patient, WALKING, read_only=True), connection.interruptible():
        return step.walker.from_first_row(connection, job.rest)


def table_is_locked(connection: Connection, record: Record, slot: Slot, step: Step) -> bool:
    """A locked table and a locked row give the same error, but planning the statement waits only for a table."""
    try:
        with connection.transaction(settings(record, slot, lock_timeout=0.01)):
            connection.run(f"EXPLAIN {step.work.sql(step.walker, step.walker.probe_condition())}")
    except DatabaseError as error:
        if classify(error) is ErrorKind.TRANSIENT:
            raise
        return classify(error) is ErrorKind.LOCKED
    return False
