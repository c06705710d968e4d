import json
import os
import signal

import psycopg
import pytest

from tests.support import counters, wait_until
from tests.support.counters import (
    ROWS,
    SLOW,
    await_batch,
    await_status,
    counts,
    enqueue,
    hurry,
    ok,
    slots,
    statuses,
)


@pytest.fixture
def runner(db):
    """One that stays up, in the middle of operation 1."""
    enqueue(db, counters.create(db), *SLOW, "--name", "bump")
    process = db.start("schedule", "--loop")
    await_batch(db, 1)
    return process


def assert_stands_still(db):
    """Once the slot is gone, at most the batch that was in flight has been added."""
    done = counts(db)[1]
    wait_until(lambda: slots(db) == 0, "the slot to be given up")
    assert counts(db)[1] - done in (0, 10)
    assert 0 in counts(db)


def test_pause_stops_a_live_runner_within_a_batch_and_resume_continues(db, runner):
    ok(db, "pause", "bump")

    assert_stands_still(db)
    assert db.show(1)["waiting_for"] == "It is paused. To continue, run: bgops resume 1"
    hurry(db, 1)
    ok(db, "resume", "main:1")
    ok(db, "wait", 1)
    assert counts(db) == {1: ROWS}


def test_pausing_and_resuming_faster_than_the_runner_looks_repeats_nothing(db, runner):
    ok(db, "tune", 1, "--parallel", 3, "--sleep", "1ms")
    person = db.connect()
    for _ in range(30):
        person.execute("SELECT bgops.pause(id) FROM bgops.operations WHERE finished_at IS NULL")
        person.execute(
            "SELECT bgops.resume(id), pg_sleep(0.02) FROM bgops.operations WHERE status = 'paused'"
        )

    db.cli("tune", 1, "--batch-size", 1000)
    ok(db, "wait", 1)
    assert counts(db) == {1: ROWS}


def test_cancel_stops_a_live_runner_for_good_and_keeps_what_was_done(db, runner):
    ok(db, "cancel", 1)

    assert_stands_still(db)
    assert db.show(1)["rows_changed"] == counts(db)[1]
    assert [db.cli(command, 1).returncode for command in ("resume", "retry", "pause")] == [2, 2, 2]
    assert db.cli("tune", 1, "--rate", 5).returncode == 2
    assert [db.cli(command, 1).returncode for command in ("wait", "finalize")] == [1, 1]
    assert statuses(db) == ["cancelled"]


def test_pause_all_stops_present_and_future_work_and_changes_no_status(db, runner):
    ok(db, "pause", enqueue(db, counters.create(db, "paused", 10)))

    ok(db, "pause", "--all")

    assert_stands_still(db)
    enqueue(db, counters.create(db, "future", 10))
    ok(db, "schedule")
    assert counts(db, "future") == {0: 10}
    assert [status == "paused" for status in statuses(db)] == [False, True, False]
    assert "resume --all" in db.show(3)["waiting_for"]
    hurry(db, 1)
    ok(db, "resume", "--all")
    wait_until(lambda: statuses(db) == ["finished", "paused", "finished"], "the others to finish")
    assert counts(db) == {1: ROWS}


def test_retry_keeps_the_cursor(db):
    statement = counters.create(db)
    db.execute("ALTER TABLE t ADD CONSTRAINT spares_one CHECK (id <> 2500 OR n = 0)")
    enqueue(db, statement)
    ok(db, "schedule")
    assert (db.show(1)["bad_keys"], counts(db)[1]) == ([["2500"]], 2499)
    assert [db.cli(command, 1).returncode for command in ("wait", "finalize")] == [1, 1]
    db.execute("ALTER TABLE t DROP CONSTRAINT spares_one")

    ok(db, "retry", 1)
    ok(db, "schedule")

    shown = db.show(1)
    assert (shown["status"], shown["error"], shown["bad_keys"]) == ("finished", None, [])
    assert counts(db) == {1: ROWS}


def test_tune_ends_a_long_sleep_and_a_hold(db):
    enqueue(db, counters.create(db), "--batch-size", 10, "--sleep", "1h")
    enqueue(db, counters.create(db, "held", 10), "--hold-while", "SELECT true")
    db.start("schedule", "--loop")
    wait_until(lambda: "--sleep" in (db.show(1)["waiting_for"] or ""), "the first to sleep")
    assert db.show(1)["waiting_kind"] == "pacing"
    await_status(db, 2, "held")

    hurry(db, 1)
    ok(db, "tune", 2, "--hold-while", "off")

    wait_until(lambda: statuses(db) == ["finished", "finished"], "both to finish")
    assert (counts(db), counts(db, "held")) == ({1: ROWS}, {1: 10})


def test_wait_does_no_work_and_finalize_does_only_its_own(db):
    enqueue(db, counters.create(db, rows=10))
    enqueue(db, counters.create(db, "unrelated", 10))

    waited = db.cli("wait", 1, "--for", "300ms")
    assert (waited.returncode, counts(db)) == (1, {0: 10})
    assert "no runner" in waited.stderr

    ok(db, "finalize", 1)
    ok(db, "wait", 1)
    assert statuses(db) == ["finished", "queued"]


def test_an_operation_whose_runner_died_says_that_it_has_no_runner(db, runner):
    assert db.show(1)["waiting_for"] is None
    runner.close()
    counters.expire_leases(db)
    db.execute("UPDATE bgops.runners SET expires_at = now()")

    assert "no runner" in db.show(1)["waiting_for"]
    assert db.show(1)["waiting_kind"] == "no_runner"
    assert "no runner" in ok(db, "list")
    ok(db, "cancel", 1)
    assert statuses(db) == ["cancelled"]


def test_list_watch_follows_an_operation_until_ctrl_c(db):
    enqueue(db, counters.create(db, rows=10))
    watcher = db.start("list", "--watch")
    wait_until(lambda: "queued" in watcher.stdout_text, "the first listing")

    ok(db, "schedule")

    wait_until(lambda: "finished" in watcher.stdout_text, "a later listing")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 130
    assert "\x1b" not in watcher.stdout_text


def test_the_view_and_functions_steer_from_sql(db):
    enqueue(db, counters.create(db, rows=10), "--name", "bump")
    ok(db, "run", counters.create(db, "done", 20))

    steps = [db.value(f"SELECT bgops.{name}(1)") for name in ("pause", "pause", "resume", "cancel")]

    assert steps == ["paused", "paused", "queued", "cancelled"]
    assert db.rows('SELECT id, name, "table", status, rows_changed FROM bgops.operations ORDER BY id') == [
        (1, "bump", db.show(1)["table"], "cancelled", 0),
        (2, None, db.show(2)["table"], "finished", 20),
    ]
    with pytest.raises(psycopg.errors.RaiseException, match="cannot pause operation 2: it is finished"):
        db.execute("SELECT bgops.pause(2)")
    with pytest.raises(psycopg.errors.RaiseException, match="there is no operation 99"):
        db.execute("SELECT bgops.cancel(99)")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        db.execute("SELECT bgops.pause(1)", role="other")


def test_the_history_says_who_did_what(db):
    ok(db, "install", "--grant", "other")
    enqueue(db, counters.create(db, rows=10))
    db.execute("SELECT bgops.pause(1)", role="other")
    ok(db, "tune", 1, "--rate", 5000)
    ok(db, "resume", 1)
    ok(db, "schedule")

    history = json.loads(ok(db, "show", 1, "--json"))["history"]

    assert [(event["event"], event["actor"].split()[0]) for event in history] == [
        ("enqueued", "app"),
        ("paused", "other"),
        ("tuned", "app"),
        ("resumed", "app"),
        ("active", "app"),
        ("finished", "app"),
    ]
    assert f"pid {os.getpid()}" in history[0]["actor"]
    assert "rate = 5000" in ok(db, "show", 1).partition("WHO")[2]


@pytest.mark.parametrize("command", ["show", "pause", "resume", "cancel", "retry", "wait", "finalize"])
def test_an_unknown_operation_is_refused(db, command):
    for reference in (99, "nameless", "9" * 30):
        result = db.cli(command, reference)
        assert result.returncode == 2
        assert f"there is no operation {reference}" in result.stderr
