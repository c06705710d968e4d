"""One batch: a transaction that moves a job's cursor and does the work on the rows that it passed."""

import time
from collections.abc import Mapping
from enum import Enum, auto

from bgops.batches import body
from bgops.batches.canary_keys import CanaryKeys
from bgops.batches.protocol import Batches
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, Range
from bgops.db.queries import query
from bgops.db.quoting import milliseconds, set_local
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.pacing.pacer import Allowance
from bgops.pacing.sizing import BatchStats
from bgops.steps.key_walk import WALKING, after_walking
from bgops.steps.stops import Failed
from bgops.steps.watch import RUN_DEFERRED
from bgops.store import jobs
from bgops.store.jobs import Job
from bgops.store.operations import Record
from bgops.store.slots import Slot

# A runner that freezes in mid-batch holds the application's rows for no longer than this.
_IDLE_LIMIT = "3s"


class Phase(Enum):
    WALK = auto()
    CURSOR = auto()
    WORK = auto()


class BatchFailed(Failed):
    def __init__(
        self,
        error: DatabaseError,
        phase: Phase,
        chunk: Chunk | None = None,
        read: int = 0,
        seconds: float = 0.0,
    ) -> None:
        super().__init__(error)
        self.phase, self.chunk, self.seconds = phase, chunk, seconds
        self.read = read  # the rows that it had read by then, if known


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


def run(
    connection: Connection, slot: Slot, job: Job, step: Batches, allowance: Allowance, *, checks_first: bool
) -> tuple[Chunk, BatchStats]:
    """With `checks_first`, it locks its tables and checks their signature before it writes, instead of afterwards."""
    record = job.operation
    phase, chunk, read = Phase.WALK, None, 0
    began = time.monotonic()
    try:
        chunk, rest = step.look_ahead(job.rest, allowance.rows), job.rest
        if allowance.skips_gap and chunk is None:
            rest = _from_first_row(connection, slot, job, step, allowance)
            began = time.monotonic()
        messages = connection.messages
        with connection.transaction(settings(record, slot, allowance.lock_timeout), WALKING, lazily=True):
            timed = DeadlineSession(connection, allowance.deadline)
            chunk = chunk or step.next_chunk(timed, rest, allowance.rows)
            conditions = step.select(timed, chunk.span)
            connection.send()

            phase = Phase.CURSOR
            jobs.move_cursor(
                connection, job, chunk, first=f"{after_walking(record.settings)}; {timed.limit()}"
            )

            phase = Phase.WORK
            if checks_first:
                step.require_runnable(timed)
                timed.run(step.signature.check)
            fetched = query("catalog.rows_fetched", tables=record.family) if allowance.wants_hint else None
            before = fetched and connection.run(fetched).rows[0]["rows"]
            canary = CanaryKeys(timed, step, chunk, conditions) if allowance.names_keys else None
            try:
                outcome = body.write(step, timed, chunk, conditions)
            except DatabaseError as error:
                if fetched and classify(error) in (ErrorKind.BAD_ROW, ErrorKind.LOCKED):
                    # These go in one message, because the backend may reset its counters once it is idle.
                    read = connection.run(f"ROLLBACK; {fetched}").rows[0]["rows"] - before
                raise
            if outcome.counted > allowance.most_changed:
                raise TooMany(chunk)
            if canary and outcome.counted:
                jobs.add_canary_keys(connection, job, canary.changed())

            worked_at = time.monotonic()
            counting = jobs.count_written(job, outcome.changed, outcome.counted, outcome.written)
            check = "" if checks_first else f"{step.signature.check}; "
            deferred = connection.commit_after(f"{timed.limit()}; {RUN_DEFERRED}; {check}{counting}")[
                "seconds"
            ]
    except DatabaseError as error:
        shown = step.after_error(error, chunk) if chunk and phase is Phase.WORK else error
        raise BatchFailed(shown, phase, chunk, read, time.monotonic() - began) from None
    network = (connection.messages - messages) * connection.fastest_reply
    committing = max(time.monotonic() - worked_at - deferred, 0)
    return chunk, BatchStats(chunk.rows, outcome.counted, worked_at - began + deferred, committing, network)


def _from_first_row(
    connection: Connection, slot: Slot, job: Job, step: Batches, allowance: Allowance
) -> Range:
    """This locks no row, so it may take longer than a batch."""
    unhurried = {**settings(job.operation, slot, allowance.lock_timeout), "statement_timeout": "10min"}
    with connection.transaction(unhurried, WALKING, read_only=True), connection.interruptible():
        return step.from_first_row(connection, job.rest)


def table_is_locked(connection: Connection, record: Record, slot: Slot, step: Batches) -> bool:
    """A locked table and a locked row give the same error, but planning the statement waits only for a table."""
    try:
        with connection.transaction(settings(record, slot, lock_timeout=0.01)):
            step.require_runnable(connection)
    except DatabaseError as error:
        if classify(error) is ErrorKind.TRANSIENT:
            raise
        return classify(error) is ErrorKind.LOCKED
    return False
