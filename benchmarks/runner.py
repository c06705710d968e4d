"""The runner's own costs: starting, idling, and getting through many small operations."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import bgops
from benchmarks.harness import Figure, durable_cluster, interleaved, require, seconds
from tests.support import Cluster, Database, wait_until

OPERATIONS = 1000
IDLE_SECONDS = 20


def _start_up(database: Database) -> Iterator[Figure]:
    took = interleaved(
        {
            "psycopg": lambda: seconds(
                lambda: subprocess.run([sys.executable, "-c", "import psycopg"], check=True)
            ),
            "help": lambda: seconds(lambda: database.ok("--help")),
            "schedule": lambda: seconds(lambda: database.ok("schedule")),
        },
        rounds=15,
    )
    for name, way, goal in (
        ("bgops --help", "help", 1.0),
        ("bgops schedule with nothing due", "schedule", 2.0),
    ):
        note = f"{took[way] * 1000:.0f} ms against {took['psycopg'] * 1000:.0f} ms"
        yield Figure(
            f"{name}, against importing psycopg",
            took[way] / took["psycopg"],
            "times",
            at_most=goal,
            note=note,
        )


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _idle(database: Database) -> Iterator[Figure]:
    database.execute("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)")
    runner = database.start("schedule", "--loop")
    wait_until(lambda: database.value("SELECT count(*) FROM bgops.runners"), "the runner to start")
    time.sleep(1)
    before = _cpu_seconds(runner.pid)
    time.sleep(IDLE_SECONDS)
    share = (_cpu_seconds(runner.pid) - before) / IDLE_SECONDS * 100
    yield Figure("an idle schedule --loop", share, "% of a core", at_most=1)

    connection, delays = database.connect(), []
    for done in range(1, 9):
        # Each comes at another point of the runner's wait.
        time.sleep(done * 0.13)
        bgops.enqueue(connection, "UPDATE t SET n = n + 1")
        began = time.perf_counter()
        while connection.execute("SELECT n FROM t").fetchone() != (done,):
            require(time.perf_counter() - began < 30, "the idle runner to take the work")
            time.sleep(0.01)
        delays.append(time.perf_counter() - began)
    note = f"the median is {statistics.median(delays):.2f} s"
    yield Figure("the longest from enqueue to first batch", max(delays), "s", at_most=2, note=note)


def _drain(cluster: Cluster) -> Figure:
    with cluster.database() as template:
        with template.connect() as connection:
            for n in range(OPERATIONS):
                connection.execute(f"CREATE TABLE t{n} (id int PRIMARY KEY, n int DEFAULT 0)")
                connection.execute(f"INSERT INTO t{n} SELECT generate_series(1, 10)")
                bgops.enqueue(connection, f"UPDATE t{n} SET n = n + 1")

        def way() -> float:
            with template.clone() as copy:
                took = seconds(lambda: copy.ok("schedule", timeout=600))
                right = " UNION ALL ".join(
                    f"SELECT count(*) FROM t{n} WHERE n = 1" for n in range(OPERATIONS)
                )
                require(copy.rows(right) == [(10,)] * OPERATIONS, "every row at 1")
                return took

        took = interleaved({"drain": way})["drain"]
    return Figure(
        f"{OPERATIONS:,} one-batch operations on as many tables", OPERATIONS / took, "a second", at_least=30
    )


def measure() -> Iterator[Figure]:
    with durable_cluster() as cluster:
        with cluster.database() as database:
            yield from _start_up(database)
            yield from _idle(database)
        yield _drain(cluster)
