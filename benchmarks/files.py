"""A whole migration file beside a light application and a long reader, under psql and under bgops."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import application
from benchmarks.data import Task, bgops_run, items, one_statement
from benchmarks.harness import ROUNDS, Figure, require, seasoned_cluster
from tests.support import Database

ROWS, RATE, READER_SECONDS = 2_000_000, 100, 5
BACKFILL = Task(
    """ALTER TABLE items ADD source_id bigint;
    UPDATE items SET source_id = file_id % 1000;
    ALTER TABLE items ALTER source_id SET NOT NULL;
    CREATE INDEX ON items (source_id);
    ALTER TABLE items ADD FOREIGN KEY (source_id) REFERENCES sources;""",
    "SELECT count(*) FROM items WHERE source_id <> file_id % 1000",
)


@dataclass(frozen=True)
class Outcome:
    seconds: float  # from the end of the reader
    slowest: float  # of the application's statements, in milliseconds


def _beside_a_reader(database: Database, work: Callable[[Database], float]) -> Outcome:
    database.execute("CHECKPOINT", role="postgres")
    with application.running(database, "updates only", ROWS, RATE) as run:
        reader = database.connect(autocommit=False)
        reader.execute("SELECT FROM items LIMIT 1")
        threading.Timer(READER_SECONDS, reader.close).start()
        began, took = time.time(), work(database)
    require(database.value(BACKFILL.left) == 0, "every row to be filled")
    return Outcome(took - READER_SECONDS, max(run.between(began, began + took)))


def measure() -> Iterator[Figure]:
    works = {"psql": one_statement(BACKFILL), "bgops": bgops_run(BACKFILL)}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in works}
    with seasoned_cluster() as cluster, items(cluster, ROWS) as template:
        template.execute(
            "CREATE TABLE sources (id bigint PRIMARY KEY); INSERT INTO sources SELECT generate_series(0, 999)"
        )
        for name, work in list(works.items()) * ROUNDS:
            with template.clone() as copy:
                outcomes[name].append(_beside_a_reader(copy, work))
    slowest = {name: max(each.slowest for each in found) for name, found in outcomes.items()}
    seconds = {name: statistics.median(each.seconds for each in found) for name, found in outcomes.items()}
    note = f"{slowest['psql']:,.0f} ms under psql; no application errors"
    yield Figure("the application's slowest statement", slowest["bgops"], "ms", at_most=500, note=note)
    note = f"{seconds['bgops']:.1f} s against {seconds['psql']:.1f} s"
    yield Figure(
        "the file's time, against psql's", seconds["bgops"] / seconds["psql"], "times", at_most=2, note=note
    )
