"""A running server with the test roles, and the making of databases in it."""

import secrets
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg import sql

from bgops.embedded import SUPERUSER, Server
from bgops.embedded.host import LOOPBACK
from tests.support.connections import ConnectionPool
from tests.support.database import Database
from tests.support.waiting import wait_until

_BARE_TEMPLATE = "template_bare"
_INSTALLED_TEMPLATE = "template_installed"

_END_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = %s AND pid <> pg_backend_pid()"""
_CATALOGS = "SELECT string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'pg_catalog'"


def _new_name() -> str:
    return f"test_{secrets.token_hex(6)}"


class Cluster:
    """Has two ordinary roles: `app` owns every test database, and `other` has no grants."""

    def __init__(self, superuser_url: str) -> None:
        address = urlsplit(superuser_url)
        self.port = address.port
        self._superuser_login = address.netloc.rpartition("@")[0]
        self._databases: dict[str, Database] = {}
        self.connections = ConnectionPool()

    def url(self, database: str, role: str = "app", port: int | None = None) -> str:
        login = self._superuser_login if role == SUPERUSER else role
        return f"postgresql://{login}@{LOOPBACK}:{port or self.port}/{database}"

    def execute(self, query: str | sql.Composable, database: str = "postgres") -> None:
        """Run a statement as the superuser."""
        # It may be a statement that needs a database to be unused.
        for name in list(self._databases):
            self.connections.close(name)
        with self._as_superuser(database) as connection:
            connection.execute(query)

    def value(self, query: str) -> Any:
        """Read one value as the superuser."""
        with self._as_superuser() as connection:
            return connection.execute(query).fetchone()[0]

    @cached_property
    def version(self) -> int:
        """The major version."""
        return int(self.value("SHOW server_version_num")) // 10_000

    def skip_before(self, version: int, feature: str) -> None:
        if self.version < version:
            pytest.skip(f"{feature} is new in PostgreSQL {version}")

    @cached_property
    def has_icu_and_contrib(self) -> bool:
        return self.value(
            "SELECT EXISTS (SELECT FROM pg_collation WHERE collname = 'en-x-icu')"
            " AND EXISTS (SELECT FROM pg_available_extensions WHERE name = 'citext')"
        )

    def prepare(self) -> None:
        self.execute("CREATE ROLE app LOGIN; CREATE ROLE other LOGIN")
        self._copy("template0", _BARE_TEMPLATE)
        # PostgreSQL 14 lets every role create in public and later versions do not; tests see one behaviour.
        self.execute(
            "ALTER SCHEMA public OWNER TO app; REVOKE CREATE ON SCHEMA public FROM PUBLIC", _BARE_TEMPLATE
        )

    def database(self, *, installed: bool = True) -> Database:
        """A new database, with or without bgops. Closing it drops it."""
        return self.copy_of(self._installed_template if installed else _BARE_TEMPLATE)

    def copy_of(self, template: str) -> Database:
        name = _new_name()
        self._copy(template, name)
        return self._open(name)

    def close(self) -> None:
        """End what the open databases have started. They are not dropped: the server is about to go."""
        databases, self._databases = self._databases, {}
        with ExitStack() as cleanup:
            cleanup.callback(self.connections.close)
            for database in databases.values():
                cleanup.callback(database.close)

    @cached_property
    def _installed_template(self) -> str:
        # A server that was copied from another has it already.
        if self.value(f"SELECT count(*) FROM pg_database WHERE datname = '{_INSTALLED_TEMPLATE}'"):
            return _INSTALLED_TEMPLATE
        with self.database(installed=False) as database:
            database.ok("install")
            # Every new backend reads the catalogs, and does so faster once they are vacuumed.
            self.execute(f"VACUUM (FREEZE, ANALYZE) {self.value(_CATALOGS)}", database.name)
            self._copy(database.name, _INSTALLED_TEMPLATE)
        # The first connection writes a cache of the catalogs, which each copy then inherits.
        self.execute("SELECT", _INSTALLED_TEMPLATE)
        return _INSTALLED_TEMPLATE

    def _open(self, name: str) -> Database:
        folder = tempfile.TemporaryDirectory(prefix="bgops-test-")
        cleanup = ExitStack()
        cleanup.callback(self._drop, name)
        self._databases[name] = Database(self, name, Path(cleanup.enter_context(folder)), cleanup)
        return self._databases[name]

    def _end_sessions(self, connection: psycopg.Connection, name: str) -> None:
        wait_until(lambda: not connection.execute(_END_SESSIONS, [name]).rowcount, "sessions to end")

    def _as_superuser(self, database: str = "postgres") -> AbstractContextManager[psycopg.Connection]:
        return self.connections.borrow(self.url(database, SUPERUSER))

    def _copy(self, template: str, name: str) -> None:
        statement = "CREATE DATABASE {} OWNER app TEMPLATE {}"
        if template in (_BARE_TEMPLATE, _INSTALLED_TEMPLATE) and self.version >= 15:
            # For a small database, copying files is cheaper than writing each page to the WAL.
            statement += " STRATEGY FILE_COPY"
        self.connections.close(template)
        with self._as_superuser() as connection:
            connection.execute(sql.SQL(statement).format(sql.Identifier(name), sql.Identifier(template)))

    def _drop(self, name: str) -> None:
        if not self._databases.pop(name, None):
            return
        self.connections.close(name)
        with self._as_superuser() as connection:
            # FORCE would end them too, but then sleeps for 100 ms before it looks again.
            self._end_sessions(connection, name)
            connection.execute(
                sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(name))
            )


class LocalCluster(Cluster):
    """A cluster whose server runs on this machine, and so can be stopped, crashed and replicated."""

    def __init__(self, server: Server) -> None:
        super().__init__(server.url("postgres"))
        self.server = server
        self._standbys = ExitStack()

    def close(self) -> None:
        with self._standbys:
            super().close()

    def start(self) -> None:
        self.server.start()

    def stop(self) -> None:
        self.server.stop()

    def crash(self) -> None:
        self.server.crash()

    def promote(self) -> None:
        self.server.promote()

    def standby(self, settings: Mapping[str, str] | None = None, name: str = "standby") -> "LocalCluster":
        """A streaming standby. `database.via(standby.port)` is a database's copy on it."""
        return self._standbys.enter_context(closing(LocalCluster(self.server.standby(settings, name))))

    def _drop(self, name: str) -> None:
        # A test may leave its server down.
        if self.server.running:
            super()._drop(name)
