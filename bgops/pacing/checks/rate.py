"""`--rate` and `--sleep`. The time of the next batch is kept in the operation's row, so they hold across slots."""

import math
import time

from bgops.db.session import FAST_BOOKKEEPING
from bgops.pacing.protocol import BURST, Check, Delay, Limit
from bgops.pacing.sizing import BatchStats
from bgops.store import pace
from bgops.store.pace import SlotState


class Rate(Check):
    _next_batch_at: float | None = None

    def objection(self, state: SlotState) -> Delay | None:
        if self._next_batch_at is None:
            self._next_batch_at = time.monotonic() + state.paced_for
        seconds = self._next_batch_at - time.monotonic()
        return Delay(seconds) if seconds > 0 else None

    def limit(self, state: SlotState) -> Limit:
        return Limit(self.pacing.rate * BURST / state.slots)

    def record(self, batch: BatchStats) -> float:
        if not self.pacing.sleep and self.pacing.rate == math.inf:
            return 0.0
        cost, sleep = batch.changed / self.pacing.rate, self.pacing.sleep
        if self.context.slot is None:
            seconds = max(cost, sleep)
        else:
            with self.connection.transaction(FAST_BOOKKEEPING):
                seconds = pace.charge(
                    self.connection, self.context.record, cost=cost, credit=batch.seconds + BURST, sleep=sleep
                )
        self._next_batch_at = time.monotonic() + seconds
        return max(seconds, 0.0)
