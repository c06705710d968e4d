"""`--max-wal-rate`: limit the WAL that the whole server writes, the application's included."""

import math
import time
from collections.abc import Iterator

from bgops.db.errors import is_permanent
from bgops.db.session import FAST_BOOKKEEPING
from bgops.errors import DatabaseError
from bgops.pacing import health
from bgops.pacing.protocol import BURST, Check, Delay, Limit, Review
from bgops.pacing.sizing import FIRST_SIZE, BatchStats
from bgops.store import pace
from bgops.store.pace import SlotState
from bgops.units import format_size
from bgops.waits import RECHECK, Hold, WaitKind

# Each reading writes a little WAL itself, so a debt of less than this many seconds is ignored.
_SMALLEST_DEBT = 0.01


def _unreadable(cause: Exception) -> str:
    return f"the WAL position cannot be read ({cause}); let this role read it, or set --max-wal-rate to off"


class WalRate(Check):
    _paid_at = 0.0
    _changed_since_reading = 0
    _bytes_per_row: float | None = None

    @staticmethod
    def review(given: Review) -> Iterator[str]:
        if given.pacing.max_wal_rate == math.inf:
            return
        try:
            health.rows(given.session, "health.wal_position")
        except health.Unreadable as cause:
            yield health.warning(_unreadable(cause), "the WAL rate", is_given=True)

    def objection(self, state: SlotState) -> Delay | Hold | None:
        rate = self.pacing.max_wal_rate
        if rate == math.inf:
            return None
        if (seconds := self._paid_at - time.monotonic()) > 0:
            return Delay(seconds)
        try:
            with self.connection.transaction(FAST_BOOKKEEPING):
                written, debt = pace.meter_wal(self.connection, self.context.record, rate)
        except DatabaseError as error:
            # The reading also locks the operation's row, and a timeout there says nothing about the position.
            if not is_permanent(error):
                raise
            return Hold(WaitKind.WAL_RATE, _unreadable(error))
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
