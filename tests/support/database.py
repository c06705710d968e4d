"""One test database: SQL against it, and the bgops command pointed at it."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psycopg
from psycopg.sql import Composable

from tests.support import commands, connections, in_process
from tests.support.commands import Environment, Process

if TYPE_CHECKING:
    from tests.support.cluster import Cluster

Query = str | Composable
Parameters = Sequence[Any] | Mapping[str, Any] | None


class Database:
    """Closing it ends every process, connection and clone that was made through it."""

    def __init__(
        self, cluster: "Cluster", name: str, folder: Path, cleanup: ExitStack, port: int | None = None
    ) -> None:
        self.cluster = cluster
        self.name = name
        self.folder = folder
        self.port = port or cluster.port
        self.url = self.url_for("app")
        self._cleanup = cleanup

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def url_for(self, role: str) -> str:
        return self.cluster.url(self.name, role, self.port)

    def via(self, port: int) -> "Database":
        """The same database and folder, reached through a proxy, a pooler or a standby."""
        return Database(self.cluster, self.name, self.folder, self._cleanup.enter_context(ExitStack()), port)

    def clone(self) -> "Database":
        """A copy of the data. PostgreSQL makes one only while nothing is connected to the original."""
        return self._cleanup.enter_context(self.cluster.copy_of(self.name))

    def connect(self, role: str = "app", autocommit: bool = True) -> psycopg.Connection:
        connection = connections.connect(self.url_for(role), autocommit)
        self._cleanup.callback(connection.close)
        return connection

    def session(self, role: str = "app") -> AbstractContextManager[psycopg.Connection]:
        """A clean session in autocommit for the length of a `with`. Change its settings only with SQL."""
        # A proxy or a pooler may send a new connection to another server than an old one.
        if self.port != self.cluster.port:
            return connections.connect(self.url_for(role))
        return self.cluster.connections.borrow(self.url_for(role))

    # Each of the next three gets a clean session, works across crashes and never blocks a clone.

    def execute(self, sql: Query, params: Parameters = None, *, role: str = "app") -> None:
        with self.session(role) as connection:
            connection.execute(sql, params)

    def rows(self, sql: Query, params: Parameters = None, *, role: str = "app") -> list[tuple[Any, ...]]:
        with self.session(role) as connection:
            return connection.execute(sql, params).fetchall()

    def value(self, sql: Query, params: Parameters = None, *, role: str = "app") -> Any:
        """The first column of the first row, or None if there is no row."""
        rows = self.rows(sql, params, role=role)
        return rows[0][0] if rows else None

    def bgops(
        self,
        *args: object,
        input: str | bytes | None = None,
        env: Environment | None = None,
        timeout: float = 60,
        fork: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run the real command to its end. In `env`, None removes a variable.

        With `fork=False` it starts in a new interpreter, and so must import for itself all that it uses.
        """
        return commands.run(args, self.folder, self._environment(env), input, timeout, fork=fork)

    def ok(self, *args: object, **options: Any) -> str:
        """Run the real command, require success, and return what it printed."""
        return _output_of(self.bgops(*args, **options))

    def start(self, *args: object, env: Environment | None = None, fork: bool = True) -> Process:
        """Start the real command in the background."""
        process = Process(args, self.folder, self._environment(env), fork=fork)
        self._cleanup.callback(process.close)
        return process

    def cli(
        self, *args: object, input: str | bytes | None = None, env: Environment | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Like `bgops`, but in this process: much faster, and for one thread at a time."""
        return in_process.run(args, self.url, self.folder, self._environment(env), input)

    def show(self, operation: object) -> dict[str, Any]:
        return json.loads(_output_of(self.cli("show", operation, "--json")))

    def _environment(self, changes: Environment | None) -> dict[str, str]:
        return commands.environment(
            {"BGOPS_DATABASE_URL": self.url, "PYTHONPATH": str(self.folder), **(changes or {})}
        )


def _output_of(result: subprocess.CompletedProcess[str]) -> str:
    assert result.returncode == 0, f"{result.args} exited {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()
