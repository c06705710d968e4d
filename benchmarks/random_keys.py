"""The WAL that a uuid key costs, on a table that is several times the size of the cache and of max_wal_size."""

from collections.abc import Callable, Iterator

from benchmarks.data import REVERIFY, Task, bgops_run, items, on_a_copy, one_statement
from benchmarks.harness import Figure, durable_cluster, interleaved
from benchmarks.pacing import WAL
from tests.support import Database

ROWS = 1_000_000
HALF = Task(
    "DELETE FROM items WHERE file_id % 2 = 0",
    f"SELECT abs(count(*) - {ROWS // 2}) + count(*) FILTER (WHERE file_id % 2 = 0) FROM items",
)


def _megabytes(action: Callable[[Database], float]) -> Callable[[Database], float]:
    def written(database: Database) -> float:
        before = database.value(WAL)
        action(database)
        return float(database.value(WAL) - before) / 1024**2

    return written


def measure() -> Iterator[Figure]:
    small = {"shared_buffers": "16MB", "min_wal_size": "32MB", "max_wal_size": "32MB"}
    with durable_cluster(small) as cluster, items(cluster, ROWS, "uuid") as template:
        for name, task, goal in (("an UPDATE of 90%", REVERIFY, 1.3), ("a DELETE of half", HALF, 1.5)):
            ways = {"statement": one_statement(task), "bgops": bgops_run(task)}
            wal = interleaved({way: on_a_copy(template, task, _megabytes(run)) for way, run in ways.items()})
            note = f"{wal['bgops']:,.0f} MB against {wal['statement']:,.0f} MB"
            yield Figure(
                f"WAL of {name}, against one statement",
                wal["bgops"] / wal["statement"],
                "times",
                at_most=goal,
                note=note,
            )
