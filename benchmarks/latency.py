"""What the application feels: pgbench's single-row updates during one statement, and during `bgops run`."""

import time
from collections.abc import Callable, Iterator

from benchmarks import application
from benchmarks.data import REVERIFY, bgops_run, items, on_a_copy, one_statement
from benchmarks.harness import Figure, interleaved, seasoned_cluster
from tests.support import Database

ROWS = 300_000
RATE = 300


def _under_load(work: Callable[[Database], float]) -> Callable[[Database], float]:
    def action(database: Database) -> float:
        with application.running(database, "updates only", ROWS, RATE) as run:
            time.sleep(1)
            began, took = time.time(), work(database)
            time.sleep(1 + took / 2)
        return run.p99(began, began + took)

    return action


def measure() -> Iterator[Figure]:
    works = {"one statement": one_statement(REVERIFY), "bgops run": bgops_run(REVERIFY)}
    with seasoned_cluster() as cluster, items(cluster, ROWS) as template:
        p99 = interleaved(
            {name: on_a_copy(template, REVERIFY, _under_load(work)) for name, work in works.items()}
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
