import json

import pytest

from tests.support import counters
from tests.support.application import uncommitted_enqueue
from tests.support.counters import (
    ROWS,
    SLOW,
    await_batch,
    await_status,
    configure,
    counts,
    enqueue,
    hurry,
    ok,
    statuses,
)

DOUBLE = "UPDATE t SET n = n * 2"
MOVE_IN = "WITH gone AS (DELETE FROM incoming WHERE id > 10 RETURNING *) INSERT INTO t SELECT * FROM gone"


def picked(db):
    return [operation["id"] for operation in json.loads(ok(db, "schedule", "--dry-run", "--json"))]


def test_operations_on_one_table_run_in_the_order_they_were_queued(db):
    enqueue(db, counters.create(db, rows=200), "--batch-size", 10, "--sleep", "5ms")
    enqueue(db, DOUBLE, "--parallel", 2)
    enqueue(db, "UPDATE t SET n = n + 5")
    assert db.show(3)["waiting_for"] == "It is waiting for operation 2 to finish. That one is queued."

    ok(db, "schedule")

    assert counts(db) == {7: 200}


def test_a_partition_waits_for_an_operation_on_its_parent(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);"
        "CREATE TABLE part PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 0)"
    )
    enqueue(db, "UPDATE t SET n = n + 1")
    enqueue(db, "UPDATE part SET n = n * 2")

    assert picked(db) == [1]


def test_after_orders_across_tables(db):
    enqueue(db, counters.create(db, "first", 200), "--name", "fill", "--batch-size", 10, "--sleep", "5ms")
    counters.create(db, rows=200)
    enqueue(db, "UPDATE t SET n = first.n FROM first WHERE first.id = t.id", "--after", "fill")
    assert db.show(2)["waiting_for"] == "It is waiting for operation 1 (fill) to finish. That one is queued."

    ok(db, "schedule")

    assert counts(db) == {1: 200}


def test_after_an_unknown_or_cancelled_operation_is_refused(db):
    ok(db, "cancel", enqueue(db, counters.create(db, rows=10)))

    assert [db.cli("enqueue", DOUBLE, "--after", after).returncode for after in (1, 99, "none")] == [2, 2, 2]
    assert statuses(db) == ["cancelled"]


def test_an_unordered_operation_neither_waits_nor_holds_up(db):
    ok(db, "pause", enqueue(db, counters.create(db, rows=10), "--unordered"))
    ok(db, "run", "UPDATE t SET n = n + 2")
    ok(db, "pause", enqueue(db, "UPDATE t SET n = n + 4"))
    ok(db, "run", "UPDATE t SET n = n + 8", "--unordered")

    assert counts(db) == {10: 10}


def test_cancelling_an_operation_pauses_those_behind_it(db):
    enqueue(db, counters.create(db, rows=10))
    enqueue(db, "UPDATE t SET n = n + 2")
    enqueue(db, DOUBLE)
    enqueue(db, counters.create(db, "after", 10), "--after", 1)
    enqueue(db, counters.create(db, "unrelated", 10))

    ok(db, "cancel", 1)
    ok(db, "schedule")

    assert statuses(db) == ["cancelled", "paused", "paused", "paused", "finished"]
    assert "operation 1, ahead of it, was cancelled" in db.show(3)["waiting_for"]
    ok(db, "resume", 3)
    assert picked(db) == []
    ok(db, "resume", 2)
    ok(db, "schedule")
    assert counts(db) == {4: 10}


@pytest.mark.parametrize(("status", "way_out"), [("failed", "bgops retry 1"), ("paused", "bgops resume 1")])
def test_run_is_refused_behind_an_operation_that_needs_a_person(db, status, way_out):
    counters.create(db, rows=10)
    enqueue(db, "UPDATE t SET n = 1 / n")
    ok(db, *(["schedule"] if status == "failed" else ["pause", 1]))

    result = db.cli("run", DOUBLE)

    assert (result.returncode, statuses(db)) == (2, [status])
    assert way_out in result.stderr
    follower = enqueue(db, DOUBLE)
    ok(db, "schedule")
    waiting_for = db.show(follower)["waiting_for"]
    assert waiting_for.startswith(f"It is waiting for operation 1 to finish. That one is {status}.")
    assert ("--unordered" in waiting_for) == (status == "failed")


def test_run_works_the_operations_ahead_of_it_and_no_others(db):
    enqueue(db, counters.create(db, rows=10))
    enqueue(db, counters.create(db, "unrelated", 10))

    ok(db, "run", DOUBLE)

    assert (counts(db), statuses(db)) == ({2: 10}, ["finished", "queued", "finished"])


def test_run_stops_when_the_operation_ahead_of_it_fails(db):
    counters.create(db, rows=10)
    enqueue(db, "UPDATE t SET n = 1 / n")

    result = db.cli("run", DOUBLE)

    assert (result.returncode, statuses(db)) == (1, ["failed", "queued"])
    assert "bgops retry 1" in result.stderr


def test_a_followers_range_is_fixed_when_its_predecessor_ends(db):
    counters.create(db, "incoming", 30)
    statement = counters.create(db, rows=10)
    enqueue(db, statement, "--after", enqueue(db, MOVE_IN))

    ok(db, "schedule")

    assert counts(db) == {1: 30}


def test_a_range_is_otherwise_fixed_at_enqueue(db):
    enqueue(db, counters.create(db, rows=10))
    db.execute("INSERT INTO t VALUES (11, 0)")

    ok(db, "schedule")

    assert counts(db) == {1: 10, 0: 1}


def test_an_enqueue_that_commits_late_waits_for_one_that_has_started(db):
    statement = counters.create(db)
    with uncommitted_enqueue(db, DOUBLE) as late:
        early = enqueue(db, statement, *SLOW)
        runner = db.start("schedule")
        await_batch(db, early)
    db.execute(f"INSERT INTO t VALUES ({ROWS + 1}, 1)")

    ok(db, "schedule")

    assert (
        db.show(late)["waiting_for"] == f"It is waiting for operation {early} to finish. That one is active."
    )
    hurry(db, early)
    assert runner.wait(30) == 0
    assert counts(db) == {2: ROWS + 1}


@pytest.mark.parametrize(("ending", "status"), [("finalize", "finished"), ("cancel", "paused")])
def test_a_follower_that_commits_after_its_predecessor_has_ended_is_not_forgotten(db, ending, status):
    enqueue(db, counters.create(db, rows=10))
    with uncommitted_enqueue(db, DOUBLE) as late:
        ok(db, ending, 1)

    ok(db, "schedule")

    await_status(db, late, status)


def test_dry_run_prints_the_oldest_due_operations_that_fit_and_starts_nothing(db):
    configure(db, capacity=2)
    ok(db, "pause", enqueue(db, counters.create(db, rows=10)))
    enqueue(db, DOUBLE)
    for table in ("a", "b", "c"):
        enqueue(db, counters.create(db, table, 10))

    assert picked(db) == [3, 4]
    assert "UPDATE a SET n = n + 1" in ok(db, "schedule", "--dry-run")
    assert statuses(db) == ["paused", "queued", "queued", "queued", "queued"]
