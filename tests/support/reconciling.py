"""A small derived table, and ways to mark, refresh and sweep it."""

import json
import shutil
from typing import Any

import bgops
from tests.support.cluster import LocalCluster
from tests.support.database import Database
from tests.support.waiting import wait_until

EXPECTED = "SELECT user_id, project_id, max(level) AS level FROM members GROUP BY 1, 2"

# The query of a refresh or a sweep stops here, after taking its snapshot, while a test holds the lock.
GATED = f"SELECT * FROM ({EXPECTED}) rows WHERE (SELECT gate())"
CLOSE_GATE, OPEN_GATE = "SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"
AT_GATE = """
    SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


def fill(db: Database, users: int = 10) -> None:
    """Users 10, 20, 30 and so on, each in projects 1 and 2. The derived table starts right."""
    db.execute(f"""
        CREATE TABLE users (id bigint PRIMARY KEY);
        CREATE TABLE members (user_id bigint, project_id int, level int);
        CREATE INDEX ON members (user_id);
        CREATE TABLE access (user_id int, project_id int, level int, PRIMARY KEY (user_id, project_id));
        CREATE FUNCTION gate() RETURNS boolean LANGUAGE sql SET lock_timeout = 0
            AS 'SELECT pg_advisory_xact_lock_shared(1); SELECT true';
        INSERT INTO users SELECT 10 * generate_series(1, {users});
        INSERT INTO members SELECT id, generate_series(1, 2), 30 FROM users;
        INSERT INTO access {EXPECTED}""")


def declare(db: Database, expected: str = EXPECTED, *, config: str = "", **given: Any) -> bgops.Reconciler:
    """Writes the module and the config that the commands find, and returns the application's copy."""
    usual = {"table": "access", "key": ["user_id", "project_id"], "sweep": {"user_id": "users.id"}}
    arguments = {**usual, "expected": expected, **given}
    # Python would take its cached copy for a new file of the same size and second.
    shutil.rmtree(db.folder / "__pycache__", ignore_errors=True)
    (db.folder / "derived.py").write_text(f"import bgops\nit = bgops.Reconciler(**{arguments!r})\n")
    (db.folder / "bgops.toml").write_text(f'imports = ["derived"]\n[databases.main]\n{config}\n')
    return bgops.Reconciler(**arguments)


def set_deadlock_timeout(db: Database, timeout: str) -> None:
    """A refresh's writes get half of it, and at most two seconds."""
    db.cluster.execute(f"ALTER DATABASE {db.name} SET deadlock_timeout = '{timeout}'")


def schedule(db: Database) -> list[dict[str, Any]]:
    """Runs it to its end, and returns its log."""
    result = db.cli("schedule", "--log-format", "json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stderr.splitlines()]


def refreshes(log: list[dict[str, Any]]) -> list[int]:
    """The rows that each wrote."""
    return [line["rows_written"] for line in log if line["event"] == "refreshed"]


def reconcile(db: Database, *options: object) -> int:
    result = db.cli("reconcile", "access", *options)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def sweep(db: Database, *options: object) -> dict[str, Any]:
    """How a sweep stands after one `schedule`."""
    operation = reconcile(db, *options)
    schedule(db)
    return db.show(operation)


def wrong_rows(db: Database, expected: str = EXPECTED, table: str = "access") -> list[tuple[Any, ...]]:
    return db.rows(f"(TABLE {table} EXCEPT ({expected})) UNION ALL (({expected}) EXCEPT TABLE {table})")


def versions(db: Database) -> dict[tuple[int, int], str]:
    """What changes whenever a row is written, even with the same values."""
    return {row[:2]: row[2] for row in db.rows("SELECT user_id, project_id, xmin::text FROM access")}


def rewritten(before: dict[tuple[int, int], str], db: Database) -> set[tuple[int, int]]:
    return {key for key, _ in before.items() ^ versions(db).items()}


def catch_up(db: Database, standby: LocalCluster) -> None:
    standby.execute("SELECT pg_wal_replay_resume()")
    position = db.value("SELECT pg_current_wal_flush_lsn()::text")
    wait_until(lambda: standby.value(f"SELECT pg_last_wal_replay_lsn() >= '{position}'"), "the standby")


def pause_replay(standby: LocalCluster) -> None:
    standby.execute("SELECT pg_wal_replay_pause()")
    wait_until(lambda: standby.value("SELECT pg_get_wal_replay_pause_state() = 'paused'"), "replay to pause")
