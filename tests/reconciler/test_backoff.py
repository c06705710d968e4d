"""New marks of a scope that keeps failing."""

import pytest

import bgops
from tests.support import Database, wait_until
from tests.support.reconciling import (
    AT_GATE,
    CLOSE_GATE,
    GATED,
    OPEN_GATE,
    declare,
    fill,
    refreshes,
    schedule,
    sweep,
    wrong_rows,
)

FIX = "UPDATE members SET level = 35 WHERE user_id = 10"
LONG_FAILING = "UPDATE bgops.marks SET attempts = 20, retry_at = now() + interval '1h'"


@pytest.fixture
def access(db: Database) -> bgops.Reconciler:
    fill(db)
    db.execute("ALTER TABLE access ADD CHECK (level < 40); UPDATE members SET level = 40 WHERE user_id = 10")
    return declare(db, GATED)


def failures(db: Database) -> int:
    return sum(line["event"] == "refresh failed" for line in schedule(db))


def test_the_marks_of_a_failing_scope_are_merged_into_the_oldest(db, access):
    conn = db.connect()
    for attempts in (1, 2, 3):
        for _ in range(20):
            access.mark(conn, {"user_id": 10})
        oldest = db.value("SELECT min(id) FROM bgops.marks")
        assert failures(db) == 1
        assert db.rows("SELECT id, attempts FROM bgops.marks") == [(oldest, attempts)]


def test_new_marks_keep_to_a_long_backoff_rewrite_no_earlier_mark_and_hold_up_no_other(db, access):
    conn = db.connect()
    access.mark(conn, {"user_id": 10})
    schedule(db)
    db.execute(LONG_FAILING)
    versions = "SELECT id, xmin::text, xmax::text FROM bgops.marks"
    for user in (20, 30):
        earlier = set(db.rows(versions))
        for _ in range(210):
            access.mark(conn, {"user_id": 10})
        access.mark(conn, {"user_id": user})
        log = schedule(db)
        assert ([line for line in log if line["level"] == "error"], refreshes(log)) == ([], [0])
        assert earlier < set(db.rows(versions))


def test_a_new_mark_cuts_a_long_backoff_short(db, access):
    conn = db.connect()
    access.mark(conn, {"user_id": 10})
    schedule(db)
    db.execute(f"UPDATE bgops.marks SET attempts = 20, retry_at = now() + interval '53s'; {FIX}")
    access.mark(conn, {"user_id": 10})
    assert refreshes(schedule(db)) == [2]
    assert db.rows("TABLE bgops.marks") == []


def test_a_fix_that_is_marked_during_the_failing_refresh_does_not_wait_for_the_backoff(db, access):
    conn = db.connect()
    conn.execute(CLOSE_GATE)
    access.mark(conn, {"user_id": 10})
    runner = db.start("schedule")
    wait_until(lambda: db.value(AT_GATE), "the bad row to be read")
    conn.execute(FIX)
    access.mark(conn, {"user_id": 10})
    conn.execute(OPEN_GATE)
    assert (runner.wait(30), wrong_rows(db)) == (0, [])


def test_a_sweep_keeps_its_mark_among_the_applications(db, access):
    conn = db.connect()
    access.mark(conn, {"user_id": 10})
    operation = sweep(db)["id"]
    access.mark(conn, {"user_id": 10})
    db.execute("UPDATE bgops.marks SET retry_at = now()")
    assert failures(db) == 1
    assert db.rows("SELECT operation_id FROM bgops.marks ORDER BY 1") == [(operation,), (None,)]
    assert db.show(operation)["status"] == "held"

    db.execute(f"{FIX}; UPDATE bgops.marks SET retry_at = now()")
    schedule(db)
    assert (db.show(operation)["status"], wrong_rows(db)) == ("finished", [])
