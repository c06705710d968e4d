"""What the application feels: pgbench's single-row updates during one statement, and during `bgops run`."""

import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import chart
from benchmarks.data import REVERIFY, bgops_run, items, on_a_copy, one_statement
from benchmarks.harness import Figure, interleaved, require, seasoned_cluster
from tests.support import Database
from tests.support.servers import local_binaries

ROWS = 300_000
RATE = 300
CHART = Path(__file__).parent.parent / "docs" / "latency.svg"

SCRIPT = f"\\set id random(1, {ROWS})\nUPDATE items SET verified_at = now() WHERE id = :id;\n"


@dataclass(frozen=True)
class Trial:
    """Each update's time since the work began, and its latency in milliseconds from when it was due."""

    updates: list[tuple[float, float]]
    seconds: float

    @property
    def p99(self) -> float:
        return statistics.quantiles([ms for at, ms in self.updates if 0 <= at <= self.seconds], n=100)[98]


def _under_load(work: Callable[[Database], float], trials: list[Trial]) -> Callable[[Database], float]:
    def action(database: Database) -> float:
        (database.folder / "update.sql").write_text(SCRIPT)
        options = f"--no-vacuum --file update.sql --client 8 --rate {RATE} --time 3600 --log".split()
        command = [local_binaries() / "pgbench", *options, database.url]
        with subprocess.Popen(command, cwd=database.folder, stdout=subprocess.DEVNULL) as application:
            try:
                time.sleep(1)
                began = time.time()
                took = work(database)
                time.sleep(1 + took / 2)
            finally:
                # This is how its own --time ends it, with the log complete.
                application.send_signal(signal.SIGALRM)
        lines = [
            line.split() for line in next(database.folder.glob("pgbench_log.*")).read_text().splitlines()
        ]
        require(
            application.returncode == 0 and all(line[2].isdigit() for line in lines), "no application errors"
        )
        latencies = ((int(line[4]) + int(line[5]) / 1e6, int(line[2]) / 1e6) for line in lines)
        updates = [(ended - latency - began, latency * 1000) for ended, latency in latencies]
        require(max(updates)[0] > took, "the application to make every update that fell due during the work")
        trials.append(Trial(updates, took))
        return trials[-1].p99

    return action


def measure() -> Iterator[Figure]:
    works = {
        "one statement": one_statement(REVERIFY),
        "bgops run": bgops_run(REVERIFY),
        "shorter": bgops_run(REVERIFY, "--batch-time", "20ms"),
    }
    trials: dict[str, list[Trial]] = {name: [] for name in works}
    with seasoned_cluster() as cluster, items(cluster, ROWS) as template:
        p99 = interleaved(
            {n: on_a_copy(template, REVERIFY, _under_load(w, trials[n])) for n, w in works.items()}, rounds=5
        )
    typical = {
        name: min(found, key=lambda trial: abs(trial.p99 - p99[name])) for name, found in trials.items()
    }
    CHART.write_text(
        chart.latency(
            {name: (trial.updates, trial.seconds) for name, trial in typical.items() if name != "shorter"}
        )
    )
    note = f"{p99['one statement']:,.0f} ms against {p99['bgops run']:.1f} ms, with no application errors"
    ratio = p99["one statement"] / p99["bgops run"]
    yield Figure(
        "the application's p99 under one statement, against bgops run",
        ratio,
        "times",
        at_least=100,
        note=note,
    )
    lengths = f"{typical['shorter'].seconds:.1f} s against {typical['bgops run'].seconds:.1f} s"
    note = f"{p99['shorter']:.1f} ms; done in {lengths}"
    yield Figure(
        "  the same with --batch-time 20ms", p99["one statement"] / p99["shorter"], "times", note=note
    )
