"""Reuses the connections of the rig's own queries. A new backend costs far more than most of them do."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

# What ALTER DATABASE and ALTER ROLE have set. Only a new session takes these up.
_DEFAULTS = "SELECT pg_catalog.array_agg(s::text)::text FROM pg_catalog.pg_db_role_setting s"

# Earlier versions cannot be told to publish a session's statistics, as they do when it ends.
_OLDEST_SERVER = 150000


def connect(url: str, autocommit: bool = True) -> psycopg.Connection:
    # Prepared statements would fail through PgBouncer.
    return psycopg.connect(url, autocommit=autocommit, prepare_threshold=None)


class IdleConnections:
    """Lends connections that behave as new ones would. Any thread may borrow one."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, list[tuple[psycopg.Connection, object]]] = defaultdict(list)

    @contextmanager
    def borrow(self, url: str) -> Iterator[psycopg.Connection]:
        connection, defaults = self._take(url) or _open(url)
        try:
            yield connection
            connection.commit()
        except BaseException:
            connection.close()
            raise
        if _reset(connection):
            self._idle[url].append((connection, defaults))
        else:
            connection.close()

    def close(self, database: str | None = None) -> None:
        """Closes those to one database, or all. PostgreSQL copies or drops only a database that is not in use."""
        for url in list(self._idle):
            if database is None or url.endswith(f"/{database}"):
                for connection, _ in self._idle.pop(url, []):
                    connection.close()

    def _take(self, url: str) -> tuple[psycopg.Connection, object] | None:
        try:
            connection, defaults = self._idle[url].pop()
        except IndexError:
            return None
        # This also finds a connection that a crash has ended, before the borrower sends anything on it.
        with suppress(psycopg.Error):
            if connection.execute(_DEFAULTS).fetchone() == defaults:
                return connection, defaults
        connection.close()
        return None


def _open(url: str) -> tuple[psycopg.Connection, object]:
    connection = connect(url)
    try:
        return connection, connection.execute(_DEFAULTS).fetchone()
    except BaseException:
        connection.close()
        raise


def _reset(connection: psycopg.Connection) -> bool:
    """Does what the end of the session would do, and returns whether that was possible."""
    with suppress(psycopg.Error):
        if connection.info.server_version >= _OLDEST_SERVER:
            connection.execute("DISCARD ALL")
            connection.execute("SELECT pg_catalog.pg_stat_force_next_flush()")
            return True
    return False
