"""Narrows a failed batch down to the key that causes the failure, and sets that key aside."""

import logging
from collections.abc import Mapping

from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk
from bgops.db.session import BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.executor import batch
from bgops.executor.batch import Failed, Phase
from bgops.executor.stops import Stop
from bgops.log import Log
from bgops.pacing.pacer import Allowance, Pacer
from bgops.planning.steps import Step
from bgops.store import jobs, operations
from bgops.store.jobs import Job, JobStatus, Remaining
from bgops.store.slots import Slot
from bgops.waits import RECHECK, Hold, WaitKind

# A key that is locked or too slow waits, and is tried again later. It is never dropped.
_HOLDS: Mapping[ErrorKind, Hold] = {
    ErrorKind.LOCKED: Hold(
        WaitKind.ROW_LOCK, "another transaction has locked one of its rows, or a row that they refer to"
    ),
    ErrorKind.DEADLINE: Hold(WaitKind.DEADLINE, "a single key takes too long", seconds=5.0),
}
# When this many keys in a row must wait, setting more of them aside will not help, so the operation is held.
_MOST_STUCK_KEYS = {ErrorKind.LOCKED: 20, ErrorKind.DEADLINE: 3}
_MOST_FAILED_RETRIES = 3
MOST_WAITING_JOBS = 200


def hold_for_waiting_jobs(remaining: Remaining) -> Hold:
    hold = _HOLDS[classify(DatabaseError("", remaining.sqlstate or ""))]
    return Hold(hold.kind, hold.details, seconds=max(remaining.wait, RECHECK))


class Isolator:
    def __init__(self, connection: Connection, slot: Slot, step: Step, pacer: Pacer, log: Log) -> None:
        self._connection, self._slot, self._step, self._pacer, self._log = connection, slot, step, pacer, log
        self._stuck_keys = self._failed_retries = 0

    def jobs_to_take(self, remaining: Remaining) -> list[JobStatus]:
        statuses = [JobStatus.PENDING] if remaining.waiting < MOST_WAITING_JOBS else []
        return statuses + ([JobStatus.WAITING] if self._failed_retries < _MOST_FAILED_RETRIES else [])

    def note_progress(self) -> None:
        self._stuck_keys = 0

    def narrow(self, job: Job, failed: Failed, allowance: Allowance) -> bool:
        """Makes the next batch smaller or, once it is down to one key, sets that aside and returns True.

        Raises if no single key is to blame.
        """
        kind, chunk = classify(failed.error), failed.chunk
        if kind is ErrorKind.LOCKED and failed.phase is Phase.CURSOR:
            raise failed.error
        if kind not in (ErrorKind.BAD_ROW, *_HOLDS) or (
            failed.phase is Phase.WALK and kind is not ErrorKind.DEADLINE
        ):
            raise failed
        if kind in _HOLDS and batch.table_is_locked(self._connection, job.operation, self._slot, self._step):
            raise Failed(DatabaseError("the table is locked", "55P03"), Phase.WALK)
        if allowance.rows > 1:
            rows = max(min(chunk.rows, allowance.rows), 1) if chunk else allowance.rows
            too_slow = kind is ErrorKind.DEADLINE
            self._pacer.sizing = self._pacer.sizing.narrowed(rows, too_slow=too_slow, hint=failed.read)
            return False
        # If the range has no row, the statement itself is at fault.
        if chunk is None or not chunk.rows or failed.phase is not Phase.WORK:
            raise failed
        self._set_aside(job, chunk, failed.error)
        return True

    def _set_aside(self, job: Job, chunk: Chunk, error: DatabaseError) -> None:
        connection, kind = self._connection, classify(error)
        hold = _HOLDS.get(kind)
        with connection.transaction({**BOOKKEEPING, "application_name": self._slot.tag}):
            operations.lock(connection, job.operation)
            key = jobs.split(connection, job, chunk.span.high)
            if hold:
                jobs.set_aside(connection, key, DatabaseError(hold.text, error.sqlstate), wait=hold.seconds)
            else:
                jobs.set_aside(connection, key, error, wait=None)
        if hold is None:
            self._log.event("bad row", logging.WARNING, operation=job.operation.id, sqlstate=error.sqlstate)
        elif job.was_waiting:
            self._failed_retries += 1
        else:
            self._stuck_keys += 1
            if self._stuck_keys >= _MOST_STUCK_KEYS[kind]:
                raise Stop(hold)
