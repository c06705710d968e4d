"""What the faults are aimed at: a server, a proxy in front of it, a PgBouncer, and the runners."""

import json
import shutil
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from bgops.embedded import Server
from tests.support import Database, LocalCluster, Process, Proxy, counters, local_cluster
from tests.support.pgbouncer import running_pgbouncer
from tests.support.released import Release
from tests.torture.old_snapshot import OldSnapshot

RUNNERS = 4
CAPACITY = 8
# A short lease leaves less of the run spent in waiting.
LEASE_SECONDS = 3


@dataclass
class Runner:
    port: int
    process: Process
    frozen_until: float | None = None
    is_leaving: bool = False
    is_old: bool = True  # whether it was started from the previous release


class Site:
    """`db` leads straight to the primary. Every runner goes through the proxy, and one through PgBouncer too.

    It begins with the schema and the runners of the previous release.
    """

    def __init__(self, cluster: LocalCluster, release: Release, cleanup: ExitStack) -> None:
        self._release, self._cleanup = release, cleanup
        self.server = cluster.server
        self.db = cluster.database(installed=False)
        self.is_upgraded = False
        self.snapshot = OldSnapshot()
        self.command("install")
        self.db.execute(f"UPDATE bgops.control SET lease = '{LEASE_SECONDS}s'")
        counters.configure(self.db, capacity=CAPACITY, time_slice="1s", partition_age="20s", retention="20s")
        self.proxy = cleanup.enter_context(Proxy(self.server.port))
        pooled = cleanup.enter_context(running_pgbouncer(self.proxy.port, pool_size=CAPACITY + 2))
        ports = [pooled, *[self.proxy.port] * (RUNNERS - 1)]
        self.runners = [Runner(port, self._start(port)) for port in ports]
        self.deaths: list[str] = []

    def command(self, *args: object) -> str:
        """Runs a command of the version that the schema is at, and returns what it printed."""
        return counters.ok(self.db, *args) if self.is_upgraded else self._release.ok(self.db, *args)

    def show(self, operation: object) -> dict[str, Any]:
        return json.loads(self.command("show", operation, "--json"))

    def working(self) -> list[Runner]:
        """The runners that are awake and hold a slot."""
        return self.awake_among("SELECT runner FROM bgops.slots")

    def awake_among(self, query: str) -> list[Runner]:
        """Of the runners whose names the query returns, those that are neither frozen nor on their way out."""
        pids = {name.split()[-1] for (name,) in self.db.rows(query)}
        return [
            runner
            for runner in self.runners
            if str(runner.process.pid) in pids and runner.frozen_until is None and not runner.is_leaving
        ]

    def batches(self) -> int:
        return self.db.value("SELECT count(*) FROM batches")

    def tend(self) -> None:
        """Wakes the frozen whose time has come, replaces those that have ended, and keeps a snapshot open."""
        self.snapshot.keep(self.db)
        for runner in self.runners:
            if runner.frozen_until is not None and time.monotonic() > runner.frozen_until:
                runner.process.thaw()
                runner.frozen_until = None
            is_too_old = runner.is_old and self.is_upgraded
            if (code := runner.process.poll()) is not None:
                if not is_too_old and (not runner.is_leaving or code not in (0, -signal.SIGKILL)):
                    self.deaths.append(f"exit {code}: {runner.process.stderr_text[-500:]}")
                self._read_log(runner)
                runner.process, runner.is_leaving = self._start(runner.port), False
                runner.is_old = not self.is_upgraded

    def tend_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.tend()
            time.sleep(0.1)

    def upgrade_schema(self) -> bool:
        """The old runners are left up. They must commit nothing, and are then replaced."""
        install = self.db.start("install")
        # It may have to wait for a frozen runner, which must be woken on time.
        while install.poll() is None:
            self.tend_for(0.1)
        assert "upgraded from" in install.stdout_text, install.stderr_text
        batches = self.batches()
        time.sleep(LEASE_SECONDS)
        assert self.batches() == batches, "an old runner has committed a batch after the upgrade"
        self.is_upgraded = True
        for runner in self.runners:
            runner.process.kill()
            runner.frozen_until = None
        return True

    def new_server(self) -> tuple[Server, Database]:
        """Another server, with an empty database of the name that the runners connect to."""
        cluster = self._cleanup.enter_context(local_cluster())
        cluster.execute(f"CREATE DATABASE {self.db.name} OWNER app")
        db = Database(cluster, self.db.name, self.db.folder, ExitStack())
        return cluster.server, self._cleanup.enter_context(db)

    def discard_server(self) -> None:
        self.server.crash()
        # Closing it would close its standbys too, so only its data goes now.
        shutil.rmtree(self.server.folder / "data")

    def move_to(self, server: Server, db: Database) -> None:
        self.server, self.db = server, db
        self.proxy.retarget(server.port)

    def read_logs(self) -> None:
        for runner in self.runners:
            self._read_log(runner)

    def _read_log(self, runner: Runner) -> None:
        log = runner.process.stderr_text
        self.deaths += [
            log[log.find(sign) :][:1500] for sign in ("Traceback", "fault in bgops") if sign in log
        ]

    def _start(self, port: int) -> Process:
        db, args = self.db.via(port), ("schedule", "--loop")
        return db.start(*args) if self.is_upgraded else self._release.start(db, *args)
