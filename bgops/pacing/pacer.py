"""Applies an operation's pacing options to one slot's batches, by asking each check in turn."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bgops.options import Pacing
from bgops.pacing.checks import (
    canary,
    hold_while,
    rate,
    replica_lag,
    slot_lag,
    vacuum,
    wal_archive,
    wal_rate,
    window,
    yielding,
)
from bgops.pacing.protocol import Check, Delay, Limit, Objection, PacingContext, Review
from bgops.pacing.sizing import BatchStats, Sizing
from bgops.store.pace import SlotState
from bgops.units import format_duration

# The first objection wins, so those that cost nothing or end the slot's work come first.
CHECKS: list[type[Check]] = [
    canary.Canary,
    window.WindowCheck,
    rate.Rate,
    hold_while.HoldWhile,
    replica_lag.ReplicaLag,
    slot_lag.SlotLag,
    wal_archive.WalArchive,
    wal_rate.WalRate,
    yielding.Yielding,
    vacuum.Vacuum,
]


@dataclass(frozen=True)
class Allowance:
    """What the next batch may do."""

    rows: int
    deadline: float
    lock_timeout: float
    wants_hint: bool
    most_changed: float = math.inf  # a batch that changes more is rolled back
    skips_gap: bool = False  # whether to find the next row first, outside the deadline
    names_keys: bool = False  # whether to record which rows it changes


def effective(
    stored_defaults: Mapping[str, Any], own_defaults: Mapping[str, Any], options: Mapping[str, str]
) -> Pacing:
    """An operation's own options come first, then this runner's config, then the one it was queued under."""
    return Pacing.read({**stored_defaults, **own_defaults, **options})


def most_slots(pacing: Pacing, canary_passed: int | None, *, is_ordered: bool) -> float:
    """Only one slot works until the canary has passed, so that the operation stops close to it."""
    return 1 if is_ordered or canary.is_pending(pacing, canary_passed) else pacing.parallel


def allowance(pacing: Pacing, sizing: Sizing, limits: Sequence[Limit], deadline: float) -> Allowance:
    binding = [limit.rows for limit in limits if pacing.batch_size is None or limit.overrides_batch_size]
    rows = sizing.next_size(most_changed=min(binding, default=math.inf))
    return Allowance(
        rows,
        deadline,
        # A lock wait that the deadline ended would be mistaken for a slow row.
        lock_timeout=min(pacing.lock_timeout, deadline * 0.8),
        wants_hint=sizing.wants_hint,
        names_keys=any(limit.names_keys for limit in limits),
        most_changed=min((limit.roll_back_above for limit in limits if rows > 1), default=math.inf),
    )


def review(given: Review) -> Iterator[str]:
    """Refuses options that cannot work, and yields warnings about those that may surprise."""
    pacing, deadlock_timeout = given.pacing, given.session.value("health.deadlock_timeout")
    deadline = pacing.deadline(deadlock_timeout)
    if deadline >= deadlock_timeout:
        yield (
            f"--batch-timeout is not below the server's deadlock_timeout ({format_duration(deadlock_timeout)}), "
            "so the application may lose a deadlock with a batch"
        )
    if pacing.batch_size is None and max(deadline / 2, Pacing.batch_time) < pacing.batch_time < math.inf:
        yield f"batches will aim at {format_duration(deadline / 2)}, half of --batch-timeout, not at --batch-time"
    for check in CHECKS:
        yield from check.review(given)


class Pacer:
    def __init__(self, context: PacingContext, sizing: Sizing) -> None:
        self._context, self.sizing = context, sizing
        self._options: Mapping[str, str] | None = None
        self._checks: list[Check] = []
        self.pacing = Pacing()
        self.deadline = self._batch_time = 0.0

    def follow(self, state: SlotState) -> None:
        """Takes up any options that were tuned since the last batch."""
        if state.options != self._options:
            self._options = state.options
            self.pacing = Pacing.read({**self._context.defaults, **state.options})
            self.sizing = self.sizing.under(self.pacing.batch_size)
            self._checks = [check(self._context, self.pacing) for check in CHECKS]
        self.deadline = self.pacing.deadline(state.deadlock_timeout)

    def decide(self, state: SlotState) -> Allowance | Objection:
        for check in self._checks:
            if objection := check.objection(state):
                return objection
        limits = [check.limit(state) for check in self._checks]
        self._batch_time = min(self.pacing.batch_time, *(limit.seconds for limit in limits))
        return allowance(self.pacing, self.sizing, limits, self.deadline)

    def before_long_statement(self, state: SlotState) -> Delay | None:
        return yielding.before_long_statement(self._context, self.pacing, state)

    def duty_cycle(self, slots: int) -> tuple[float, float | None]:
        """The share of the time for which the operation may work, and the application's load if that is known."""
        return yielding.shown(self._context, self.pacing, slots)

    def record(self, batch: BatchStats) -> float:
        """Called after a batch has committed. Returns the seconds until the next one may run."""
        self.sizing = self.sizing.after(batch, batch_time=self._batch_time, deadline=self.deadline)
        return max(check.record(batch) for check in self._checks)

    def record_rollback(self, rows: int, seconds: float) -> None:
        """A batch that was rolled back has still loaded the server, so it counts toward the limits."""
        for check in self._checks:
            check.record(BatchStats(rows, math.ceil(rows * self.sizing.density), seconds))
