"""The connections that a scheduler's threads share."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bgops.db.session import Connection

_IDLE_SECONDS = 10.0
_REPLY_TIMEOUT = 20.0


class Connections:
    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Connection]] = []
        self._lent: set[Connection] = set()

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        with self._lock:
            connection = self._idle.pop()[1] if self._idle else None
        connection = connection or Connection(self._url)
        connection.reply_timeout = _REPLY_TIMEOUT
        with self._lock:
            self._lent.add(connection)
        try:
            yield connection
        except BaseException:
            # The others lead to the same server, which may have restarted or become a standby.
            connection.close()
            self.close_idle(0)
            raise
        finally:
            with self._lock:
                self._lent.discard(connection)
                if not connection.driver.closed:
                    self._idle.append((time.monotonic(), connection))

    def close_idle(self, longer_than: float = _IDLE_SECONDS) -> None:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0][0] >= longer_than:
                self._idle.pop(0)[1].close()

    def abort_overdue(self) -> None:
        with self._lock:
            for connection in self._lent:
                connection.abort_if_overdue()
