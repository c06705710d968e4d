"""The demo's databases, their config file, and a prompt at which to type commands."""

import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from bgops.db.quoting import identifier
from bgops.db.session import Connection
from bgops.embedded import Server
from bgops.errors import Error

_ROLE = "demo"


class Stage:
    """The demo's environment. The superuser is used only to create the role and its databases."""

    def __init__(self, server: Server, databases: Iterable[str], say: Callable[[str], None]) -> None:
        self._server, self.say = server, say
        with Connection(server.url("postgres")) as connection:
            connection.run(f"CREATE ROLE {_ROLE} LOGIN")
        self.urls = {name: self._create_database(name) for name in databases}
        self.config = server.folder / "bgops.toml"
        self.config.write_text(
            "\n".join(f'[databases.{name}]\nurl = "{url}"\n' for name, url in self.urls.items())
        )

    def _create_database(self, name: str) -> str:
        with Connection(self._server.url("postgres")) as connection:
            connection.run(f"CREATE DATABASE {identifier(name)} OWNER {_ROLE}")
        return self._server.url(name, _ROLE)

    def sandbox(self) -> Path:
        """Makes an empty database, and returns a file that gives a shell its URL and a psql."""
        script = self._server.folder / "sandbox.sh"
        # BGOPS_DATABASE_URL would win over DATABASE_URL, and may name a real database.
        script.write_text(
            "unset BGOPS_DATABASE_URL\n"
            f"export DATABASE_URL={shlex.quote(self._create_database('sandbox'))}\n"
            f'export PATH="$PATH":{shlex.quote(str(self._server.bin))}\n'
        )
        return script

    def execute(self, database: str, text: str) -> None:
        with Connection(self.urls[database]) as connection:
            connection.run(text)

    def is_true(self, database: str, query: str) -> bool:
        with Connection(self.urls[database]) as connection:
            return connection.first_row(query) == (True,)

    def bgops(self, *arguments: str) -> None:
        """Shows a command, and its output as it comes. It runs beside the config file, and so finds it."""
        self.say("$ bgops " + " ".join(f'"{word}"' if " " in word else word for word in arguments))
        with subprocess.Popen(
            [sys.executable, "-m", "bgops", *arguments],
            cwd=self.config.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    self.say(_without_date(line.rstrip()))
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise Error(f"the demo's bgops {arguments[0]} exited with {process.returncode}")


def _without_date(line: str) -> str:
    return re.sub(r"^[\d-]+T([\d:]+)[+-]\d+ ", r"\1 ", line)
