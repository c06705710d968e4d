import signal
import time

from tests.support import counters, wait_until
from tests.support.counters import (
    PATIENT,
    ROWS,
    SLOW,
    await_batch,
    await_blocked_batch,
    await_status,
    counts,
    enqueue,
    hurry,
    ok,
    row_locked,
    slots,
)


def test_a_runner_killed_in_mid_batch_is_taken_over_and_every_row_ends_at_one(db):
    statement = counters.create(db)
    with row_locked(db):
        runner = db.start("run", statement, *PATIENT)
        await_blocked_batch(db)
        runner.kill()
        runner.wait()
    assert counts(db) == {1: 2000, 0: 3000}
    # The promise is takeover within 20 seconds, and most of that is the lease.
    assert db.value("SELECT max(expires_at) <= now() + interval '10 seconds' FROM bgops.slots")

    db.ok("run", statement)

    assert counts(db) == {1: ROWS}
    shown = db.show(1)
    assert (shown["rows_changed"], shown["rows_examined"]) == (ROWS, ROWS)
    assert "its runner stopped answering" in [event["detail"] for event in shown["history"]]


def test_ctrl_c_pauses_and_the_same_run_continues(db):
    statement = counters.create(db)
    runner = db.start("run", statement, *SLOW, fork=False)
    await_batch(db, 1)

    runner.send_signal(signal.SIGINT)

    assert runner.wait(30) == 130
    shown = db.show(1)
    assert (shown["status"], slots(db)) == ("paused", 0)
    assert "Ctrl-C" in shown["waiting_for"]
    ok(db, "schedule")
    assert counts(db) == {1: shown["rows_changed"], 0: ROWS - shown["rows_changed"]}
    ok(db, "run", statement, "--batch-size", 1000, "--sleep", "off")
    assert counts(db) == {1: ROWS}


def test_run_does_not_lift_a_pause_that_a_person_added_to_ctrl_c(db):
    statement = counters.create(db)
    runner = db.start("run", statement, *SLOW)
    await_batch(db, 1)
    runner.send_signal(signal.SIGINT)
    runner.wait(30)
    ok(db, "pause", 1)
    before = counts(db)

    result = db.cli("run", statement)

    assert result.returncode == 1
    assert "bgops resume 1" in result.stderr
    assert (db.show(1)["status"], counts(db)) == ("paused", before)


def test_run_does_not_lift_a_canarys_pause(db):
    statement = counters.create(db)
    assert db.cli("run", statement, "--canary", 100).returncode == 1
    before = counts(db)

    assert db.cli("run", statement).returncode == 1

    assert (db.show(1)["status"], counts(db)) == ("paused", before)


def test_a_second_ctrl_c_does_not_wait_for_the_batch(db):
    statement = counters.create(db)
    with row_locked(db):
        runner = db.start("run", statement, *PATIENT)
        await_blocked_batch(db)
        runner.send_signal(signal.SIGINT)
        # Two signals that arrive together are delivered as one.
        time.sleep(0.5)
        runner.send_signal(signal.SIGINT)
        assert runner.wait(30) == 130
    assert (db.show(1)["status"], counts(db)) == ("paused", {1: 2000, 0: 3000})

    counters.expire_leases(db)
    ok(db, "run", statement)
    assert counts(db) == {1: ROWS}


def test_sigterm_finishes_the_batch_and_hands_the_work_back(db):
    operation = enqueue(db, counters.create(db), *PATIENT, "--sleep", "1s")
    with row_locked(db, key=500):
        runner = db.start("schedule", "--loop")
        await_blocked_batch(db)
        runner.terminate()

    assert runner.wait(30) == 0
    assert counts(db) == {1: 1000, 0: 4000}
    assert (db.show(operation)["status"], slots(db)) == ("queued", 0)
    hurry(db, operation)
    ok(db, "schedule")
    assert counts(db) == {1: ROWS}


def test_sigterm_on_run_leaves_the_work_to_another_runner(db):
    runner = db.start("run", counters.create(db), *SLOW)
    await_batch(db, 1)
    other = db.start("schedule", "--loop")
    wait_until(lambda: db.value("SELECT count(*) FROM bgops.runners") == 2, "the second runner")

    runner.terminate()

    assert runner.wait(30) == 1
    hurry(db, 1)
    await_status(db, 1, "finished")
    assert counts(db) == {1: ROWS}
    assert f"main:1 finished rows_examined={ROWS}" in wait_until(
        lambda: "finished" in other.stderr_text and other.stderr_text, "its log"
    )


def test_schedule_for_a_time_hands_unfinished_work_back(db):
    operation = enqueue(db, counters.create(db), *SLOW)

    ok(db, "schedule", "--for", "1.5s")

    shown = db.show(operation)
    assert (shown["status"], slots(db)) == ("queued", 0)
    assert counts(db) == {1: shown["rows_changed"], 0: ROWS - shown["rows_changed"]}


def test_a_long_sleep_does_not_delay_stopping(db):
    operation = enqueue(db, counters.create(db), "--batch-size", 10, "--sleep", "1h")
    runner = db.start("schedule")
    wait_until(lambda: db.show(operation)["batches"], "the first batch")

    runner.send_signal(signal.SIGINT)

    assert runner.wait(30) == 130
    assert (db.show(operation)["status"], counts(db)) == ("queued", {1: 10, 0: ROWS - 10})
