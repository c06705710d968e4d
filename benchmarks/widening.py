"""Widens a key that two tables refer to, beside a light application: by ALTER TABLE, and by bgops."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass

from benchmarks import application
from benchmarks.data import Task, bgops_run, fill_items, one_statement
from benchmarks.harness import ROUNDS, Figure, require, seasoned_cluster
from tests.support import Cluster, Database

ROWS, RATE = 2_000_000, 100
WIDEN = Task(
    """ALTER TABLE items ALTER id TYPE bigint;
    ALTER TABLE labels ALTER item_id TYPE bigint;
    ALTER TABLE notes ALTER item_id TYPE bigint;""",
    "SELECT count(*) FROM items WHERE id <> file_id OR pg_typeof(id) <> 'bigint'::regtype",
)
_REFERRING = """CREATE TABLE {0} (id int PRIMARY KEY, item_id int NOT NULL);
INSERT INTO {0} SELECT n, 10 * n FROM generate_series(1, {1}) n;
CREATE INDEX ON {0} (item_id); ALTER TABLE {0} ADD FOREIGN KEY (item_id) REFERENCES items; ANALYZE {0};"""
# The server notes, at each DDL statement of the swap, how long that has run and how many rows it has read.
_RECORDER = """
CREATE TABLE swap (xid xid8, seconds float8, rows_read bigint);
CREATE FUNCTION record() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
    INSERT INTO swap SELECT pg_current_xact_id(), extract(epoch FROM clock_timestamp() - now()),
        sum(pg_stat_get_xact_tuples_returned(name))
    FROM unnest('{items, labels, notes}'::regclass[]) AS name;
END $$;
CREATE EVENT TRIGGER record ON ddl_command_end EXECUTE FUNCTION record()"""
_SWAP = """SELECT max(seconds), max(rows_read) - min(rows_read) FROM swap
WHERE xid::xid = (SELECT xmin FROM pg_attribute WHERE attrelid = 'items'::regclass AND attname = 'id')"""
_STATE = """SELECT pg_current_wal_lsn() - '0/0', sum(pg_total_relation_size(name))
FROM unnest('{items, labels, notes}'::regclass[]) AS name"""


@dataclass(frozen=True)
class Outcome:
    seconds: float
    slowest: float  # of the application's statements, in milliseconds
    wal_megabytes: float
    growth: float
    swap_seconds: float
    swap_rows: float


def _tables(cluster: Cluster, rows: int) -> Database:
    database = cluster.database()
    fill_items(database, rows, "integer")
    database.execute("".join(_REFERRING.format(name, rows // 10) for name in ("labels", "notes")))
    database.execute(_RECORDER, role="postgres")
    return database


def _once(template: Database, rows: int, work: Callable[[Database], float]) -> Outcome:
    with template.clone() as database:
        database.execute("CHECKPOINT", role="postgres")
        ((wal_before, size_before),) = database.rows(_STATE)
        with application.running(database, "updates only", rows, RATE) as run:
            began, took = time.time(), work(database)
            # Those that were kept waiting must get their turn.
            time.sleep(1)
        require(database.value(WIDEN.left) == 0, "every id to be the same, as a bigint")
        ((wal, size),), (swap,) = database.rows(_STATE), database.rows(_SWAP, role="postgres")
        slowest = max(run.between(began, began + took))
        return Outcome(took, slowest, float(wal - wal_before) / 1e6, float(size / size_before), *swap)


def _medians(outcomes: list[Outcome]) -> Outcome:
    return Outcome(*(statistics.median(values) for values in zip(*map(astuple, outcomes), strict=True)))


def measure() -> Iterator[Figure]:
    online = bgops_run(WIDEN, "--allow", "move-column")
    with seasoned_cluster() as cluster:
        with _tables(cluster, ROWS // 10) as template:
            small = _medians([_once(template, ROWS // 10, online) for _ in range(ROUNDS)])
        with _tables(cluster, ROWS) as template:
            pairs = [
                [_once(template, ROWS, work) for work in (one_statement(WIDEN), online)]
                for _ in range(ROUNDS)
            ]
    plain, ours = (_medians(list(each)) for each in zip(*pairs, strict=True))
    slowest = max(each.slowest for _, each in pairs)
    yield Figure(
        "the application's slowest statement",
        slowest,
        "ms",
        at_most=500,
        note=f"{plain.slowest:,.0f} ms under ALTER TABLE",
    )
    yield Figure("rows that the swap reads", max(each.swap_rows for _, each in pairs), at_most=0)
    note = f"{ours.swap_seconds * 1000:.0f} ms against {small.swap_seconds * 1000:.0f} ms"
    yield Figure(
        "the swap's time, against a tenth of the rows",
        ours.swap_seconds / small.swap_seconds,
        "times",
        at_most=2,
        note=note,
    )
    yield Figure("the whole time", ours.seconds, "s", note=f"{plain.seconds:.1f} s under ALTER TABLE")
    yield Figure("WAL", ours.wal_megabytes, "MB", note=f"{plain.wal_megabytes:,.0f} MB under ALTER TABLE")
    yield Figure(
        "the tables' size, against before", ours.growth, "times", note=f"{plain.growth:.2f} under ALTER TABLE"
    )
