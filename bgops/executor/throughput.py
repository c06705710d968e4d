"""Saves a slot's batch size and speed now and then, for `show` and for the next slot to start from."""

import logging
import time
from collections.abc import Sequence

from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.log import Log
from bgops.pacing.sizing import Sizing
from bgops.store import operations, pace
from bgops.store.operations import Record
from bgops.text import some
from bgops.units import format_duration

_SAVE_EVERY, _SAVE_SWINGS_EVERY = 2.0, 0.3
_HIGH_FIXED_COST = 0.15


class Throughput:
    def __init__(self, connection: Connection, record: Record, log: Log) -> None:
        self._connection, self._record, self._log = connection, record, log
        self._since, self._examined = time.monotonic(), 0
        self.side_effects: Sequence[str] = ()  # of the step that is being worked
        self._has_warned, self._saved_duty = False, 1.0

    def add(self, examined: int, *, sizing: Sizing, delay: float, duty: tuple[float, float | None]) -> None:
        """`delay` is the time until the next batch, which counts as part of this one's cost."""
        self._examined += examined
        has_swung = not self._saved_duty / 2 < duty[0] < self._saved_duty * 2
        if (elapsed := time.monotonic() - self._since) > (_SAVE_SWINGS_EVERY if has_swung else _SAVE_EVERY):
            self._saved_duty = duty[0]
            rate = self._examined / (elapsed + delay)
            with self._connection.transaction(FAST_BOOKKEEPING):
                pace.save(self._connection, self._record, min(sizing.size, 2**31 - 1), rate, *duty)
                if sizing.fixed_cost > _HIGH_FIXED_COST and not self._has_warned:
                    self._warn(sizing)
            self._since, self._examined = time.monotonic() + delay, 0

    def _warn(self, sizing: Sizing) -> None:
        """A busy machine also makes every batch slow, so it needs a cause that it can name."""
        if sizing.network > sizing.fixed_cost / 2:
            cause = "the network to the server is slow; run bgops closer to it"
        elif self.side_effects:
            cause = f"the server is busy, or this is slow: {some(self.side_effects)}"
        else:
            return
        warning = (
            f"each batch takes about {format_duration(sizing.fixed_cost)} whatever its size, because {cause}"
        )
        operations.note(self._connection, self._record.id, "warning", warning, routine=True)
        self._log.event("warning", logging.WARNING, operation=self._record.id, reason=warning)
        self._has_warned = True
