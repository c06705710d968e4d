"""What the benchmarks share: a server with durable settings, interleaved timing, and figures with goals."""

import operator
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import Cluster, chosen_cluster

# Checkpoints are taken between runs, so that none falls into one way's time and not another's.
DURABLE = {"fsync": "on", "shared_buffers": "1GB", "max_wal_size": "16GB", "checkpoint_timeout": "1h"}
ROUNDS = int(os.environ.get("ROUNDS", "3"))


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    @property
    def goal(self) -> str:
        limits = {"at most": self.at_most, "at least": self.at_least}
        return ", ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)

    @property
    def is_met(self) -> bool:
        limits = ((operator.le, self.at_most), (operator.ge, self.at_least))
        return all(limit is None or within(self.value, limit) for within, limit in limits)

    def __str__(self) -> str:
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        verdict = f"[{'ok' if self.is_met else 'MISSED'}: {self.goal}]" if self.goal else ""
        return "  ".join(
            filter(None, [f"{self.name:<72}", f"{value} {self.unit}".strip(), verdict, self.note])
        )


def report(figures: Iterable[Figure]) -> bool:
    """Prints each as it comes, and returns whether all met their goals."""
    met = True
    for figure in figures:
        print(figure, flush=True)
        met &= figure.is_met
    return met


def durable_cluster(settings: Mapping[str, str] | None = None) -> AbstractContextManager[Cluster]:
    return chosen_cluster({**DURABLE, **(settings or {})})


@contextmanager
def seasoned_cluster() -> Iterator[Cluster]:
    """A durable server that has WAL files to reuse, like one that has been up for a while.

    A new one must make each file as it goes, which would fall on whichever ways happen to run first.
    """
    with durable_cluster({"min_wal_size": "2GB", "wal_keep_size": "0"}) as cluster:
        for _ in range(96):
            cluster.execute("SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()")
        cluster.execute("CHECKPOINT")
        yield cluster


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def interleaved(ways: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each way's median result. They take turns, also at going first, so that the machine's moods fall on all alike."""
    results: dict[str, list[float]] = {name: [] for name in ways}
    names = list(ways)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(ways[name]())
    return {name: statistics.median(values) for name, values in results.items()}


def require(condition: object, what: str) -> None:
    if not condition:
        raise SystemExit(f"wrong result: expected {what}")


def peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    """Waits for the process, and returns its largest resident size.

    It is read from Linux's /proc, because `ru_maxrss` would count the memory of the process that forked it.
    """
    peak = 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), peak)
        time.sleep(0.02)
    return peak / 1024
