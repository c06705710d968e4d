"""Operations are ordered by every table that they write, and the advice behind a failed one works."""

import pytest

from tests.support import counters
from tests.support.counters import counts, enqueue, ok, statuses
from tests.support.oracle import refusal

TABLES = """
    CREATE TABLE source (id int PRIMARY KEY);
    CREATE TABLE copy (id int PRIMARY KEY, n int);
    CREATE TABLE child (id int PRIMARY KEY REFERENCES source ON DELETE CASCADE, n int);
    CREATE TABLE whole (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE early PARTITION OF whole FOR VALUES FROM (0) TO (10);
    INSERT INTO source SELECT generate_series(1, 5)"""
LATE = "CREATE TABLE late PARTITION OF whole FOR VALUES FROM (10) TO (20)"
COPY = ("INSERT INTO copy SELECT id, 0 FROM source WHERE :batch", "--table", "source")
FILL = ("INSERT INTO whole SELECT id, 0 FROM source WHERE :batch", "--table", "source")


def bump(table):
    return (f"UPDATE {table} SET n = n + 1",)


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        pytest.param(COPY, bump("copy"), True, id="written, then walked"),
        pytest.param(bump("copy"), COPY, True, id="walked, then written"),
        pytest.param(("DELETE FROM source WHERE id > 2",), bump("child"), True, id="cascade"),
        pytest.param(bump("whole"), bump("late"), True, id="new partition of the walked table"),
        pytest.param(FILL, bump("late"), True, id="new partition of the written table"),
        pytest.param(bump("early"), bump("late"), False, id="two partitions"),
        pytest.param(COPY, bump("child"), False, id="unrelated"),
    ],
)
def test_an_operation_waits_for_an_earlier_one_on_the_same_rows(db, first, second, waits):
    db.execute(TABLES)
    enqueue(db, *first)
    db.execute(LATE)
    enqueue(db, *second)
    assert (db.show(2)["waiting_kind"] == "predecessor") == waits
    ok(db, "cancel", 1)
    assert statuses(db) == ["cancelled", "paused" if waits else "queued"]


def test_an_update_covers_the_rows_that_an_earlier_copy_inserts(db):
    db.execute(TABLES)
    enqueue(db, *COPY)
    ok(db, "run", *bump("copy"))
    assert counts(db, "copy") == {1: 5}


@pytest.fixture
def behind_a_failure(db):
    statement = counters.create(db, rows=5)
    db.execute("ALTER TABLE t ADD CONSTRAINT small CHECK (n < 10)")
    assert db.cli("run", "UPDATE t SET n = n + 10").returncode == 1
    return statement


@pytest.mark.parametrize("command", ["finalize", "wait"])
def test_the_advice_behind_a_failed_operation_works(db, behind_a_failure, command):
    enqueue(db, behind_a_failure)
    result = db.cli(command, 2)
    assert result.returncode != 0
    assert "bgops retry 1" in result.stderr
    assert "--unordered" not in result.stderr
    db.execute("ALTER TABLE t DROP CONSTRAINT small")
    ok(db, "retry", 1)
    ok(db, "schedule")
    ok(db, command, 2)
    assert counts(db) == {11: 5}


@pytest.mark.parametrize("queued_with", [None, (), ("--after", 1)], ids=["new", "queued", "queued after it"])
def test_the_advice_of_run_to_leave_the_order_is_given_only_where_it_works(db, behind_a_failure, queued_with):
    if queued_with is not None:
        enqueue(db, behind_a_failure, *queued_with)
    is_advised = "give --unordered" in refusal(db, "run", behind_a_failure)
    works = db.cli("run", behind_a_failure, "--unordered").returncode == 0
    assert is_advised == works == (not queued_with)
