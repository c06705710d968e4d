"""`--max-wal-rate`: limit the WAL that the whole server writes, the application's included."""

import math
import time

from bgops.db.session import FAST_BOOKKEEPING
from bgops.pacing.protocol import BURST, Check, Delay, Limit
from bgops.pacing.sizing import FIRST_SIZE, BatchStats
from bgops.store import pace
from bgops.store.pace import SlotState
from bgops.units import format_size
from bgops.waits import RECHECK, Hold, WaitKind

# Each reading writes a little WAL itself, so a debt of less than this many seconds is ignored.
_SMALLEST_DEBT = 0.01


class WalRate(Check):
    _paid_at = 0.0
    _changed_since_reading = 0
    _bytes_per_row: float | None = None

    def objection(self, state: SlotState) -> Delay | Hold | None:
        rate = self.pacing.max_wal_rate
        if rate == math.inf:
            return None
        if (seconds := self._paid_at - time.monotonic()) > 0:
            return Delay(seconds)
        with self.connection.transaction(FAST_BOOKKEEPING):
            written, debt = pace.meter_wal(self.connection, self.context.record, rate)
        if self._changed_since_reading and written:
            self._bytes_per_row, self._changed_since_reading = written / self._changed_since_reading, 0
        if debt > RECHECK:
            return Hold(WaitKind.WAL_RATE, f"it is over {format_size(rate)} a second", debt)
        if debt > _SMALLEST_DEBT:
            self._paid_at = time.monotonic() + debt
            return Delay(debt)
        return None

    def limit(self, state: SlotState) -> Limit:
        if self.pacing.max_wal_rate == math.inf:
            return Limit()
        rows = self.pacing.max_wal_rate * BURST / self._bytes_per_row if self._bytes_per_row else FIRST_SIZE
        return Limit(rows / state.slots)

    def record(self, batch: BatchStats) -> float:
        self._changed_since_reading += batch.changed
        return 0.0
