"""Compares what bgops does to a database with what the single statement does."""

import json
from typing import Any

import psycopg
from psycopg import sql

from tests.support.database import Database

_TABLES = """
    SELECT schemaname, tablename FROM pg_tables
    WHERE schemaname !~ '^pg_' AND schemaname NOT IN ('bgops', 'information_schema')"""
_ROWS = sql.SQL('SELECT whole::text COLLATE "C" FROM ONLY {} whole ORDER BY 1')


def contents(connection: psycopg.Connection) -> dict[tuple[str, str], list[str]]:
    """Every row of every user's table."""
    return {
        name: [row for (row,) in connection.execute(_ROWS.format(sql.Identifier(*name)))]
        for name in connection.execute(_TABLES).fetchall()
    }


def run_and_compare(db: Database, statement: str, *options: object, may_do_nothing: bool = False) -> Any:
    """Requires `bgops run` to leave what the statement, run whole and rolled back, left. Returns its report."""
    with db.session() as connection:
        connection.execute("SET client_encoding = UTF8")
        before = contents(connection)
        with connection.transaction(force_rollback=True):
            connection.execute(statement.replace(":batch", " true "))
            expected = contents(connection)
        assert may_do_nothing or expected != before, "the case changes nothing, so it shows nothing"
        result = db.cli("run", statement, "--json", "--again", *options)
        assert result.returncode == 0, result.stderr
        assert contents(connection) == expected
    return json.loads(result.stdout)


def start_over(db: Database, setup: str) -> Database:
    """Replaces the tables in `public`, which is much quicker than making a database."""
    db.execute(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {setup}")
    return db


def refusal(db: Database, *args: object, **options: Any) -> str:
    """Requires exit 2, with nothing printed as a result and nothing queued. Returns the message."""
    queued = "SELECT count(*) FROM bgops.operations"
    before = db.value(queued)
    result = db.cli(*args, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert db.value(queued) == before
    return result.stderr
