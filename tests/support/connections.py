"""Reuses connections. A new backend must load the catalogs, which costs more than most tests' queries do."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from bgops.embedded.host import LOOPBACK
from tests.support.environment import shortcuts_are_allowed

# What ALTER DATABASE and ALTER ROLE have set. Only a new session takes these up.
_DEFAULTS = "SELECT pg_catalog.array_agg(s::text)::text FROM pg_catalog.pg_db_role_setting s"

# What DISCARD ALL does, except that it keeps the plans of bgops's functions. It also publishes the statistics.
_CLEAN_UP = """
    CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *; DISCARD TEMP;
    DISCARD SEQUENCES; SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.pg_stat_force_next_flush()"""

# Earlier versions cannot be told to publish a session's statistics, as they do when it ends.
_OLDEST_SERVER = 150000


def connect(url: str, autocommit: bool = True) -> psycopg.Connection:
    # Prepared statements would fail through PgBouncer.
    return psycopg.connect(url, autocommit=autocommit, prepare_threshold=None)


@dataclass(eq=False)
class _Pooled:
    url: str
    database: str
    connection: psycopg.Connection
    defaults: object = None


class ConnectionPool:
    """Lends connections to one server, each with no state of its last borrower. Any thread may borrow one."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._lock = threading.Lock()
        self._idle: list[_Pooled] = []

    @contextmanager
    def borrow(self, url: str) -> Iterator[psycopg.Connection]:
        pooled = self._take(url)
        try:
            yield pooled.connection
            pooled.connection.commit()
        except BaseException:
            pooled.connection.close()
            raise
        self._put_back(pooled)

    @contextmanager
    def lending_to_bgops(self) -> Iterator[None]:
        """Within this, the connections that bgops opens from this process to the server come from the pool."""
        connect_anew, is_over = psycopg.Connection.connect, threading.Event()

        def connect_or_borrow(url: str = "", **options: Any) -> psycopg.Connection:
            if options != {"autocommit": True, "prepare_threshold": None} or not self._serves(url):
                return connect_anew(url, **options)
            pooled = self._take(url)
            return _LentConnection(
                pooled, lambda: pooled.connection.close() if is_over.is_set() else self._put_back(pooled)
            )

        try:
            with mock.patch.object(psycopg.Connection, "connect", staticmethod(connect_or_borrow)):
                yield
        finally:
            is_over.set()

    def backends(self) -> list[int]:
        """The process ids of the idle connections."""
        with self._lock:
            return [pooled.connection.info.backend_pid for pooled in self._idle]

    def close(self, database: str | None = None) -> None:
        """Closes those to one database, or all. PostgreSQL copies or drops only a database that is not in use."""
        while pooled := self._pop(lambda each: database in (None, each.database)):
            pooled.connection.close()

    def _serves(self, url: str) -> bool:
        # These variables would shape a new session, but not one that is already open.
        if any(name.startswith("PG") for name in os.environ):
            return False
        parameters = conninfo_to_dict(url)
        return (parameters.get("host"), parameters.get("port")) == (LOOPBACK, str(self._port))

    def _pop(self, is_wanted: Callable[[_Pooled], bool]) -> _Pooled | None:
        with self._lock:
            pooled = next(filter(is_wanted, reversed(self._idle)), None)
            if pooled:
                self._idle.remove(pooled)
            return pooled

    def _take(self, url: str) -> _Pooled:
        while pooled := self._pop(lambda each: each.url == url):
            # This also finds a connection that a crash has ended, before the borrower sends anything on it.
            with suppress(psycopg.Error):
                if pooled.connection.execute(_DEFAULTS).fetchone() == pooled.defaults:
                    return pooled
            pooled.connection.close()
        connection = connect(url)
        try:
            return _Pooled(url, connection.info.dbname, connection, connection.execute(_DEFAULTS).fetchone())
        except BaseException:
            connection.close()
            raise

    def _put_back(self, pooled: _Pooled) -> None:
        connection = pooled.connection
        with suppress(psycopg.Error):
            # Without autocommit, the clean-up itself would leave a transaction open.
            is_reusable = connection.autocommit and connection.info.server_version >= _OLDEST_SERVER
            if is_reusable and shortcuts_are_allowed():
                connection.execute(_CLEAN_UP)
                with self._lock:
                    self._idle.append(pooled)
                return
        connection.close()


class _LentConnection(psycopg.Connection):
    """Closing it gives the session back, unless something might still happen to that session."""

    def __init__(self, pooled: _Pooled, put_back: Callable[[], None]) -> None:
        super().__init__(pooled.connection.pgconn)
        self.autocommit, self.prepare_threshold = True, None
        self._put_back, self._was_interrupted = put_back, False

    def fileno(self) -> int:
        # bgops asks for the socket in order to shut it down.
        self._was_interrupted = True
        return super().fileno()

    def cancel_safe(self, **options: Any) -> None:
        self._was_interrupted = True
        super().cancel_safe(**options)

    def close(self) -> None:
        is_at_rest = not self.closed and self.info.transaction_status == pq.TransactionStatus.IDLE
        if is_at_rest and not self._was_interrupted:
            # From here on this object leads nowhere, like any closed connection. libpq rejects the string.
            self.pgconn = pq.PGconn.connect_start(b"closed")
            self._put_back()
        super().close()
