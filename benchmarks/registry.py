"""Registries: the gain from a capacity, the dispatcher's own cost, and how both scale.

Rates run from the first item's start to the last one's end, as the items themselves record them, so no
side is charged for starting its interpreter.
"""

import itertools
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import bgops
from benchmarks.harness import Figure, durable_cluster, interleaved, peak_megabytes, require
from bgops.db.session import Connection, Result
from bgops.log import Log
from bgops.registry.definition import spec_of
from bgops.registry.dispatcher import Dispatcher
from tests.support import Cluster, Database, Process, commands, wait_until

CAPACITY = 25
Span = tuple[int, float, float]  # an item's key, start and end


@contextmanager
def filled(cluster: Cluster, items: int) -> Iterator[Database]:
    """With that many items that were never synced."""
    with cluster.database() as db:
        shutil.copy(Path(__file__).with_name("registry_items.py"), db.folder)
        bgops.Registry("items").create(db.connect())
        db.execute("INSERT INTO items (id) SELECT generate_series(1, %s::int)", [items])
        yield db


def start(db: Database, *flags: str, **settings: object) -> Process:
    """The settings are those of registry_items.py."""
    environment = {"ITEMS": json.dumps({"capacity": CAPACITY, **settings})}
    return db.start("schedule", "--import", "registry_items", *flags, env=environment)


def spans(db: Database, items: int) -> list[Span]:
    found = [tuple(span) for file in db.folder.glob("spans-*") for span in json.loads(file.read_text())]
    require(sorted(key for key, _, _ in found) == list(range(1, items + 1)), "each item to run exactly once")
    return found


def rate(found: list[Span]) -> float:
    return len(found) / (max(end for _, _, end in found) - min(began for _, began, _ in found))


def most_at_once(found: list[Span]) -> int:
    steps = sorted(step for _, began, end in found for step in ((began, 1), (end, -1)))
    return max(itertools.accumulate(change for _, change in steps))


def synced(db: Database) -> int:
    return db.value("SELECT count(*) FROM items WHERE state = 2")


def sync_rate(cluster: Cluster, items: int, *, hung: bool = False, **settings: object) -> float:
    with filled(cluster, items) as db:
        if hung:
            bgops.Registry("items").mark(db.connect(), 0)
        runner = start(db, hung_for=items, **settings)
        require(runner.wait(120) == 0 and synced(db) == items + hung, "every item to be synced")
        found = spans(db, items)
        require(most_at_once(found) <= settings.get("capacity", CAPACITY) - hung, "the capacity to hold")
        return rate(found)


def procrastinate_rate(cluster: Cluster, jobs: int) -> float:
    with cluster.database(installed=False) as db:
        script = Path(__file__).with_name("registry_peer.py")
        command = [sys.executable, "-P", script, db.url, str(jobs), str(CAPACITY)]
        subprocess.run(command, cwd=db.folder, env=commands.environment({}), check=True, timeout=120)
        done = db.value("SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'")
        require(done == jobs, "every job to succeed")
        return rate(spans(db, jobs))


def across_three_runners(cluster: Cluster) -> int:
    """Items come in waves, as slots change hands only when they are given back."""
    waves, size = 8, 60
    with filled(cluster, 0) as db:
        runners = [start(db, "--loop", seconds=0.1) for _ in range(3)]
        wait_until(lambda: db.value("SELECT count(*) FROM bgops.runners") == 3, "three runners")
        registry, connection = bgops.Registry("items"), db.connect()
        for wave in range(waves):
            for key in range(wave * size + 1, (wave + 1) * size + 1):
                registry.mark(connection, key)
                connection.execute("SELECT pg_sleep(0.003)")
            wait_until(lambda total=(wave + 1) * size: synced(db) == total, "the wave to be synced")
        for runner in runners:
            runner.terminate()
            require(runner.wait(30) == 0, "each runner to stop cleanly")
        shares = [file for file in db.folder.glob("spans-*") if json.loads(file.read_text())]
        require(len(shares) > 1, "several runners to take part")
        return most_at_once(spans(db, waves * size))


class Counting(Connection):
    """Adds up the pages that each statement on the registry's table reads, by first explaining it."""

    pages = 0

    def run(self, text: str) -> Result:
        if '"items"' in text and self.in_transaction:
            super().run("SAVEPOINT counting")
            (row,) = super().run(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {text}").rows
            super().run("ROLLBACK TO SAVEPOINT counting")
            plan = row["QUERY PLAN"][0]["Plan"]
            self.pages += plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
        return super().run(text)


def claim_pages(db: Database, items: int) -> int:
    """One round that looks in every lane and leases a full capacity, with items in every state."""
    db.execute(
        """
        INSERT INTO items (id, state, priority, verification_state, last_synced_at, verified_at, retry_at, spread)
        SELECT n, CASE n %% 10 WHEN 0 THEN 0 WHEN 1 THEN 3 ELSE 2 END, n %% 3, CASE n %% 10 WHEN 2 THEN 0 ELSE 2 END,
               now(), now(), now() + interval '1 hour', n %% 16
        FROM generate_series(1, %s::int) n""",
        [items],
    )
    db.execute("ANALYZE items")
    registry = bgops.Registry("items", capacity=CAPACITY, sync_every="1d")
    registry.sync(lambda _: None)
    registry.verify(lambda _: True)
    dispatcher = Dispatcher(spec_of(registry), Log("main"), lambda: None, lambda *_: None)
    with Counting(db.url) as connection:
        dispatcher.begin(connection)
        connection.pages = 0
        dispatcher.round(connection, stopping=False, thorough=True)
    require(db.value("SELECT count(lease_id) FROM items") == CAPACITY, "a full capacity to be claimed")
    db.execute("DELETE FROM bgops.slots")
    return connection.pages


def measure() -> Iterator[Figure]:
    with durable_cluster() as cluster:
        slow = partial(sync_rate, cluster, seconds=0.1)
        rates = interleaved(
            {
                "one": partial(slow, 15, capacity=1),
                "many": partial(slow, 750),
                "hung": partial(slow, 720, hung=True),
            }
        )
        yield Figure("100 ms items, one at a time", rates["one"], "a second")
        yield Figure("at a capacity of 25", rates["many"] / rates["one"], "times that", at_least=22)
        yield Figure("with one item hung", rates["hung"] / rates["one"], "times that", at_least=22)
        yield Figure(
            "most items at once across three runners", across_three_runners(cluster), at_most=CAPACITY
        )

        rates = interleaved(
            {"bgops": partial(sync_rate, cluster, 15_000), "peer": partial(procrastinate_rate, cluster, 1500)}
        )
        yield Figure("no-op items at a capacity of 25", rates["bgops"], "a second", at_least=2000)
        yield Figure("procrastinate's no-op jobs at a concurrency of 25", rates["peer"], "a second")
        yield Figure("bgops against procrastinate", rates["bgops"] / rates["peer"], "times", at_least=3)

        with filled(cluster, 0) as db:
            fewer = claim_pages(db, 100_000)
        yield Figure("a claim of 25 among 100,000 items", fewer, "pages")
        with filled(cluster, 0) as db:
            more = claim_pages(db, 1_000_000)
            yield Figure("among a million", more / fewer, "times that", at_most=2, note=f"{more} pages")
            bgops.Registry("items").mark(db.connect(), range(1, 200_000, 2))
            runner = start(db, "--for", "10s", records=False)
            peak = peak_megabytes(runner)
            require(runner.returncode == 0, "the runner to stop cleanly")
            recent = db.value("SELECT count(*) FROM items WHERE last_synced_at > verified_at")
            require(recent > 1000, "items to be synced")
            note = f"{recent:,} synced in 10 s"
            yield Figure("a runner on a million items and 100,000 marks", peak, "MB", at_most=150, note=note)
