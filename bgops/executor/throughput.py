"""Saves a slot's batch size and speed now and then, for `show` and for the next slot to start from."""

import time

from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.store import pace
from bgops.store.operations import Record

_SAVE_EVERY = 2.0


class Throughput:
    def __init__(self, connection: Connection, record: Record) -> None:
        self._connection, self._record = connection, record
        self._since, self._examined = time.monotonic(), 0

    def add(self, examined: int, *, batch_size: int, delay: float) -> None:
        """`delay` is the time until the next batch, which counts as part of this one's cost."""
        self._examined += examined
        if (elapsed := time.monotonic() - self._since) > _SAVE_EVERY:
            rate = self._examined / (elapsed + delay)
            with self._connection.transaction(FAST_BOOKKEEPING):
                pace.save(self._connection, self._record, min(batch_size, 2**31 - 1), rate)
            self._since, self._examined = time.monotonic() + delay, 0
