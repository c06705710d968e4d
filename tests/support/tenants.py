"""Tenants with projects and tasks, for deletes through foreign keys."""

import json
from typing import Any

from tests.support.counters import field, ok
from tests.support.database import Database

DELETE = "DELETE FROM tenants WHERE id = 1 AND closed"
# What `sizes` gives at first, and once the first tenant is gone.
WHOLE, ONE_LEFT = (2, 8, 96), (1, 4, 48)

_TABLES = """
CREATE TABLE tenants (id int PRIMARY KEY, closed boolean DEFAULT true);
CREATE TABLE projects (id int PRIMARY KEY, tenant int REFERENCES tenants ON DELETE {action});
CREATE TABLE tasks (id int PRIMARY KEY, project int REFERENCES projects ON DELETE {action});
CREATE INDEX ON projects (tenant);
CREATE INDEX ON tasks (project);
INSERT INTO tenants VALUES (1), (2);
INSERT INTO projects SELECT g, (g + 3) / 4 FROM generate_series(1, 8) g;
INSERT INTO tasks SELECT g, (g + {tasks} - 1) / {tasks} FROM generate_series(1, 8 * {tasks}) g"""


def create(db: Database, action: str = "CASCADE", tasks: int = 12) -> None:
    """Two tenants with four projects each, and `tasks` tasks in each project."""
    db.execute(_TABLES.format(action=action, tasks=tasks))


def sizes(db: Database) -> tuple[int, ...]:
    return tuple(db.value(f"SELECT count(*) FROM {table}") for table in ("tenants", "projects", "tasks"))


def trigger(db: Database, event: str, table: str, body: str, name: str = "fire") -> None:
    db.execute(
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN OLD; END $$;"
        f"CREATE TRIGGER {name} {event} ON {table} FOR EACH ROW EXECUTE FUNCTION {name}()"
    )


def begin(db: Database, statement: str = DELETE, *options: object, rows: int = 5) -> None:
    """Leaves operation 1 paused after it has written about that many rows."""
    db.cli("run", statement, "--cascade", "--batch-size", 5, "--canary", rows, *options)
    assert field(db, 1, "status") == "paused"


def go_on(db: Database) -> dict[str, Any]:
    ok(db, "resume", 1)
    db.cli("finalize", 1)
    return db.show(1)


def deleted(db: Database, operation: object = 1) -> dict[str, int]:
    return {each["table"]: each["deleted"] for each in db.show(operation)["tables"]}


def everything_shown(db: Database) -> str:
    return json.dumps(db.show(1))
