"""Statements of many shapes, each run by the method that bgops chooses, beside the plain statement."""

import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchmarks.data import Task, fill_items, one_statement, rows_read
from benchmarks.harness import Figure, interleaved, peak_megabytes, require, seasoned_cluster
from benchmarks.pacing import WAL
from tests.support import Cluster, Database

SMALL, LARGE = 100_000, 1_000_000

_OTHER_TABLES = """
CREATE TABLE files WITH (autovacuum_enabled = false) AS
SELECT g::bigint AS id, md5(g::text) AS checksum, g % 977 AS size FROM generate_series(1, {rows}) g;
ALTER TABLE files ADD PRIMARY KEY (id);
CREATE TABLE checks WITH (autovacuum_enabled = false) AS
SELECT g::bigint AS id, g::bigint * 7919 % {rows} + 1 AS item_id, g % 3 AS state
FROM generate_series(1, 2 * {rows}) g;
CREATE INDEX ON checks (item_id);
CREATE TABLE archive (id bigint PRIMARY KEY, file_id bigint, checksum text) WITH (autovacuum_enabled = false)"""

SHAPES = {
    "a join on the key": "UPDATE items i SET file_id = f.size FROM files f WHERE f.id = i.id",
    "a join on a column with no index": """
        UPDATE items i SET file_id = f.size FROM files f WHERE f.checksum = i.checksum""",
    "a grouped subquery": """
        UPDATE items i SET verification_state = c.n
        FROM (SELECT item_id, sum(state) AS n FROM checks GROUP BY item_id) c WHERE c.item_id = i.id""",
    "DISTINCT ON": """
        UPDATE items i SET verification_state = c.state
        FROM (SELECT DISTINCT ON (item_id) item_id, state FROM checks ORDER BY item_id, id DESC) c
        WHERE c.item_id = i.id""",
    "row_number()": """
        UPDATE items i SET file_id = r.n
        FROM (SELECT id, row_number() OVER (PARTITION BY state ORDER BY id DESC) AS n FROM items) r
        WHERE r.id = i.id""",
    "removing duplicates": """
        DELETE FROM items WHERE id IN (
            SELECT id FROM (SELECT id, row_number() OVER (PARTITION BY file_id * 4 / 5 ORDER BY id) AS n FROM items) d
            WHERE n > 1)""",
    "INSERT ... SELECT": "INSERT INTO archive SELECT id, file_id, checksum FROM items WHERE state = 2",
    "a filter that matches 0.1%": "UPDATE items SET verification_state = 0 WHERE file_id % 1000 = 1",
    "a purge of 90%": "DELETE FROM items WHERE state = 2",
    "a list of one id in ten": "UPDATE items SET verification_state = 0 WHERE id IN ({ids})",
}

_CONTENTS = """
SELECT (SELECT sum(hashtextextended(i::text, 0)) FROM items i),
       (SELECT sum(hashtextextended(a::text, 0)) FROM archive a)"""


@dataclass
class Trial:
    """One statement on copies of one database."""

    template: Database
    sql: str
    method: str = ""
    rows_read: int = 0
    actual: dict[str, float] = field(default_factory=dict)  # by the name of the dry run's estimate
    peak_megabytes: float = 0.0
    results: set[object] = field(default_factory=set)

    def on_a_copy(self, action: Callable[[Database], float]) -> float:
        with self.template.clone() as copy:
            (copy.folder / "shape.sql").write_text(self.sql)
            copy.execute("CHECKPOINT", role="postgres")
            figure = action(copy)
            self.results.add(copy.rows(_CONTENTS)[0])
            require(len(self.results) == 1, f"every run to leave the same rows: {self.sql[:200]}")
            return figure

    def by_one_statement(self) -> float:
        return self.on_a_copy(one_statement(Task(self.sql, "")))

    def by_bgops(self) -> float:
        return self.on_a_copy(self._run)

    def _run(self, database: Database) -> float:
        wal, began = database.value(WAL), time.perf_counter()
        process = database.start("run", "-f", "shape.sql", fork=False)
        self.peak_megabytes = max(self.peak_megabytes, peak_megabytes(process))
        took = time.perf_counter() - began
        require(process.returncode == 0, f"bgops run to succeed: {process.stderr_text}")
        self.rows_read = rows_read(database)
        report = database.show(1)
        self.method = report["method"]
        self.actual = {"rows_changed": report["rows_changed"], "wal_bytes": float(database.value(WAL) - wal)}
        return took

    def dry_run(self, took: float) -> Iterator[Figure]:
        with self.template.clone() as copy:
            (copy.folder / "shape.sql").write_text(self.sql)
            copy.execute("CHECKPOINT", role="postgres")
            began = time.perf_counter()
            found = json.loads(copy.ok("run", "-f", "shape.sql", "--dry-run", "--json", fork=False))
            yield Figure("  the dry run's own time", time.perf_counter() - began, "s", at_most=10)
        for name, actual in {**self.actual, "seconds": took}.items():
            ratio = (found[f"estimated_{name}"] or 0) / actual
            yield Figure(f"  its estimate of {name}", ratio, "times the real figure", at_least=0.5, at_most=2)


def tables(cluster: Cluster, rows: int) -> Database:
    database = cluster.database()
    fill_items(database, rows)
    database.execute(_OTHER_TABLES.format(rows=rows))
    database.execute("VACUUM (FREEZE, ANALYZE) files, checks, archive")
    return database


def statement(shape: str, rows: int) -> str:
    return SHAPES[shape].replace("{ids}", ",".join(map(str, range(1, rows, 10))))


def measure() -> Iterator[Figure]:
    """The environment variable SHAPE limits it to the shapes whose names contain that text."""
    with seasoned_cluster() as cluster:
        templates = {rows: tables(cluster, rows) for rows in (SMALL, LARGE)}
        for shape in (name for name in SHAPES if os.environ.get("SHAPE", "") in name):
            small, large = (Trial(template, statement(shape, rows)) for rows, template in templates.items())
            took = interleaved({"statement": large.by_one_statement, "bgops": large.by_bgops})
            small.by_one_statement()
            small.by_bgops()
            yield Figure(
                f"{shape} ({large.method}), against one statement",
                took["bgops"] / took["statement"],
                "times",
                at_most=round(1.5 + 1 / took["statement"], 2),
                note=f"{took['bgops']:.2f} s against {took['statement']:.2f} s",
            )
            note = f"{large.rows_read:,} against {small.rows_read:,} ({small.method})"
            yield Figure(
                "  rows read at ten times the rows",
                large.rows_read / small.rows_read,
                "times",
                at_most=12,
                note=note,
            )
            yield Figure("  the runner's peak memory", large.peak_megabytes, "MB", at_most=100)
            yield from large.dry_run(took["bgops"])
