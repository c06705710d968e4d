"""How many rows the next batch examines."""

import math
from dataclasses import dataclass, replace

FIRST_SIZE = 100
_GROWTH = 4
_FADING = 0.99
_NO_CEILING = 2**62
_LARGEST = 1_000_000

# A range with no matching rows says nothing about the next one, where every row may match. So the batch size
# is capped at the larger of _SAFE_SIZE and _HEADROOM times the rows that a batch is known to change in its
# time.
_SAFE_SIZE = 20_000
_HEADROOM = 4

# Rows stay locked until COMMIT ends, so it counts toward the batch time, but only up to this share. Otherwise
# a slow disk or standby would shrink batches without making any of them shorter.
_COMMIT_SHARE = 0.2

# If a batch of at most this many rows takes half the batch time, that may be mostly overhead, such as a slow
# network.
_SMALL_BATCH = 1000

# To find the row that failed, the range is split into this many parts instead of halves. The parts before the
# row are useful work, while each failed attempt wastes time or waits for a lock.
_PARTS = 8
# A hint says at which row a batch failed. It is wrong if the query plan does not read rows in key order.
_MOST_WRONG_HINTS = 2


@dataclass(frozen=True)
class BatchStats:
    examined: int
    changed: int
    seconds: float  # up to its COMMIT
    committing: float = 0.0
    network: float = 0.0  # the part of it that its round trips took


@dataclass(frozen=True)
class Sizing:
    size: int = FIRST_SIZE
    fixed: int | None = None
    ceiling: int = _NO_CEILING  # set once the server has run out of some resource for a larger batch
    density: float = 1.0  # rows changed for each row examined; it rises at once and falls slowly
    overhead: float | None = None  # what a batch costs whatever its size, once that has been measured
    network: float = 0.0
    # A fixed cost that showed when batches got smaller and no shorter. It fades, in case that was chance.
    inferred: float = 0.0
    too_long: BatchStats | None = None  # the batch from which the size has been falling
    seems_slow: bool = False
    suspect: int = 0  # the row that failed a batch is within this many rows ahead
    part: int = 0
    has_met_trouble: bool = False
    follows_hint: bool = False
    wrong_hints: int = 0

    def under(self, fixed: int | None) -> "Sizing":
        """Applies a change of --batch-size."""
        return self if fixed == self.fixed else replace(self, fixed=fixed, size=fixed or self.size)

    def next_size(self, *, most_changed: float = math.inf) -> int:
        part = min(self.part, self.suspect) if self.follows_hint else self.part
        size = min(self.size, part) if self.suspect else self.size
        if self._must_measure_overhead:
            return 1
        return max(1, math.ceil(min(size, self.ceiling, most_changed / self.density)))

    @property
    def _must_measure_overhead(self) -> bool:
        return self.fixed is None and self.overhead is None and self.seems_slow

    @property
    def fixed_cost(self) -> float:
        return max(self.overhead or 0.0, self.network, self.inferred)

    def after(self, batch: BatchStats, *, batch_time: float, deadline: float) -> "Sizing":
        if not batch.examined:
            return self
        overhead = batch.seconds if self._must_measure_overhead else self.overhead
        overhead = overhead and min(overhead, batch.seconds)
        inferred, too_long = min(self.inferred * _FADING, batch.seconds), self.too_long
        is_small = batch.examined <= _SMALL_BATCH
        if (
            is_small
            and too_long
            and batch.examined <= too_long.examined / 2
            and batch.seconds >= 0.8 * too_long.seconds
        ):
            inferred, too_long = 0.8 * min(batch.seconds, too_long.seconds), None
        size = self._resized(batch, batch_time, deadline, max(overhead or 0.0, batch.network, inferred))
        if too_long is None or size >= too_long.examined:
            too_long = batch if size < batch.examined else None
        return replace(
            self,
            size=size,
            network=batch.network,
            inferred=inferred,
            too_long=too_long,
            density=max(batch.changed / batch.examined, self.density / _GROWTH, 1 / _LARGEST),
            overhead=overhead,
            seems_slow=batch.examined <= _SMALL_BATCH and batch.seconds > min(batch_time, deadline / 2) / 2,
            suspect=max(self.suspect - batch.examined, 0),
        )

    def _resized(self, batch: BatchStats, batch_time: float, deadline: float, overhead: float) -> int:
        if self.fixed is not None:
            return min(self.fixed, self.size * 2 if batch.seconds < deadline / 4 else self.size)
        batch_time -= min(batch.committing, _COMMIT_SHARE * batch_time)
        # If even one row takes most of the batch time (say, a join that hashes a whole table), smaller
        # batches would be more numerous but no shorter.
        target = min(max(batch_time, 2 * overhead), (overhead + deadline) / 2)
        fitting = min(target / max(batch.seconds, 1e-6), _LARGEST)
        if fitting < 1:
            return max(1, min(self.size, int(batch.examined * fitting)))
        largest = min(max(_SAFE_SIZE, _HEADROOM * batch.changed * fitting), _LARGEST)
        return int(min(max(self.size, math.ceil(batch.examined * min(fitting, _GROWTH))), largest))

    @property
    def wants_hint(self) -> bool:
        """Whether to collect a hint. It slows every batch a little, so it starts after the first failure."""
        return self.has_met_trouble and self.wrong_hints < _MOST_WRONG_HINTS

    def narrowed(self, rows: int, *, too_slow: bool = False, hint: int = 0) -> "Sizing":
        """Narrows the search after a batch of `rows` rows was rolled back.

        `hint` is the number of rows that it had read, or 0 if that is unknown.
        """
        follows = 0 < hint < rows and not too_slow
        part = max(1, hint - 1 if follows else rows // _PARTS)
        return replace(
            self,
            size=min(part, self.size) if too_slow else self.size,
            suspect=hint if follows else rows,
            part=part,
            has_met_trouble=True,
            follows_hint=follows,
            wrong_hints=self.wrong_hints + self.follows_hint,
        )

    def capped(self, rows: int) -> "Sizing":
        return replace(self, ceiling=rows, size=min(self.size, rows))

    def cleared(self) -> "Sizing":
        """Ends the search, because the failing row was found or the rows ahead belong to another job."""
        return replace(self, suspect=0, follows_hint=False, wrong_hints=0)
