"""Carves a job for one of several slots: it keeps the first rows of a range, and leaves the rest to the others."""

from bgops.db.failures import Trouble, trouble
from bgops.db.session import Connection
from bgops.engine import batch
from bgops.engine.batch import Failed, Phase
from bgops.errors import DatabaseError
from bgops.store import jobs
from bgops.store.jobs import Job
from bgops.store.slots import Slot
from bgops.work.protocol import Timed

# In batches. Long jobs cost less to carve, but other slots and `pause` wait while a job's end is found. So that
# search has a deadline, and a slot that has missed it keeps to short jobs.
_SHORT_JOB, _LONG_JOB = 8, 64
_LONG_SEARCH = 0.25


def batches_in_job(wanted: int, left: float, slots: float) -> int:
    """`left` is a guess at the operation's batches. Toward the end jobs get shorter, so slots finish together."""
    return min(wanted, max(int(left / (2 * slots)), 1) if left > 0 else _SHORT_JOB)


class Carver:
    def __init__(self, connection: Connection, slot: Slot) -> None:
        self._connection, self._slot = connection, slot
        self._wanted, self._most = 1, _LONG_JOB

    def carve(self, job: Job, *, batch_size: int, slots: float, lock_timeout: float) -> Job:
        """The caller holds the operation's row lock, so a slot that comes next finds the rest, not nothing."""
        connection, record = self._connection, job.operation
        left = (record.estimated_rows or 0) - jobs.totals(connection, record)[0]
        while True:
            batches = batches_in_job(self._wanted, left / batch_size, slots)
            is_long = batches > _SHORT_JOB
            try:
                with connection.probing():
                    batch.enter_walk(connection, record, self._slot, lock_timeout)
                    session = Timed(connection, _LONG_SEARCH) if is_long else connection
                    step = record.walk.step(session, job.rest, batches * batch_size)
            except DatabaseError as error:
                if not is_long or trouble(error) is not Trouble.DEADLINE:
                    raise Failed(error, Phase.WALK) from None
                self._wanted = self._most = _SHORT_JOB
            else:
                self._wanted = min(2 * self._wanted, self._most)
                return jobs.split(connection, job, step.span.high)
