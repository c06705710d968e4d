"""The tables that the benchmarks work on, and timed runs on fresh copies of them."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.harness import require, seconds
from tests.support import Cluster, Database, wait_until
from tests.support.servers import local_binaries

_ROWS_READ = """
SELECT ((SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE schemaname = 'public')
        + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE schemaname = 'public'))::bigint"""
_SESSIONS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ '^bgops'"
)

KEYS = {"integer": "g", "bigint": "g", "uuid": "md5(g::text)::uuid"}


@dataclass(frozen=True)
class Task:
    sql: str
    left: str  # counts the rows that are not as the statement leaves them


REVERIFY = Task(
    "UPDATE items SET verification_state = 0 WHERE state = 2 AND verification_state <> 0",
    "SELECT count(*) FROM items WHERE (state = 2) <> (verification_state = 0)",
)


def fill_items(database: Database, rows: int, key: str = "bigint", name: str = "items") -> None:
    """A registry with three indexes, nine in ten of whose items are synced and verified."""
    database.execute(f"""
        CREATE TABLE {name} (
            id {key} NOT NULL, file_id bigint NOT NULL, state smallint NOT NULL,
            verification_state smallint NOT NULL, last_synced_at timestamptz, verified_at timestamptz, checksum text
        ) WITH (autovacuum_enabled = false);
        INSERT INTO {name}
        SELECT {KEYS[key]}, g, CASE WHEN g % 10 = 0 THEN 3 ELSE 2 END, 2, now(), now(), md5(g::text)
        FROM generate_series(1, {rows}) g;
        ALTER TABLE {name} ADD PRIMARY KEY (id);
        CREATE INDEX ON {name} (file_id);
        CREATE INDEX ON {name} (state, verification_state)""")
    database.execute(f"VACUUM (FREEZE, ANALYZE) {name}")


def items(cluster: Cluster, rows: int, key: str = "bigint") -> Database:
    database = cluster.database()
    fill_items(database, rows, key)
    return database


def on_a_copy(template: Database, task: Task, action: Callable[[Database], float]) -> Callable[[], float]:
    """A way for `interleaved`: the action's figure on a fresh copy, once its result has been checked."""

    def way() -> float:
        with template.clone() as copy:
            copy.execute("CHECKPOINT", role="postgres")
            figure = action(copy)
            require(copy.value(task.left) == 0, f"no rows from: {task.left}")
            return figure

    return way


def one_statement(task: Task) -> Callable[[Database], float]:
    psql = local_binaries() / "psql"
    return lambda database: seconds(
        lambda: subprocess.run(
            [psql, "-Xqv", "ON_ERROR_STOP=1", database.url], input=task.sql.encode(), check=True
        )
    )


def bgops_run(task: Task, *options: object) -> Callable[[Database], float]:
    return lambda database: seconds(lambda: database.ok("run", task.sql, *options, timeout=600))


def rows_read(database: Database) -> int:
    """From the user's tables and indexes. A backend reports what it has read when it ends."""
    wait_until(lambda: not database.value(_SESSIONS), "the runner's sessions to end")
    return int(database.value(_ROWS_READ))
