"""Time and memory as the table grows."""

import statistics
import time
from collections.abc import Callable, Iterator

from benchmarks.data import REVERIFY, items, on_a_copy
from benchmarks.harness import Figure, interleaved, peak_megabytes, require, seasoned_cluster
from tests.support import Database

SMALL, LARGE = 200_000, 2_000_000


def _run(peaks: list[float]) -> Callable[[Database], float]:
    def action(database: Database) -> float:
        began = time.perf_counter()
        process = database.start("run", REVERIFY.sql)
        peaks.append(peak_megabytes(process))
        require(process.returncode == 0, f"bgops run to succeed: {process.stderr_text}")
        return time.perf_counter() - began

    return action


def measure() -> Iterator[Figure]:
    peaks: dict[str, list[float]] = {"small": [], "large": []}
    with seasoned_cluster() as cluster:
        templates = {"small": items(cluster, SMALL), "large": items(cluster, LARGE)}
        took = interleaved({name: on_a_copy(templates[name], REVERIFY, _run(peaks[name])) for name in peaks})
    small, large = map(statistics.median, peaks.values())
    note = f"{took['large']:.1f} s for {LARGE:,} rows, {took['small']:.1f} s for {SMALL:,}"
    yield Figure("ten times the rows: time", took["large"] / took["small"], "times", at_most=11, note=note)
    yield Figure("ten times the rows: memory", large / small, "times", at_most=1.05)
    yield Figure("the runner's peak memory", large, "MB", at_most=100)
