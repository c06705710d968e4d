"""Limits hold for a handler that returns nothing, and bad rows are counted as rows."""

import pytest

from tests.support import counters, wait_until
from tests.support.counters import counts, enqueue, field, ok

HANDLERS = """
import bgops, sqlalchemy as sa

@bgops.handler(table="t")
def by_execute(batch):
    batch.execute("UPDATE t SET n = n + 1 WHERE :batch")

@bgops.handler(table="t")
def by_many(batch):
    batch.connection.cursor().executemany("UPDATE t SET n = n + 1 WHERE id = %(id)s", batch.rows())

@bgops.handler(table="t")
def by_session(batch):
    batch.session().execute(sa.text("UPDATE t SET n = n + 1 WHERE id = :id"), batch.rows())

@bgops.handler(table="t")
def by_cte(batch):
    batch.execute("WITH changed AS (UPDATE t SET n = n + 1 WHERE :batch RETURNING id) SELECT * FROM changed")

@bgops.handler(table="t")
def by_function(batch):
    for row in batch.rows():
        batch.connection.execute("SELECT bump(%s)", [row["id"]])

@bgops.handler(table="t")
def few(batch):
    for row in batch.rows():
        if row["id"] % 25 == 1:
            batch.connection.execute("UPDATE t SET n = n + 1 WHERE id = %s", [row["id"]])
"""


@pytest.fixture
def handler(db):
    counters.create(db, rows=100)
    db.execute(
        "CREATE FUNCTION bump(bigint) RETURNS void LANGUAGE sql AS 'UPDATE t SET n = n + 1 WHERE id = $1'"
    )
    (db.folder / "handlers.py").write_text(HANDLERS)
    return ("--import", "handlers", "--handler")


@pytest.mark.parametrize("name", ["by_execute", "by_many", "by_session", "by_cte", "by_function"])
def test_a_canary_stops_a_handler_that_returns_nothing(db, handler, name):
    db.cli("run", *handler, name, "--canary", 10, "--batch-size", 10)
    assert (field(db, 1, "status"), field(db, 1, "rows_changed")) == ("paused", 10)
    assert counts(db) == {1: 10, 0: 90}


def test_rows_that_a_writing_handler_only_reads_are_not_counted(db, handler):
    ok(db, "run", *handler, "few", "--batch-size", 10)
    assert field(db, 1, "rows_changed") == 4


def test_the_rate_holds_for_a_handler_that_returns_nothing(db, handler):
    enqueue(db, *handler, "by_execute", "--rate", 0.01)
    db.start("schedule", "--import", "handlers")
    wait_until(lambda: field(db, 1, "waiting_kind") == "pacing", "the rate to delay the next batch")
    assert counts(db) == {1: 1, 0: 99}


@pytest.mark.parametrize(("allowed", "done"), [(1, 10), (10, 20)])
def test_every_row_of_a_bad_key_with_ties_is_counted(db, allowed, done):
    db.execute("""
        CREATE TABLE t (kind int NOT NULL, divisor int, n int);
        INSERT INTO t SELECT i / 10, (i <> 15)::int, 0 FROM generate_series(0, 29) i;
        CREATE INDEX ON t (kind)""")
    assert (
        db.cli("run", "UPDATE t SET n = 1 / divisor", "--key", "kind", "--skip-errors", allowed).returncode
        == 1
    )
    shown = db.show(1)
    assert "10 bad rows" in shown["error"] or "10 rows" in shown["error"]
    assert "one of the 10 rows with this key" in shown["bad_rows"][0]["error"]
    assert counts(db)[1] == shown["rows_changed"] == done
