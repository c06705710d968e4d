"""What batching costs: `bgops run` against one statement, against pg-batch, and as a Python handler."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks import bare_loop
from benchmarks.data import REVERIFY, Task, bgops_run, items, on_a_copy, one_statement
from benchmarks.harness import Figure, interleaved, seasoned_cluster, seconds
from tests.support import Database
from tests.support.commands import BGOPS

ROWS = 1_000_000

HANDLER = """
import bgops

@bgops.handler(table="items", where="state = 2 AND verification_state <> 0")
def reverify(batch):
    return batch.execute("UPDATE items SET verification_state = 0 WHERE :batch")
"""


def _handler(database: Database) -> float:
    (database.folder / "work.py").write_text(HANDLER)
    return seconds(lambda: database.ok("run", "--import", "work", "--handler", "reverify", timeout=600))


def _bare_loop(database: Database) -> float:
    command = [sys.executable, "-P", bare_loop.__file__, database.url, REVERIFY.sql, str(ROWS)]
    return seconds(lambda: subprocess.run(command, check=True))


def _pg_batch(database: Database) -> float:
    options = {
        "host": "127.0.0.1",
        "port": database.port,
        "user": "app",
        "database": database.name,
        "table": "items",
        "action": "update",
        "set": "verification_state = 0",
        "where": "state = 2 AND verification_state <> 0",
        "write_batch_size": 1000,
        "sleep": 0,
    }
    command = [
        BGOPS.with_name("pg_batch"),
        "--no_confirm",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def _against(name: str, took: dict[str, float], way: str, other: str, **goal: float) -> Figure:
    return Figure(
        name, took[way] / took[other], "times", note=f"{took[way]:.2f} s against {took[other]:.2f} s", **goal
    )


def measure() -> Iterator[Figure]:
    with seasoned_cluster() as cluster:
        with items(cluster, ROWS) as template:
            ways = {
                "statement": one_statement(REVERIFY),
                "bgops": bgops_run(REVERIFY),
                "parallel": bgops_run(REVERIFY, "--parallel", 2),
                "handler": _handler,
                "pg-batch": _pg_batch,
                "bare loop": _bare_loop,
            }
            took = interleaved(
                {name: on_a_copy(template, REVERIFY, way) for name, way in ways.items()}, rounds=5
            )
            yield _against("bgops run, against one statement", took, "bgops", "statement", at_most=1.2)
            yield _against("  a bare loop, against one statement", took, "bare loop", "statement")
            yield _against("--parallel 2, against one statement", took, "parallel", "statement", at_most=0.8)
            yield _against("pg-batch, against bgops run", took, "pg-batch", "bgops", at_least=1.8)
            yield _against("pg-batch, against --parallel 2", took, "pg-batch", "parallel", at_least=2.7)
            yield _against(
                "a set-based handler, against the statement under bgops",
                took,
                "handler",
                "bgops",
                at_most=1.2,
            )
        with items(cluster, ROWS, "uuid") as template:
            yield _compared("a uuid key", template, REVERIFY)


def _compared(name: str, template: Database, task: Task) -> Figure:
    ways = {"statement": one_statement(task), "bgops": bgops_run(task)}
    took = interleaved({way: on_a_copy(template, task, action) for way, action in ways.items()})
    return _against(f"{name}, against one statement", took, "bgops", "statement")
