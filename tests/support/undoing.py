"""Runs work with --keep-undo, and undoes it."""

import json
from typing import Any

from tests.support.counters import ok
from tests.support.database import Database

KEEP = ("--keep-undo", "1h")
TABLE = """
CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL, note text);
INSERT INTO t SELECT i, i, 'note ' || i FROM generate_series(1, 6) i;"""
FAMILY = f"""{TABLE}
CREATE TABLE child (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE CASCADE);
CREATE TABLE grandchild (id int PRIMARY KEY, child_id int REFERENCES child ON DELETE CASCADE);
CREATE TABLE mention (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE SET NULL);
INSERT INTO child SELECT id, id FROM t; INSERT INTO grandchild TABLE child; INSERT INTO mention TABLE child;"""


def run(db: Database, statement: str, *options: object) -> int:
    result = db.cli("run", statement, *KEEP, "--json", *options)
    assert result.stdout, result.stderr
    return int(json.loads(result.stdout)["id"])


def undo(db: Database, operation: object, *options: object) -> list[str]:
    """Returns the conflicts, each as its table and key."""
    result = db.cli("undo", operation, "--json", *options)
    assert result.stdout, result.stderr
    shown = json.loads(result.stdout)
    conflicts = sorted(" ".join([row["table"], *row["key"]]) for row in shown["bad_rows"])
    assert result.returncode == (1 if conflicts else 0), result.stderr
    return conflicts


def changes(db: Database, operation: object, *options: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in ok(db, "changes", operation, *options).splitlines()]


def refusal(db: Database, *args: object) -> str:
    result = db.cli(*args)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def rows(db: Database, table: str = "t") -> list[tuple[Any, ...]]:
    return db.rows(f"SELECT * FROM {table} ORDER BY 1")
