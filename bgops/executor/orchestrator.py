"""Works one operation on one slot: its steps in turn, for as long as pacing allows."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bgops.db.errors import REFUSED, ErrorKind, classify, with_hint
from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.executor import statuses
from bgops.executor.context import RunnerContext
from bgops.executor.throughput import Throughput
from bgops.pacing.pacer import Allowance, Pacer, most_slots
from bgops.pacing.protocol import Delay, PacingContext
from bgops.pacing.sizing import FIRST_SIZE, BatchStats, Sizing
from bgops.steps.dependencies import SIGNATURE_DIFFERS
from bgops.steps.protocol import Step
from bgops.steps.stops import CutShort, Failed, Failure, SchemaChanged, Stop, StopReason, TooManyBadRows
from bgops.store import jobs, operations, pace, slots
from bgops.store.pace import SlotState
from bgops.store.slots import Slot
from bgops.waits import RECHECK, Hold, MustWait, WaitKind

# After this long, an operation's second and later slots make way for an operation that has none.
_EXTRA_SLOT_SLICE = 0.5
# While a slot is delayed, it checks this often for a pause or new options.
_CHECK_EVERY = 0.2
# A reply may come this long after the statement's deadline before the connection counts as dead.
_REPLY_GRACE = 20.0
# No pooler limits a statement to less than this.
_SHORTEST_LIMIT = 0.9


class Orchestrator:
    """This is the `Worker` that a step is given."""

    pacer: Pacer

    def __init__(
        self, connection: Connection, slot: Slot, context: RunnerContext, stop: threading.Event
    ) -> None:
        self.connection, self.slot, self._context, self._stop = connection, slot, context, stop
        self.database, self.log, self.code = context.database, context.log, context.code
        self._record = operations.load(connection, slot.operation)
        self._throughput = Throughput(connection, self._record, context.log)
        self._began = time.monotonic()
        self._state, self._is_ordered = SlotState(), False
        self.most_slots = 1.0
        self.stuck_at = math.inf
        self.batches = 0
        self.made_progress = False
        self.is_in_long_statement = False
        self.has_made_way = False
        self.cut_short: CutShort | None = None

    def work(self) -> StopReason:
        """Returns why it stopped. A transient error is raised instead, so that the runner backs off."""
        try:
            while True:
                try:
                    self._work_step()
                except SchemaChanged:
                    with self.connection.transaction(FAST_BOOKKEEPING):
                        jobs.give_back_all(self.connection, self._record, self.slot.id)
                else:
                    if not statuses.begin_next_step(self.connection, self._record, self._context):
                        return None
                    self.made_progress = True
                self._record = operations.load(self.connection, self.slot.operation)
        except Stop as stop:
            return stop.reason
        except MustWait as wait:
            return wait.hold
        except jobs.Lost:
            return None
        except Failed as failed:
            return self._reason_for(failed.error)

    def _work_step(self) -> None:
        self._make_pacer()
        if (step := self._context.start_step(self.connection, self._record, self.slot)) is None:
            return
        try:
            # Compiling it may have changed what pacing needs to know.
            self._record, self._is_ordered = step.record, step.is_ordered
            self._throughput.side_effects = step.side_effects
            self._make_pacer()
            step.prepare(self)
            while step.do_next(self):
                pass
        except Failed as failed:
            if self._is_out_of_date(step, failed.error):
                raise SchemaChanged from None
            raise
        finally:
            step.close()

    def _is_out_of_date(self, step: Step, error: DatabaseError) -> bool:
        if classify(error) is ErrorKind.TRANSIENT:
            return False
        return error.sqlstate == SIGNATURE_DIFFERS or not step.signature.holds(self.connection)

    def _make_pacer(self) -> None:
        record = self._record
        defaults = {**record.defaults, **self.database.defaults}
        self.pacer = Pacer(
            PacingContext(self.connection, record, self.slot.id, defaults, self.log, self._context.shared),
            # The rows ahead may be denser than those that the last slot saw.
            Sizing(size=max((record.batch_size or 0) // 2, FIRST_SIZE)),
        )
        self._read_state()

    def wait_for_allowance(self, *, is_long: bool = False) -> Allowance:
        while True:
            self._read_state()
            answer = self.pacer.decide(self._state)
            if is_long and isinstance(answer, Allowance):
                answer = self.pacer.before_long_statement(self._state) or answer
            if isinstance(answer, Allowance):
                return answer
            if not isinstance(answer, Delay):
                raise Stop(answer)
            self._stop.wait(min(answer.seconds, _CHECK_EVERY))

    @contextmanager
    def long_statement(self, kind: WaitKind = WaitKind.STAGING) -> Iterator[None]:
        self.wait_for_allowance(is_long=True)
        self._end_hold()
        self.is_in_long_statement = True
        self._context.wake_scheduler()
        began = time.monotonic()
        try:
            yield
        except DatabaseError as error:
            if error.sqlstate.startswith("08") and (seconds := time.monotonic() - began) > _SHORTEST_LIMIT:
                self.cut_short = CutShort(seconds)
            if classify(error) is not ErrorKind.DEADLINE:
                raise Failed(error) from None
            if self._stop.is_set():
                raise Stop(Hold(kind, "its runner stopped first")) from None
            self._read_state()  # A pause is no reason for a hold.
            raise Stop(Hold(kind, "another session needed a table's lock")) from None
        finally:
            self.is_in_long_statement = False

    def note_batch(self, stats: BatchStats, *, is_progress: bool) -> None:
        self.batches += 1
        self.made_progress |= is_progress
        self._end_hold()
        delay, duty = self.pacer.record(stats), self.pacer.duty_cycle(self._state.slots)
        self._throughput.add(stats.examined, sizing=self.pacer.sizing, delay=delay, duty=duty)

    def note_progress(self) -> None:
        self.made_progress = True
        self._end_hold()

    def offer_work(self) -> None:
        if self._state.slots < self.most_slots:
            self._context.wake_scheduler()

    def _end_hold(self) -> None:
        if self._state.is_probing:
            with self.connection.transaction(FAST_BOOKKEEPING):
                if statuses.end_hold(self.connection, self._record):
                    self.log.event("released", operation=self._record.id)

    def _read_state(self) -> None:
        """Stops if the operation was paused or has ended, or if the slot should go to another."""
        state = pace.slot_state(self.connection, self._record, self.slot.id)
        if self._stop.is_set() or state is None or not state.running or state.over_capacity:
            raise Stop
        self._state = state
        self.pacer.follow(state)
        self.connection.reply_timeout = self.pacer.deadline + _REPLY_GRACE
        self.most_slots = most_slots(self.pacer.pacing, state.canary_passed, is_ordered=self._is_ordered)
        if state.older_slots >= self.most_slots:
            raise Stop
        if state.bad_rows > self.pacer.pacing.skip_errors:
            raise Stop(TooManyBadRows())
        if state.slot_is_wanted and self._should_make_way(state):
            with self.connection.transaction(FAST_BOOKKEEPING):
                self.has_made_way = slots.take_slot_request(self.connection)
            if self.has_made_way:
                raise Stop

    def _should_make_way(self, state: SlotState) -> bool:
        """An operation's extra slots make way first, so its first slot does so only when it has no others."""
        elapsed = time.monotonic() - self._began
        if state.older_slots:
            return elapsed > min(_EXTRA_SLOT_SLICE, state.time_slice)
        return state.slots == 1 and elapsed > state.time_slice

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
                return Hold(WaitKind.DEADLINE, "preparing its step takes too long", seconds=5.0)
            case ErrorKind.DENIED:
                return Hold(WaitKind.RIGHTS, str(error), seconds=2 * RECHECK)
        if error.sqlstate == REFUSED:
            return Failure(
                str(error), f"a guard has refused it; bgops show {self._record.id} says why", fix=None
            )
        # Any class of error can quote a row, because a trigger chooses its own SQLSTATE.
        logged = f"SQLSTATE {error.sqlstate}; bgops show {self._record.id} has the error"
        return Failure(f"{with_hint(error)} (SQLSTATE {error.sqlstate})", logged, quotes_server=True)
