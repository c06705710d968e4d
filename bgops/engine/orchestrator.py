"""Works one operation on one slot: carves its jobs, runs their batches, and answers trouble."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bgops.config import Database
from bgops.db.failures import Trouble, trouble, with_hint
from bgops.db.session import BOOKKEEPING, LEASING, Connection
from bgops.engine import batch, endings
from bgops.engine.batch import Failed, Phase, TooMany
from bgops.engine.carving import Carver
from bgops.engine.imported import Imported
from bgops.errors import DatabaseError
from bgops.keys.walk import Step
from bgops.log import Log
from bgops.pacing.governor import RECHECK, Allowance, Governor, Wait, most_slots
from bgops.pacing.health import Health
from bgops.pacing.sizing import Batch
from bgops.reconciler.sweep import SweepWork
from bgops.store import jobs, operations, slots
from bgops.store.jobs import Job
from bgops.store.operations import Ending, Glance, Record, Status
from bgops.store.slots import Slot
from bgops.work.batch import HandlerWork
from bgops.work.protocol import Hold, Work
from bgops.work.statement import StatementWork

# An operation's second and later slots go to whoever has none after this long.
_SPARE_SLICE = 0.5
# While a slot waits, it looks this often for a pause or new options.
_LOOK_EVERY = 0.2
# Beyond its deadline, a statement's reply may take this long before the connection counts as dead.
_SILENCE = 20.0

# When this many keys in a row are stuck, splitting does no better, and the operation holds.
_STUCK_KEYS = {Trouble.LOCKED: 20, Trouble.DEADLINE: 3}
_STUCK_RETRIES = 3
_MOST_WAITING_JOBS = 200
_WAITS = {Trouble.LOCKED: RECHECK, Trouble.DEADLINE: 5.0}
_REASONS = {
    Trouble.LOCKED: "a row lock: another transaction holds one of its rows, or a row that they refer to",
    Trouble.DEADLINE: "a faster statement: one key alone misses the batch's deadline; "
    "index what it joins or cascades to, or tune --batch-timeout",
}


@dataclass(frozen=True)
class Surroundings:
    """What a database's slots in one process share."""

    database: Database
    log: Log
    imported: Imported
    has_spare_work: Callable[[], None] = lambda: None
    health: Health = field(default_factory=Health)


def _work_of(record: Record, connection: Connection, around: Surroundings) -> Work:
    name = record.handler or ""
    if record.definition["kind"] == "sweep":
        reconciler = around.imported.reconcilers[name.removeprefix("reconciler:")]
        return SweepWork(reconciler, record, connection, around.database, around.log)
    if name:
        return HandlerWork(around.imported.handlers[name], record.definition, record.walk)
    return StatementWork(record.definition)


class _Over(Exception):
    def __init__(self, ending: Ending | None = None) -> None:
        self.ending = ending


class Orchestrator:
    def __init__(
        self, connection: Connection, slot: Slot, around: Surroundings, stop: threading.Event
    ) -> None:
        self._connection, self._slot, self._around, self._stop = connection, slot, around, stop
        self._record: Record = operations.load(connection, slot.operation)
        self._work = _work_of(self._record, connection, around)
        self._began = time.monotonic()
        self._slots, self._most_slots = 1, 1.0
        self._stuck_keys = self._stuck_retries = 0
        self._carver = Carver(connection, slot)
        self.governor = Governor(
            connection, self._record, slot, around.database.defaults, around.health, around.log
        )
        if self._work.first_size:
            self.governor.sizing = replace(self.governor.sizing, size=self._work.first_size)
        self.stuck_at = math.inf  # when the batch in flight is given up
        self.batches = 0
        self.gave_way = False

    def work(self) -> Ending | None:
        """Returns what should become of the operation, if not what its jobs say. Raises passing errors."""
        try:
            self._look()
            if not self._record.bounded:
                self._fix_range()
            while job := self._take_job():
                self._work_job(job)
        except _Over as over:
            return over.ending
        except jobs.Lost:
            pass
        except Failed as failed:
            return self._ending_for(failed.error)
        except Hold as hold:
            return Ending(Status.HELD, str(hold), hold=RECHECK)
        finally:
            self._work.close()
        return None

    def _look(self) -> Glance:
        """Ends the turn if the operation was stopped, or the slot should go to another."""
        glance = operations.glance(self._connection, self._record, self._slot.id)
        if self._stop.is_set() or glance is None or not glance.running or glance.over_capacity:
            raise _Over
        self.governor.follow(glance)
        self._connection.patience = self.governor.deadline + _SILENCE
        self._slots, self._most_slots = glance.slots, most_slots(self.governor.pacing, glance.canary_passed)
        if glance.older_slots >= self._most_slots:
            raise _Over
        if glance.bad_rows > self.governor.pacing.skip_errors:
            raise _Over(
                endings.for_bad_rows(self._connection, self._record, glance.bad_rows, rest_is_done=False)
            )
        time_slice = min(_SPARE_SLICE, glance.time_slice) if glance.older_slots else glance.time_slice
        has_spares = glance.slots > 1 and not glance.older_slots
        if glance.slot_is_wanted and not has_spares and time.monotonic() - self._began > time_slice:
            with self._connection.transaction(LEASING):
                self.gave_way = slots.grant_wish(self._connection)
            if self.gave_way:
                raise _Over
        return glance

    def _fix_range(self) -> None:
        """For an operation that waited for a predecessor, which may have added or removed rows."""
        connection, record = self._connection, self._record
        connection.patience = 90
        try:
            with connection.transaction(
                batch.settings(record, self._slot, self.governor.pacing.lock_timeout)
            ):
                span = record.walk.bounds(connection)
                estimate = record.walk.estimate(connection, span, record.family) if span else 0
                unchanged = connection.run(f"SELECT {record.walk.unchanged(record.relation)} AS same")
                batch.require_same_table(unchanged.rows[0]["same"], record)
                operations.set_bounds(connection, record.id, span, estimate)
        except DatabaseError as error:
            raise Failed(error, Phase.WALK) from None
        self._record = operations.load(connection, record.id)

    def _take_job(self) -> Job | None:
        connection, record = self._connection, self._record
        with connection.transaction({**LEASING, "application_name": self._slot.tag}):
            operations.lock(connection, record)
            left = jobs.left(connection, record)
            statuses = [jobs.PENDING] if left.waiting < _MOST_WAITING_JOBS else []
            statuses += [jobs.WAITING] if self._stuck_retries < _STUCK_RETRIES else []
            job = jobs.take(connection, record, self._slot.id, statuses)
            if job and self._most_slots > 1 and not job.was_waiting:
                job = self._carver.carve(
                    job,
                    batch_size=self.governor.sizing.size,
                    slots=self._most_slots,
                    lock_timeout=self.governor.pacing.lock_timeout,
                )
        if job is None and left.waiting >= _MOST_WAITING_JOBS:
            raise _Over(endings.for_waiting_jobs(left))
        if job and self._slots < self._most_slots:
            self._around.has_spare_work()
        return job

    def _work_job(self, job: Job) -> None:
        governor = self.governor
        governor.sizing = governor.sizing.cleared()
        carved_for = self._most_slots
        while True:
            glance = self._look()
            if self._most_slots > carved_for:
                with self._connection.transaction(LEASING):
                    jobs.give_back(self._connection, job)
                return
            allowance = governor.decide(glance)
            if isinstance(allowance, Ending):
                raise _Over(allowance)
            if isinstance(allowance, Wait):
                self._stop.wait(min(allowance.seconds, _LOOK_EVERY))
                continue
            if job.was_waiting:
                allowance = replace(allowance, rows=1, most_changed=math.inf)
            try:
                step, done = self._run_batch(job, allowance)
            except TooMany as excess:
                governor.sizing = governor.sizing.narrowed(min(excess.step.rows, allowance.rows))
                continue
            except Failed as failed:
                if self._cut_out(job, failed, allowance):
                    return
                continue
            self.batches += 1
            if done.changed or job.was_waiting:
                self._stuck_keys = 0
            if glance.on_trial:
                self._end_trial()
            governor.record(done)
            if step.is_last:
                return
            job = replace(job, cursor=step.span.high)

    def _run_batch(self, job: Job, allowance: Allowance) -> tuple[Step, Batch]:
        self.stuck_at = time.monotonic() + self._work.stuck_after(allowance.deadline)
        try:
            return batch.run(self._connection, self._slot, job, self._work, allowance)
        finally:
            self.stuck_at = math.inf

    def _end_trial(self) -> None:
        with self._connection.transaction(LEASING):
            row = operations.lock(self._connection, self._record)
            if (
                row
                and row["running"]
                and operations.transition(self._connection, self._record.id, Ending(Status.ACTIVE))
            ):
                self._around.log.event("released", operation=self._record.id)

    def _cut_out(self, job: Job, failed: Failed, allowance: Allowance) -> bool:
        """Narrows a failed batch, and once it is down to one key, sets that aside. Returns whether it did."""
        kind, step = trouble(failed.error), failed.step
        if kind is Trouble.LOCKED and failed.phase is Phase.CURSOR:
            raise failed.error
        if kind not in (Trouble.BAD_ROW, *_STUCK_KEYS) or (
            failed.phase is Phase.WALK and kind is not Trouble.DEADLINE
        ):
            raise failed
        if kind in _STUCK_KEYS and batch.table_is_locked(
            self._connection, self._record, self._slot, self._work
        ):
            raise Failed(DatabaseError("the table is locked", "55P03"), Phase.WALK)
        if allowance.rows > 1:
            rows = max(min(step.rows, allowance.rows), 1) if step else allowance.rows
            self.governor.sizing = self.governor.sizing.narrowed(
                rows, too_slow=kind is Trouble.DEADLINE, hint=failed.read
            )
            return False
        # With no row in the range, the fault is the statement's.
        if step is None or not step.rows or failed.phase is not Phase.WORK:
            raise failed
        self._set_aside(job, step, failed.error)
        return True

    def _set_aside(self, job: Job, step: Step, error: DatabaseError) -> None:
        kind = trouble(error)
        if kind in _REASONS:
            error = DatabaseError(_REASONS[kind], error.sqlstate)
        with self._connection.transaction({**BOOKKEEPING, "application_name": self._slot.tag}):
            operations.lock(self._connection, self._record)
            key = jobs.split(self._connection, job, step.span.high)
            jobs.set_aside(self._connection, key, error, wait=_WAITS.get(kind))
        if kind is Trouble.BAD_ROW:
            self._around.log.event(
                "bad row", logging.WARNING, operation=self._record.id, sqlstate=error.sqlstate
            )
        elif job.was_waiting:
            self._stuck_retries += 1
        else:
            self._stuck_keys += 1
            if self._stuck_keys >= _STUCK_KEYS[kind]:
                raise _Over(Ending(Status.HELD, _REASONS[kind], hold=_WAITS[kind]))

    def _ending_for(self, error: DatabaseError) -> Ending:
        """For trouble that is no single row's."""
        table = self._record.table_name
        match trouble(error):
            case Trouble.PASSING:
                raise error
            case Trouble.LOCKED:
                why = f"a table lock: another transaction has locked {table}, or a table that the work needs"
                return Ending(Status.HELD, why, hold=RECHECK)
            case Trouble.DEADLINE:
                why = (
                    f"a faster batch: even the smallest misses its deadline; check that the index "
                    f"{self._record.walk.index} exists, or tune --batch-timeout"
                )
                return Ending(Status.HELD, why, hold=_WAITS[Trouble.DEADLINE])
            case Trouble.DENIED:
                return Ending(Status.HELD, f"missing rights of the runner's role: {error}", hold=2 * RECHECK)
        why = f"{with_hint(error)} (SQLSTATE {error.sqlstate})"
        # Any class of error can quote a row, as a trigger chooses its own.
        logged = f"SQLSTATE {error.sqlstate}; bgops show {self._record.id} has the error"
        return Ending(Status.FAILED, why, logged=logged)
