"""One statement over many schemas: the time to queue it, and to work it."""

from collections.abc import Iterator

from benchmarks.harness import Figure, durable_cluster, require, seconds
from tests.support import Cluster

FEW, MANY = 100, 1000
ROWS = 100


def _times(cluster: Cluster, schemas: int) -> tuple[float, float]:
    with cluster.database() as database:
        for n in range(schemas):
            database.execute(
                f"CREATE SCHEMA tenant_{n}; CREATE TABLE tenant_{n}.orders (id int PRIMARY KEY, n int DEFAULT 0); "
                f"INSERT INTO tenant_{n}.orders SELECT generate_series(1, {ROWS})"
            )
        database.execute("ANALYZE", role="postgres")
        queueing = seconds(
            lambda: database.ok(
                "enqueue", "UPDATE orders SET n = n + 1", "--schemas", "tenant_*", timeout=600
            )
        )
        working = seconds(lambda: database.ok("finalize", 1, timeout=600))
        totals = {
            database.value(f"SELECT count(*) FROM tenant_{n}.orders WHERE n = 1") for n in range(schemas)
        }
        require(totals == {ROWS}, "every row to be changed once")
        return queueing, working


def measure() -> Iterator[Figure]:
    with durable_cluster() as cluster:
        for name, few, many in zip(
            ("queueing", "working"), _times(cluster, FEW), _times(cluster, MANY), strict=True
        ):
            note = f"{many:.1f} s for {MANY:,}, {few:.1f} s for {FEW:,}"
            yield Figure(f"{name} ten times the schemas", many / few, "times", at_most=12, note=note)
