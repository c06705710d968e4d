"""Works one operation on one slot: takes its jobs, and runs their batches for as long as pacing allows."""

import math
import threading
import time
from dataclasses import replace

from bgops.db.errors import ErrorKind, classify, with_hint
from bgops.db.keys import Chunk
from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.executor import batch, staging, statuses
from bgops.executor.batch import Failed, Phase, TooMany
from bgops.executor.context import RunnerContext
from bgops.executor.isolation import MOST_WAITING_JOBS, Isolator
from bgops.executor.splitting import Splitter
from bgops.executor.stops import Failure, KeysAreWaiting, Stop, StopReason, TooManyBadRows
from bgops.executor.throughput import Throughput
from bgops.options import unknown_limits
from bgops.pacing.pacer import Allowance, Pacer, most_slots
from bgops.pacing.protocol import Delay, PacingContext
from bgops.pacing.sizing import FIRST_SIZE, BatchStats, Sizing
from bgops.planning.kinds import load_step
from bgops.store import jobs, operations, pace, saved, slots, steps
from bgops.store.jobs import Job
from bgops.store.pace import SlotState
from bgops.store.slots import Slot
from bgops.waits import RECHECK, Hold, MustWait, WaitKind
from bgops.walkers.saved import SavedWalker
from bgops.walkers.staged import StagedWalker
from bgops.work.protocol import WorkContext
from bgops.work.saving import Again

# After this long, an operation's second and later slots make way for an operation that has none.
_EXTRA_SLOT_SLICE = 0.5
# While a slot is delayed, it checks this often for a pause or new options.
_CHECK_EVERY = 0.2
# A reply may come this long after the statement's deadline before the connection counts as dead.
_REPLY_GRACE = 20.0
_BOUNDS_REPLY_TIMEOUT = 90.0


class Orchestrator:
    def __init__(
        self, connection: Connection, slot: Slot, context: RunnerContext, stop: threading.Event
    ) -> None:
        self._connection, self._slot, self._context, self._stop = connection, slot, context, stop
        self._load_step()
        self._throughput = Throughput(connection, self._record, context.log)
        self._began = time.monotonic()
        self._slots, self._most_slots = 1, 1.0
        self.stuck_at = math.inf  # when the batch in flight is given up
        self.batches = 0
        self.made_progress = False
        self.is_staging = False
        self.has_made_way = False

    def work(self) -> StopReason:
        """Returns why it stopped. A transient error is raised instead, so that the runner backs off."""
        try:
            self._work_step()
            while statuses.begin_next_step(self._connection, self._record):
                self._step.work.close()
                self._load_step()
                self.made_progress = True
                self._work_step()
        except Stop as stop:
            return stop.reason
        except MustWait as wait:
            return wait.hold
        except jobs.Lost:
            pass
        except Failed as failed:
            return self._reason_for(failed.error)
        finally:
            self._step.work.close()
        return None

    def _load_step(self) -> None:
        connection, slot, context = self._connection, self._slot, self._context
        record = self._record = operations.load(connection, slot.operation)
        step = self._step = load_step(record)
        defaults = {**record.defaults, **context.database.defaults}
        self._pacer = Pacer(
            PacingContext(connection, record, slot.id, defaults, context.log, context.shared),
            # The rows ahead may be denser than those that the last slot saw.
            Sizing(size=step.work.first_size or max((record.batch_size or 0) // 2, FIRST_SIZE)),
        )
        self._splitter = Splitter(connection, slot, step.walker)
        self._isolator = Isolator(connection, slot, step, self._pacer, context.log)
        self._open_work()

    def _reload(self) -> None:
        """Another slot may have gone on to the next step, whose jobs this one's walker would misread."""
        record = operations.load(self._connection, self._record.id)
        if record.step != self._record.step:
            raise jobs.Lost
        self._record = record

    def _work_step(self) -> None:
        self._read_state()
        if steps.skip_if_dropped(self._connection, self._record):
            return
        if not self._record.bounded and not isinstance(self._step.walker, StagedWalker):
            self._fix_bounds()
        self._stage_if_needed()
        while job := self._take_job() or (self._begin_round() and self._take_job()):
            self._work_job(job)

    def _open_work(self) -> None:
        context = self._context
        self._step.walker.open(self._record)
        self._step.work.open(
            WorkContext(
                self._connection,
                self._record,
                self._step.walker,
                context.database,
                context.log,
                context.code,
                lambda: self._pacer.sizing.size,
            )
        )

    def _begin_round(self) -> bool:
        """Once every job is done, adds one for any rows that are to be tried again. Returns whether it did."""
        connection, walker = self._connection, self._step.walker
        if not isinstance(walker, SavedWalker):
            return self._stage_if_needed()
        with connection.transaction():
            operations.lock(connection, self._record)
            if is_needed := staging.is_needed(connection, self._record):
                whole = walker.bounds(connection)
                saved.begin_retry(
                    connection, self._record, whole.high if whole else self._record.first_key or ()
                )
        return is_needed

    def _stage_if_needed(self) -> bool:
        """Returns whether it staged rows. Whatever would hold a batch also holds this."""
        connection, walker = self._connection, self._step.walker
        if not isinstance(walker, StagedWalker):
            return False
        self._reload()
        if is_needed := staging.is_needed(connection, self._record):
            state, _ = self._wait_for_allowance(is_long=True)
            self._end_hold(state)
            self.is_staging = True
            self._context.wake_scheduler()
            try:
                staging.run(connection, self._slot, self._record, walker, self._pacer.pacing)
            except DatabaseError as error:
                if classify(error) is ErrorKind.DEADLINE:
                    if not self._stop.is_set():
                        self._read_state()  # A pause is no reason for a hold.
                    why = (
                        "its runner stopped first"
                        if self._stop.is_set()
                        else "another session needed a table's lock"
                    )
                    raise Stop(Hold(WaitKind.STAGING, why)) from None
                raise Failed(error, Phase.WALK) from None
            finally:
                self.is_staging = False
            self._reload()
        self._open_work()
        return is_needed

    def _wait_for_allowance(self, *, is_long: bool = False) -> tuple[SlotState, Allowance]:
        while True:
            state = self._read_state()
            answer = self._pacer.decide(state)
            if is_long and isinstance(answer, Allowance):
                answer = self._pacer.before_long_statement(state) or answer
            if isinstance(answer, Allowance):
                return state, answer
            if not isinstance(answer, Delay):
                raise Stop(answer)
            self._stop.wait(min(answer.seconds, _CHECK_EVERY))

    def _end_hold(self, state: SlotState) -> None:
        if state.is_probing:
            with self._connection.transaction(FAST_BOOKKEEPING):
                if statuses.end_hold(self._connection, self._record):
                    self._context.log.event("released", operation=self._record.id)

    def _read_state(self) -> SlotState:
        """Stops if the operation was paused or has ended, or if the slot should go to another."""
        state = pace.slot_state(self._connection, self._record, self._slot.id)
        if self._stop.is_set() or state is None or not state.running or state.over_capacity:
            raise Stop
        if unknown_limits(state.options):
            raise Stop
        self._pacer.follow(state)
        self._connection.reply_timeout = self._pacer.deadline + _REPLY_GRACE
        self._slots, self._most_slots = (
            state.slots,
            most_slots(self._pacer.pacing, state.canary_passed, is_ordered=self._step.walker.is_ordered),
        )
        if state.older_slots >= self._most_slots:
            raise Stop
        if state.bad_rows > self._pacer.pacing.skip_errors:
            raise Stop(TooManyBadRows())
        if state.slot_is_wanted and self._should_make_way(state):
            with self._connection.transaction(FAST_BOOKKEEPING):
                self.has_made_way = slots.take_slot_request(self._connection)
            if self.has_made_way:
                raise Stop
        return state

    def _should_make_way(self, state: SlotState) -> bool:
        """An operation's extra slots make way first, so its first slot does so only when it has no others."""
        elapsed = time.monotonic() - self._began
        if state.older_slots:
            return elapsed > min(_EXTRA_SLOT_SLICE, state.time_slice)
        return state.slots == 1 and elapsed > state.time_slice

    def _fix_bounds(self) -> None:
        """An operation that had a predecessor gets its range only now, as that one may have added rows."""
        connection, record, walker = self._connection, self._record, self._step.walker
        connection.reply_timeout = _BOUNDS_REPLY_TIMEOUT
        try:
            with connection.transaction(batch.settings(record, self._slot, self._pacer.pacing.lock_timeout)):
                span = walker.bounds(connection)
                estimate = walker.estimate(connection, span, self._step.family) if span else 0
                unchanged = connection.run(f"SELECT {walker.unchanged(record.relation)} AS same")
                batch.require_same_table(unchanged.rows[0]["same"], record)
                operations.set_bounds(connection, record, span, estimate)
        except DatabaseError as error:
            raise Failed(error, Phase.WALK) from None
        self._reload()

    def _take_job(self) -> Job | None:
        connection, record = self._connection, self._record
        with connection.transaction({**FAST_BOOKKEEPING, "application_name": self._slot.tag}):
            row = operations.lock(connection, record)
            if row is None or row["step"] != record.step or not slots.exists(connection, self._slot):
                raise jobs.Lost
            # Another slot may have begun a round, whose jobs are worked differently.
            if row["staging_rounds"] != record.staging_rounds:
                record = self._record = operations.load(connection, record.id)
                self._open_work()
            remaining = jobs.remaining(connection, record)
            job = jobs.take(connection, record, self._slot.id, self._isolator.jobs_to_take(remaining))
            if job and self._most_slots > 1 and not job.was_waiting:
                job = self._splitter.split(
                    job,
                    batch_size=self._pacer.sizing.size,
                    slots=self._most_slots,
                    lock_timeout=self._pacer.pacing.lock_timeout,
                )
        if job is None and remaining.waiting >= MOST_WAITING_JOBS:
            raise Stop(KeysAreWaiting())
        if job and self._slots < self._most_slots:
            self._context.wake_scheduler()
        return job

    def _work_job(self, job: Job) -> None:
        pacer = self._pacer
        pacer.sizing = pacer.sizing.cleared()
        slots_at_split = self._most_slots
        while True:
            state, allowance = self._wait_for_allowance()
            if self._most_slots > slots_at_split:
                with self._connection.transaction(FAST_BOOKKEEPING):
                    jobs.give_back(self._connection, job)
                return
            if job.was_waiting:
                allowance = replace(allowance, rows=1, most_changed=math.inf)
            if allowance.rows == 1 and (self._isolator.has_missed_deadline or job.attempts):
                allowance = replace(allowance, skips_gap=True)
            try:
                chunk, stats = self._run_batch(job, allowance)
            except Again:
                continue
            except TooMany as excess:
                pacer.record_rollback(excess.chunk.rows, 0.0)
                pacer.sizing = pacer.sizing.narrowed(min(excess.chunk.rows, allowance.rows))
                continue
            except Failed as failed:
                if self._isolator.narrow(job, failed, allowance):
                    return
                continue
            self._after_batch(job, state, stats)
            if chunk.is_last:
                return
            job = replace(job, cursor=chunk.span.high)

    def _run_batch(self, job: Job, allowance: Allowance) -> tuple[Chunk, BatchStats]:
        self.stuck_at = time.monotonic() + self._step.work.stuck_after(allowance.deadline)
        try:
            return batch.run(self._connection, self._slot, job, self._step, allowance)
        finally:
            self.stuck_at = math.inf

    def _after_batch(self, job: Job, state: SlotState, stats: BatchStats) -> None:
        self.batches += 1
        if stats.changed or job.was_waiting:
            self.made_progress = True
            self._isolator.note_progress()
        self._end_hold(state)
        delay = self._pacer.record(stats)
        self._throughput.add(
            stats.examined, sizing=self._pacer.sizing, delay=delay, duty=self._pacer.duty_cycle(self._slots)
        )

    def _reason_for(self, error: DatabaseError) -> StopReason:
        """For an error that no single row has caused."""
        match classify(error):
            case ErrorKind.TRANSIENT:
                raise error
            case ErrorKind.LOCKED:
                table = self._record.table_name
                return Hold(
                    WaitKind.TABLE_LOCK,
                    f"another transaction has locked {table}, or a table that the work uses",
                )
            case ErrorKind.DEADLINE:
                index = self._step.walker.index
                details = f"even the smallest batch takes too long; check that the index {index} exists"
                return Hold(WaitKind.DEADLINE, details, seconds=5.0)
            case ErrorKind.DENIED:
                return Hold(WaitKind.RIGHTS, str(error), seconds=2 * RECHECK)
        # Any class of error can quote a row, because a trigger chooses its own SQLSTATE.
        logged = f"SQLSTATE {error.sqlstate}; bgops show {self._record.id} has the error"
        return Failure(f"{with_hint(error)} (SQLSTATE {error.sqlstate})", logged)
