"""A write to a foreign table cannot commit together with the cursor."""

import pytest

from tests.support.counters import counts, ok
from tests.support.oracle import refusal

HANDLER = """
import bgops

@bgops.handler(table="whole")
def touch(batch):
    return 0
"""


@pytest.fixture(scope="module")
def db(icu_server):
    """Its foreign tables lead back to the same database."""
    with icu_server.database() as db:
        db.execute(
            f"""
            CREATE EXTENSION postgres_fdw;
            CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
                OPTIONS (host '127.0.0.1', port '{db.value("SHOW port")}', dbname '{db.name}');
            CREATE USER MAPPING FOR app SERVER here OPTIONS (user 'app', password_required 'false');
            GRANT USAGE ON FOREIGN SERVER here TO app""",
            role="postgres",
        )
        db.execute("""
            CREATE TABLE stored (id int PRIMARY KEY, n int);
            CREATE TABLE whole (id int NOT NULL, n int) PARTITION BY RANGE (id);
            CREATE INDEX ON whole (id);
            CREATE TABLE near PARTITION OF whole FOR VALUES FROM (0) TO (6);
            CREATE FOREIGN TABLE far PARTITION OF whole FOR VALUES FROM (6) TO (99)
                SERVER here OPTIONS (table_name 'stored');
            CREATE TABLE t (id int PRIMARY KEY, n int);
            INSERT INTO t SELECT generate_series(1, 10), 0""")
        db.execute("INSERT INTO whole TABLE t")
        (db.folder / "handlers.py").write_text(HANDLER)
        yield db


@pytest.mark.parametrize(
    "work",
    [
        ("UPDATE whole SET n = n + 1", "--key", "id"),
        ("INSERT INTO far SELECT id + 20, n FROM t WHERE :batch", "--table", "t"),
        ("WITH gone AS (DELETE FROM t WHERE id > 5 RETURNING *) INSERT INTO whole TABLE gone",),
        ("--import", "handlers", "--handler", "touch", "--key", "id"),
    ],
    ids=["partition", "insert", "routed insert", "handler"],
)
def test_a_write_that_reaches_a_foreign_table_is_refused(db, work):
    message = refusal(db, "run", *work)
    assert "the foreign table far" in message
    assert "--allow foreign-table" in message


def test_it_runs_where_it_is_allowed(db):
    ok(db, "run", "UPDATE whole SET n = 7", "--key", "id", "--allow", "foreign-table")
    assert counts(db, "whole") == {7: 10}


def test_reading_a_foreign_table_needs_no_permission(db):
    ok(db, "run", "UPDATE t SET n = 1 WHERE id IN (SELECT id FROM far)")
    assert counts(db) == {0: 5, 1: 5}
