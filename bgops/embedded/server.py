"""The life of one throwaway server, from initdb to the removal of its folder."""

import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

from bgops.embedded import host
from bgops.embedded.binaries import runnable
from bgops.errors import Refused

SUPERUSER = "postgres"

_START_ATTEMPTS = 5
_LOOPBACK_ONLY = {"listen_addresses": host.LOOPBACK, "unix_socket_directories": ""}

# A superuser can run programs as the server's account, so other users of the machine must not become one.
_ACCESS_RULES = f"""\
host all,replication {SUPERUSER} {host.LOOPBACK}/32 scram-sha-256
host all,replication all {host.LOOPBACK}/32 trust
"""

# It signals only the process that was kept: the id may belong to another by the time this runs.
_STOP_SCRIPT = """\
while [ "$(head -n 1 {pid_file} 2>/dev/null)" = {pid} ] && kill -INT {pid} 2>/dev/null; do sleep 1; done
rm -rf {folder}
"""


class Server:
    """A PostgreSQL server on a free loopback port, with everything it writes in one temporary folder.

    Entering it starts it. Leaving it stops it and removes the folder, unless `keep` was called.
    """

    def __init__(self, binaries: Path | str, settings: Mapping[str, str] | None = None) -> None:
        self._binaries = Path(binaries).absolute()
        self._settings = dict(settings or {})
        self._password = secrets.token_hex(16)
        self._standbys = ExitStack()
        self._folder: Path | None = None
        self._kept = False
        self.bin = self._binaries
        self.port = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def folder(self) -> Path:
        """Holds the cluster in `data/`, and `server.log`."""
        if self._folder is None:
            raise RuntimeError("the server has no folder before it starts or after it is closed")
        return self._folder

    @property
    def running(self) -> bool:
        return self._folder is not None and self._pid_file.exists()

    @property
    def stop_command(self) -> str:
        """The shell command that stops a kept server and removes its folder."""
        return shlex.join(["sh", str(self.folder / "stop")])

    def url(self, database: str, role: str = SUPERUSER) -> str:
        """The superuser's URL holds a random password. Other roles need none."""
        login = f"{role}:{self._password}" if role == SUPERUSER else quote(role, safe="")
        return f"postgresql://{login}@{host.LOOPBACK}:{self.port}/{quote(database, safe='')}"

    def start(self) -> None:
        """Return once it takes connections. After `stop` or `crash` it has the same data and port."""
        if self._folder is None:
            with self._creating():
                self._initialise()
        elif not self.running:
            self._launch()

    def stop(self) -> None:
        """Shut down cleanly, and keep the data."""
        self._shut_down("fast")

    def crash(self) -> None:
        """Stop with no checkpoint, so that the next start goes through crash recovery."""
        self._shut_down("immediate")

    def standby(self, settings: Mapping[str, str] | None = None, name: str = "standby") -> "Server":
        """Start a streaming standby with `name` as its application_name. It is closed with this server."""
        standby = Server(self._binaries, {**(settings or {}), "cluster_name": name})
        standby._password = self._password
        address = f"{SUPERUSER}@{host.LOOPBACK}:{self.port}"
        with standby._creating(programs=self.bin):
            standby._back_up(primary=f"postgresql://{address}?application_name={quote(name, safe='')}")
        return self._standbys.enter_context(standby)

    def copy(self, settings: Mapping[str, str] | None = None) -> "Server":
        """Start a server on a copy of this stopped one's data, which is much quicker than initdb.

        It has this one's settings, except for those given. It runs this one's programs, so close it first.
        """
        if self.running:
            raise RuntimeError("stop the server before copying it")
        copy = Server(self._binaries, settings)
        copy._password = self._password
        with copy._creating(programs=self.bin):
            shutil.copytree(self._data, copy._data, dirs_exist_ok=True)
            for path in copy._data.rglob("*"):
                host.hand_over(path)
        return copy

    def promote(self) -> None:
        """Turn a standby into a primary, and return once it takes writes."""
        self._run("pg_ctl", "promote", "--wait", "--pgdata", self._data)

    def keep(self) -> str:
        """Leave the server running when it is closed and when this process ends. Returns `stop_command`."""
        script = _STOP_SCRIPT.format(
            pid=int(self._pid_file.read_text().splitlines()[0]),
            pid_file=shlex.quote(str(self._pid_file)),
            folder=shlex.quote(str(self.folder)),
        )
        (self.folder / "stop").write_text(script)
        self._kept = True
        return self.stop_command

    def close(self) -> None:
        """Stop the server and its standbys, and remove their folders."""
        self._standbys.close()
        if self._folder is None or self._kept:
            return
        try:
            self.crash()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder, self.port = None, 0

    @property
    def _data(self) -> Path:
        return self.folder / "data"

    @property
    def _log(self) -> Path:
        return self.folder / "server.log"

    @property
    def _pid_file(self) -> Path:
        return self._data / "postmaster.pid"

    @contextmanager
    def _creating(self, programs: Path | None = None) -> Iterator[None]:
        """Makes the folder, lets the body fill in the data, and starts the server."""
        self._folder = host.make_folder()
        try:
            self.bin = programs or runnable(self._binaries, self.folder)
            self._data.mkdir(mode=0o700)
            host.hand_over(self._data)
            self._write_private(self._log.name, "")
            yield
            self._configure()
            self._launch()
        except BaseException:
            # An interrupted initdb leaves a pid file, but no server that pg_ctl could stop.
            with suppress(Refused):
                self.close()
            raise

    def _initialise(self) -> None:
        password_file = self._write_private("password", self._password)
        options = ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self._run("initdb", *options, "--username", SUPERUSER, "--pwfile", password_file, self._data)
        (self._data / "pg_hba.conf").write_text(_ACCESS_RULES)

    def _back_up(self, primary: str) -> None:
        # In a file, the password stays out of the list of processes.
        password_file = self._write_private("passfile", f"*:*:*:{SUPERUSER}:{self._password}\n")
        source = f"{primary}&passfile={quote(str(password_file))}"
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-password"]
        self._run("pg_basebackup", *options, "--dbname", source, "--pgdata", self._data)

    def _write_private(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.touch(mode=0o600)
        path.write_text(text)
        host.hand_over(path)
        return path

    def _configure(self) -> None:
        # The last line for a setting wins, so a standby's own settings override those it copied.
        with (self._data / "postgresql.conf").open("a", encoding="utf-8") as file:
            for name, value in (self._settings | _LOOPBACK_ONLY).items():
                escaped = value.replace("\\", "\\\\").replace("'", "''")
                file.write(f"{name} = '{escaped}'\n")

    def _launch(self) -> None:
        arguments: list[str | Path] = ["start", "--wait", "--pgdata", self._data, "--log", self._log]
        for _ in range(_START_ATTEMPTS):
            # Clients hold the port of a server that has run before, so that one is waited for.
            port = self.port or host.free_port()
            logged = self._log.stat().st_size
            result = host.run(self.bin / "pg_ctl", *arguments, "-o", f"-p {port}", cwd=self.folder)
            if result.returncode == 0:
                self.port = port
                return
            reason = self._log.read_bytes()[logged:].decode(errors="replace") or result.stdout
            if "could not bind" not in reason:
                break
            time.sleep(0.2)
        raise Refused(f"the throwaway PostgreSQL server did not start:\n{reason.strip()}")

    def _shut_down(self, mode: str) -> None:
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode", mode, "--pgdata", self._data)

    def _run(self, program: str, *arguments: str | Path) -> None:
        result = host.run(self.bin / program, *arguments, cwd=self.folder)
        if result.returncode != 0:
            raise Refused(f"{program} failed for the throwaway PostgreSQL server:\n{result.stdout.strip()}")
