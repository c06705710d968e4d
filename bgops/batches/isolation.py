"""Narrows a failed batch down to the key that causes the failure, and sets that key aside."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bgops.batches import transaction
from bgops.batches.protocol import Batches
from bgops.batches.transaction import BatchFailed, Phase
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, RowName
from bgops.db.session import LOCAL_BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.pacing.clock import deadline_backoff
from bgops.pacing.pacer import Allowance, Pacer
from bgops.statuses import JobStatus
from bgops.steps.stops import Failed, Stop
from bgops.store import jobs, operations
from bgops.store.jobs import Job, Remaining
from bgops.store.slots import Slot
from bgops.units import format_duration
from bgops.waits import RECHECK, Hold, WaitKind

# A key that is locked or too slow waits, and is never dropped. When this many keys in a row must wait, setting
# more of them aside will not help, so the whole operation is held.
_MOST_STUCK_KEYS = {ErrorKind.LOCKED: 20, ErrorKind.DEADLINE: 3}
_MOST_FAILED_RETRIES = 3
MOST_WAITING_JOBS = 200
# After work that a lock then undid, a key waits this many times as long as that work took.
_WAIT_PER_WASTED_SECOND = 20
# Out of memory or locks, and over a configured limit. A smaller batch may well pass.
_TOO_LARGE = ("53200", "53400")


class Isolator:
    def __init__(self, connection: Connection, slot: Slot, step: Batches, pacer: Pacer, log: Log) -> None:
        self._connection, self._slot, self._step, self._pacer, self._log = connection, slot, step, pacer, log
        self._stuck_keys = self._failed_retries = 0
        self.has_missed_deadline = False

    def jobs_to_take(self, remaining: Remaining) -> list[JobStatus]:
        statuses = [JobStatus.PENDING] if remaining.waiting < MOST_WAITING_JOBS else []
        return statuses + ([JobStatus.WAITING] if self._failed_retries < _MOST_FAILED_RETRIES else [])

    def note_progress(self) -> None:
        self._stuck_keys = 0

    def narrow(self, job: Job, failed: BatchFailed, allowance: Allowance) -> bool:
        """Makes the next batch smaller or, once it is down to one key, sets that aside and returns True.

        Raises if no single key is to blame.
        """
        kind, chunk = classify(failed.error), failed.chunk
        self.has_missed_deadline |= kind is ErrorKind.DEADLINE
        if chunk and failed.phase is Phase.WORK:
            self._pacer.record_rollback(chunk.rows, failed.seconds)
        if failed.error.sqlstate in _TOO_LARGE and chunk and min(chunk.rows, allowance.rows) > 1:
            self._pacer.sizing = self._pacer.sizing.capped(min(chunk.rows, allowance.rows) // 2)
            return False
        if kind is ErrorKind.LOCKED and failed.phase is Phase.CURSOR:
            raise failed.error
        if kind not in (ErrorKind.BAD_ROW, *_MOST_STUCK_KEYS) or (
            failed.phase is Phase.WALK and kind is not ErrorKind.DEADLINE
        ):
            raise failed
        if kind in _MOST_STUCK_KEYS and transaction.table_is_locked(
            self._connection, job.operation, self._slot, self._step
        ):
            raise Failed(DatabaseError("the table is locked", "55P03"))
        if allowance.rows > 1:
            rows = max(min(chunk.rows, allowance.rows), 1) if chunk else allowance.rows
            too_slow = kind is ErrorKind.DEADLINE
            self._pacer.sizing = self._pacer.sizing.narrowed(rows, too_slow=too_slow, hint=failed.read)
            return False
        # If the range has no row, the statement itself is at fault.
        if chunk is None or not chunk.rows or failed.phase is not Phase.WORK:
            raise failed
        if kind is ErrorKind.BAD_ROW:
            self._set_aside(job, chunk, failed.error)
        else:
            self._postpone(job, chunk, failed, allowance)
        return True

    def _set_aside(self, job: Job, chunk: Chunk, error: DatabaseError) -> None:
        if chunk.rows > 1:
            error = DatabaseError(
                f"{error} (in one of the {chunk.rows:,} rows with this key)", error.sqlstate
            )
        name = self._name_of(chunk)
        with self._isolating(job, chunk) as key:
            jobs.set_aside(self._connection, key, error, rows=chunk.rows, name=name)
        self._log.event("bad row", logging.WARNING, operation=job.operation.id, sqlstate=error.sqlstate)

    def _postpone(self, job: Job, chunk: Chunk, failed: BatchFailed, allowance: Allowance) -> None:
        kind, record, key = classify(failed.error), job.operation, str(self._name_of(chunk))
        if kind is ErrorKind.LOCKED:
            hold = Hold(
                WaitKind.ROW_LOCK, f"another transaction has locked the row {key}, or a row that it needs"
            )
            wait = max(RECHECK, _WAIT_PER_WASTED_SECOND * (failed.seconds - allowance.lock_timeout))
        else:
            hold = Hold(WaitKind.DEADLINE, self._why_slow(key, chunk, allowance))
            wait = deadline_backoff(job.attempts)
        with self._isolating(job, chunk) as isolated:
            error = DatabaseError(hold.text(record.id), failed.error.sqlstate)
            attempts = job.attempts + (kind is ErrorKind.DEADLINE)
            jobs.postpone(self._connection, isolated, error, wait=wait, attempts=attempts)
        if job.was_waiting:
            self._failed_retries += 1
        else:
            self._stuck_keys += 1
            if self._stuck_keys >= _MOST_STUCK_KEYS[kind]:
                raise Stop(replace(hold, is_private=True))

    def _name_of(self, chunk: Chunk) -> RowName:
        return self._step.row_name(self._connection, chunk.span.high)

    def _why_slow(self, key: str, chunk: Chunk, allowance: Allowance) -> str:
        text = f"{key} cannot be done within the {format_duration(allowance.deadline)} batch timeout"
        if chunk.rows > 1:
            return f"{text}, because {chunk.rows:,} rows have that key or go with it"
        if side_effects := self._step.side_effects:
            advice = f". {self._step.if_too_slow}" if self._step.if_too_slow else ""
            return f"{text}. It sets off {', and '.join(side_effects[:5])}{advice}"
        return f"{text}. If the statement joins other tables, bgops plan names missing indexes"

    @contextmanager
    def _isolating(self, job: Job, chunk: Chunk) -> Iterator[Job]:
        """Splits off a job for just that key."""
        with self._connection.transaction({**LOCAL_BOOKKEEPING, "application_name": self._slot.tag}):
            operations.lock(self._connection, job.operation)
            yield jobs.split(self._connection, job, chunk.span.high)
