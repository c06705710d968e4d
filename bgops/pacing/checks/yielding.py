"""`--yielding`: all of a database's slots take turns, for the share of the time that `pacing.duty` decides."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from bgops.options import Pacing
from bgops.pacing import duty, health
from bgops.pacing.duty import Duty, Samples
from bgops.pacing.protocol import Check, Delay, Limit, PacingContext
from bgops.pacing.sizing import BatchStats
from bgops.store import pace
from bgops.store.pace import SlotState
from bgops.stored import from_fields

# A session that stays in one statement for longer is a report, and says nothing of latency.
_LONG_RUNNING = 1.0
_FORGOTTEN_AFTER = 60.0
_SAMPLE_EVERY = 0.05
# A handler may spend its time elsewhere, and must not keep everyone else waiting for that.
_LONGEST_TURN = 0.5
# Staging or a vacuum cannot pause, so on a busy server it waits this long for a better moment.
_FIRST_LOOK, _LONGEST_WAIT = 1.0, 15.0
_SATURATED = 3 * duty.FLOOR


class _Observer:
    """What one process has seen of a database's load since the last decision."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.duty, self.slots, self.is_blind = Duty(), 1, False
        self.began = time.monotonic()
        self.working: list[int] = []
        self.pausing: list[int] = []
        self._first_seen: dict[str, float] | None = None
        # For each slot that wants to run a long statement, the times of its first and latest request.
        self.waiting_since: dict[str | None, tuple[float, float]] = {}

    def load(self, sessions: Sequence[str]) -> int:
        """Those that were under way at the very first look may be long-running, so they do not count."""
        now = time.monotonic()
        new = -math.inf if self._first_seen is None else now
        self._first_seen = {each: (self._first_seen or {}).get(each, new) for each in sessions}
        return sum(now - since < _LONG_RUNNING for since in self._first_seen.values())

    def take_samples(self) -> Samples | None:
        if (seconds := time.monotonic() - self.began) < duty.WINDOW and not duty.is_urgent(
            self.duty, self.working
        ):
            return None
        samples = Samples(min(seconds, 1.0), self.working, self.pausing)
        self.began, self.working, self.pausing = time.monotonic(), [], []
        return samples

    @property
    def share(self) -> float:
        return duty.WHEN_BLIND if self.is_blind else self.duty.share


def _observer(context: PacingContext) -> _Observer:
    found: _Observer = context.shared.get(_Observer) or context.shared.setdefault(_Observer, _Observer())
    return found


def shown(context: PacingContext, pacing: Pacing, own_slots: int) -> tuple[float, float | None]:
    observer = _observer(context)
    if not pacing.yielding:
        return 1.0, None
    share = observer.share * own_slots / observer.slots
    return min(share, 1.0), None if observer.is_blind else observer.duty.load


def before_long_statement(context: PacingContext, pacing: Pacing, state: SlotState) -> Delay | None:
    observer, now = _observer(context), time.monotonic()
    first, latest = observer.waiting_since.pop(context.slot, (now, now))
    waited = now - first if now - latest < _FIRST_LOOK else 0
    is_unsure = (
        waited < _FIRST_LOOK
        and observer.share == math.inf
        and observer.duty.load + sum(observer.working + observer.pausing) > 1
    )
    if not pacing.yielding or not (is_unsure or observer.share < _SATURATED):
        return None
    # The database keeps this time, because a slot may be shorter than the wait.
    if pace.seconds_without_progress(context.connection, context.record) > _LONGEST_WAIT:
        return None
    observer.waiting_since[context.slot] = now - waited, now
    return Delay(_SAMPLE_EVERY)


class Yielding(Check):
    _has_just_worked = False
    _turn_at: float | None = None
    _began = 0.0
    _length = 0.01  # how long its last batch took, with all that goes with it
    _fixed_cost = 0.0  # it falls at once and rises slowly, so that one stall does not count

    def objection(self, state: SlotState) -> Delay | None:
        if not self.pacing.yielding or self.context.slot is None:
            return None
        share = self._observe(state)
        if self._turn_at is None:
            self._turn_at = time.monotonic() + (0.0 if share == math.inf else self._take_turn(share))
        if (seconds := self._turn_at - time.monotonic()) > 0 and share < math.inf:
            return Delay(min(seconds, _SAMPLE_EVERY * state.all_slots))
        self._began = time.monotonic()
        return None

    def limit(self, state: SlotState) -> Limit:
        if not self.pacing.yielding:
            return Limit()
        return Limit(seconds=duty.batch_seconds(_observer(self.context).share, self._fixed_cost))

    def record(self, batch: BatchStats) -> float:
        self._length = time.monotonic() - self._began
        self._fixed_cost = min(batch.committing + batch.network, 1.5 * self._fixed_cost + 0.002)
        self._turn_at, self._has_just_worked = None, True
        return 0.0

    def _take_turn(self, share: float) -> float:
        """Returns the seconds until this slot's turn. After a batch that outlasted its turn, it rests by itself."""
        wait = pace.take_turn(self.connection, min(self._length, _LONGEST_TURN) / share)
        return max(wait, self._length * (1 / share - 1)) if self._length > _LONGEST_TURN else wait

    def _observe(self, state: SlotState) -> float:
        observer, stored = _observer(self.context), state.duty
        is_working, self._has_just_worked = self._has_just_worked or state.other_batches, False
        with observer.lock:
            observer.slots, observer.is_blind = max(state.all_slots, 1), state.activity_error is not None
            if stored and 0 <= stored["age"] < _FORGOTTEN_AFTER:
                observer.duty = from_fields(Duty, {**stored, "share": stored["share"] or math.inf})
            if not observer.is_blind:
                load = observer.load(state.busy_sessions)
                (observer.working if is_working else observer.pausing).append(load)
            samples = observer.take_samples()
        if state.activity_error:
            self.warn_once(
                f"the application's load cannot be read ({state.activity_error}), so it works only "
                f"{duty.WHEN_BLIND:.0%} of the time; let this role read pg_stat_activity, or set --yielding to off"
            )
        if samples or (state.activity_error and not stored):
            self._decide(observer, samples or Samples(0), is_stored=bool(stored))
        return observer.share

    def _decide(self, observer: _Observer, samples: Samples, *, is_stored: bool) -> None:
        crowding = (
            health.value_or_none(self.connection, "health.crowding")
            if duty.wants_crowding(observer.duty)
            else None
        )
        new = duty.decide(observer.duty, replace(samples, crowding=[] if crowding is None else [crowding]))
        # An idle server is never written to.
        if new != observer.duty or (observer.is_blind and not is_stored):
            before, observer.duty = observer.duty.share, new
            state = {name: 0 if value == math.inf else round(value, 4) for name, value in vars(new).items()}
            pace.set_duty(
                self.connection, state, unless_within=0 if new.share < before else 0.8 * duty.WINDOW
            )
