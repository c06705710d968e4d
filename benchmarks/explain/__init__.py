"""Counts the buffers that the product's own SQL touches. Unlike times, they do not depend on the machine."""

from collections.abc import Iterator

from benchmarks.explain import batches, pick
from benchmarks.harness import Figure
from tests.support import chosen_cluster


def measure(scale: float = 1.0, *, plans: bool = False) -> Iterator[Figure]:
    with chosen_cluster(
        {"autovacuum": "off", "jit": "off", "max_wal_size": "16GB", "maintenance_work_mem": "512MB"}
    ) as cluster:
        yield from pick.figures(cluster, int(100_000 * scale), plans=plans)
        yield from batches.figures(cluster, int(1_000_000 * scale), plans=plans)
