"""A running server with the test roles, and the making of databases in it."""

import secrets
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg
from psycopg import sql

from bgops.embedded import SUPERUSER, Server
from bgops.embedded.host import LOOPBACK
from tests.support.database import Database

_BARE_TEMPLATE = "template_bare"


class Cluster:
    """Has two ordinary roles: `app` owns every test database, and `other` has no grants."""

    def __init__(self, superuser_url: str) -> None:
        address = urlsplit(superuser_url)
        self.port = address.port
        self._superuser_login = address.netloc.rpartition("@")[0]
        self._databases: dict[str, Database] = {}

    def url(self, database: str, role: str = "app", port: int | None = None) -> str:
        login = self._superuser_login if role == SUPERUSER else role
        return f"postgresql://{login}@{LOOPBACK}:{port or self.port}/{database}"

    def execute(self, query: str | sql.Composable, database: str = "postgres") -> None:
        """Run a statement as the superuser."""
        with psycopg.connect(self.url(database, SUPERUSER), autocommit=True) as connection:
            connection.execute(query)

    def value(self, query: str) -> Any:
        """Read one value as the superuser."""
        with psycopg.connect(self.url("postgres", SUPERUSER), autocommit=True) as connection:
            return connection.execute(query).fetchone()[0]

    @cached_property
    def version(self) -> int:
        """The major version."""
        return int(self.value("SHOW server_version_num")) // 10_000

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
        name = f"test_{secrets.token_hex(6)}"
        self._copy(template, name)
        folder = tempfile.TemporaryDirectory(prefix="bgops-test-")
        cleanup = ExitStack()
        cleanup.callback(self._drop, name)
        self._databases[name] = Database(self, name, Path(cleanup.enter_context(folder)), cleanup)
        return self._databases[name]

    def close(self) -> None:
        """End what the open databases have started. They are not dropped: the server is about to go."""
        databases, self._databases = self._databases, {}
        with ExitStack() as cleanup:
            for database in databases.values():
                cleanup.callback(database.close)

    @cached_property
    def _installed_template(self) -> str:
        name = "template_installed"
        with self.database(installed=False) as database:
            database.ok("install")
            self._copy(database.name, name)
        return name

    def _copy(self, template: str, name: str) -> None:
        statement = sql.SQL("CREATE DATABASE {} OWNER app TEMPLATE {}")
        self.execute(statement.format(sql.Identifier(name), sql.Identifier(template)))

    def _drop(self, name: str) -> None:
        if self._databases.pop(name, None):
            self.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(name)))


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
