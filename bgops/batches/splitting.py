"""Splits off a job for one of several slots: it keeps the first rows of a range, and leaves the rest to others."""

from bgops.batches import transaction
from bgops.batches.protocol import Batches
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.steps.stops import Failed
from bgops.store import jobs
from bgops.store.jobs import Job
from bgops.store.slots import Slot

# These are lengths in batches. Long jobs need fewer splits, but other slots and `pause` wait while a job's end is
# found. That search therefore has a deadline, and a slot that has missed it keeps to short jobs.
_SHORT_JOB, _LONG_JOB = 8, 64
_LONG_SEARCH = 0.25


def batches_in_job(wanted: int, left: float, slots: float) -> int:
    """`left` is a guess at the operation's batches. Toward the end jobs get shorter, so slots finish together."""
    return min(wanted, max(int(left / (2 * slots)), 1) if left > 0 else _SHORT_JOB)


class JobSplitter:
    def __init__(self, connection: Connection, slot: Slot, step: Batches) -> None:
        self._connection, self._slot, self._step = connection, slot, step
        self._wanted, self._most = 1, _LONG_JOB

    def split(self, job: Job, *, batch_size: int, slots: float, lock_timeout: float) -> Job:
        """The caller holds the operation's row lock, so the next slot waits and then finds the rest."""
        connection, record = self._connection, job.operation
        left = (record.estimated_rows or 0) - jobs.totals(connection, record)[0]
        while True:
            batches = batches_in_job(self._wanted, left / batch_size, slots)
            is_long = batches > _SHORT_JOB
            try:
                with connection.rolled_back():
                    transaction.enter_walk(connection, record, self._slot, lock_timeout)
                    session = DeadlineSession(connection, _LONG_SEARCH) if is_long else connection
                    chunk = self._step.next_chunk(session, job.rest, batches * batch_size)
            except DatabaseError as error:
                if not is_long or classify(error) is not ErrorKind.DEADLINE:
                    raise Failed(error) from None
                self._wanted = self._most = _SHORT_JOB
            else:
                self._wanted = min(2 * self._wanted, self._most)
                return jobs.split(connection, job, chunk.span.high)
