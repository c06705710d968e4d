"""What the faults are aimed at: a server, a proxy in front of it, a PgBouncer, and the runners."""

import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass

from tests.support import LocalCluster, Process, Proxy, counters
from tests.support.pgbouncer import running_pgbouncer

RUNNERS = 4
CAPACITY = 8


@dataclass
class Runner:
    port: int
    process: Process
    frozen_until: float | None = None
    is_leaving: bool = False


class Site:
    """`db` leads straight to the primary. Every runner goes through the proxy, and one through PgBouncer too."""

    def __init__(self, cluster: LocalCluster, cleanup: ExitStack) -> None:
        self.server = cluster.server
        self.db = cluster.database()
        counters.configure(self.db, capacity=CAPACITY, time_slice="1s", partition_age="20s", retention="20s")
        self.proxy = cleanup.enter_context(Proxy(self.server.port))
        pooled = cleanup.enter_context(running_pgbouncer(self.proxy.port, pool_size=CAPACITY + 2))
        ports = [pooled, *[self.proxy.port] * (RUNNERS - 1)]
        self.runners = [Runner(port, self._start(port)) for port in ports]
        self.deaths: list[str] = []

    def working(self) -> list[Runner]:
        """The runners that are awake and hold a slot."""
        holders = {name.split()[-1] for (name,) in self.db.rows("SELECT runner FROM bgops.slots")}
        return [
            runner
            for runner in self.runners
            if str(runner.process.pid) in holders and runner.frozen_until is None and not runner.is_leaving
        ]

    def batches(self) -> int:
        return self.db.value("SELECT count(*) FROM batches")

    def tend(self) -> None:
        """Wakes the frozen whose time has come, and replaces those that have ended."""
        for runner in self.runners:
            if runner.frozen_until is not None and time.monotonic() > runner.frozen_until:
                runner.process.thaw()
                runner.frozen_until = None
            if (code := runner.process.poll()) is not None:
                if not runner.is_leaving or code not in (0, -signal.SIGKILL):
                    self.deaths.append(f"exit {code}: {runner.process.stderr_text[-500:]}")
                self._read_log(runner)
                runner.process, runner.is_leaving = self._start(runner.port), False

    def read_logs(self) -> None:
        for runner in self.runners:
            self._read_log(runner)

    def _read_log(self, runner: Runner) -> None:
        log = runner.process.stderr_text
        self.deaths += [
            log[log.find(sign) :][:1500] for sign in ("Traceback", "fault in bgops") if sign in log
        ]

    def _start(self, port: int) -> Process:
        return self.db.via(port).start("schedule", "--loop")
