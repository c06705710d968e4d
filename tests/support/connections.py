"""Reuses the connections of a test's own SQL, as a new backend costs more than most of those queries."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg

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

    def __init__(self) -> None:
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

    def close(self, database: str | None = None) -> None:
        """Closes those to one database, or all. PostgreSQL copies or drops only a database that is not in use."""
        while pooled := self._pop(lambda each: database in (None, each.database)):
            pooled.connection.close()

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
