"""`--canary`: pause once about that many rows have changed."""

import math

from bgops.options import Pacing
from bgops.pacing.protocol import CanaryReached, Check, Limit
from bgops.store import jobs
from bgops.store.pace import SlotState


def is_pending(pacing: Pacing, canary_passed: int | None) -> bool:
    return pacing.canary not in (math.inf, canary_passed)


class Canary(Check):
    _changed = 0

    def objection(self, state: SlotState) -> CanaryReached | None:
        if not is_pending(self.pacing, state.canary_passed):
            return None
        self._changed = jobs.rows_written(self.connection, self.context.record)
        is_reached = self._changed >= self.pacing.canary
        return CanaryReached(int(self.pacing.canary), self._changed) if is_reached else None

    def limit(self, state: SlotState) -> Limit:
        if not is_pending(self.pacing, state.canary_passed):
            return Limit()
        rest = self.pacing.canary - self._changed
        return Limit(
            rest,
            overrides_batch_size=True,
            roll_back_above=rest + self.pacing.canary / 2,
            names_keys=self._changed < jobs.MOST_CANARY_KEYS,
        )
