"""An application played by pgbench, with the latency of each of its transactions."""

import re
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from benchmarks.harness import require
from tests.support import Database
from tests.support.servers import local_binaries

CLIENTS = 8
_READ = "SELECT count(*), max(checksum) FROM items WHERE id BETWEEN :id AND :id + 200;"
_UPDATE = "UPDATE items SET verified_at = now() WHERE id = {};"
WORKLOADS = {
    "updates only": _UPDATE.format(":id"),
    "reads and updates": f"{_READ}\n{_UPDATE.format(':id')}",
    "reads only": _READ,
    "20 hot rows": f"{_READ}\n{_UPDATE.format('1 + :id % 20 * (:rows / 20)')}",
}


@dataclass
class Run:
    """Each transaction's due time by the wall clock, and its latency in milliseconds from then."""

    transactions: list[tuple[float, float]] = field(default_factory=list)

    def between(self, start: float, end: float) -> list[float]:
        return [milliseconds for at, milliseconds in self.transactions if start <= at <= end]

    def p99(self, start: float, end: float) -> float:
        return statistics.quantiles(self.between(start, end), n=100)[98]

    def rate(self, start: float, end: float) -> float:
        return len(self.between(start, end)) / (end - start)


def _command(database: Database, workload: str, rows: int) -> list[object]:
    (database.folder / "application.sql").write_text(
        f"\\set rows {rows}\n\\set id random(1, :rows)\n{WORKLOADS[workload]}\n"
    )
    return [
        local_binaries() / "pgbench",
        "--no-vacuum",
        "--file=application.sql",
        f"--client={CLIENTS}",
        database.url,
    ]


def capacity(database: Database, workload: str, rows: int, seconds: int = 3) -> float:
    """Transactions a second with nothing else running."""
    command = [*_command(database, workload, rows), f"--time={seconds}"]
    # The first seconds after a checkpoint write whole pages, and would put the figure far too low.
    subprocess.run(command, cwd=database.folder, check=True, capture_output=True)
    output = subprocess.run(command, cwd=database.folder, check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


@contextmanager
def running(database: Database, workload: str, rows: int, rate: float | None) -> Iterator[Run]:
    """With no rate it goes as fast as it can. The result is filled in when the block ends."""
    command = [
        *_command(database, workload, rows),
        "--time=3600",
        "--log",
        *([f"--rate={rate}"] if rate else []),
    ]
    run = Run()
    with subprocess.Popen(command, cwd=database.folder, stdout=subprocess.DEVNULL) as application:
        try:
            yield run
            wanted = time.time()
            time.sleep(0.3)
        finally:
            # This is how its own --time ends it, with the log complete.
            application.send_signal(signal.SIGALRM)
    log = next(database.folder.glob("pgbench_log.*"))
    lines = [line.split() for line in log.read_text().splitlines()]
    log.unlink()
    require(application.returncode == 0 and all(line[2].isdigit() for line in lines), "no application errors")
    ended = ((int(line[4]) + int(line[5]) / 1e6, int(line[2]) / 1e6) for line in lines)
    run.transactions = [(at - latency, latency * 1000) for at, latency in ended]
    # Transactions that fell due and were never sent have waited at least until now.
    if rate and (behind := wanted - max(run.transactions)[0]) > 0:
        last = wanted - behind
        run.transactions += [
            (last + n / rate, (behind + 0.3 - n / rate) * 1000) for n in range(int(behind * rate))
        ]
