import json
import socket

import pytest

from tests.support import counters, wait_until
from tests.support.counters import (
    ROWS,
    SLOW,
    await_batch,
    await_status,
    configure,
    counts,
    enqueue,
    field,
    hurry,
    most_batches_at_once,
    ok,
    record_batches,
    slots,
    statuses,
)


def slot_holders(db):
    return [operation for (operation,) in db.rows("SELECT operation_id FROM bgops.slots ORDER BY 1")]


def tiling(db):
    """The ends of the jobs, once each has been seen to begin where another ends."""
    jobs = db.rows("SELECT after_key::text, last_key::text FROM bgops.background_operation_jobs")
    following, ends = dict(jobs), [None]
    for _ in jobs:
        ends.append(following.pop(ends[-1]))
    return ends[1:]


def test_capacity_holds_across_processes(db):
    configure(db, capacity=2)
    tables = [f"t{number}" for number in range(6)]
    for table in tables:
        enqueue(db, counters.create(db, table, 100), "--batch-size", 10, "--parallel", 2, "--yielding", "off")
    record_batches(db, *tables, seconds=0.05)

    runners = [db.start("finalize", 6), db.start("finalize", 5), db.start("schedule"), db.start("schedule")]

    assert [runner.wait(60) for runner in runners] == [0] * 4
    ok(db, "schedule")
    assert [counts(db, table) for table in tables] == [{1: 100}] * 6
    assert most_batches_at_once(db) == 2


def test_a_cron_run_that_finds_every_slot_taken_exits_and_takes_nothing(db):
    configure(db, capacity=1, time_slice="1h")
    enqueue(db, counters.create(db), *SLOW)
    enqueue(db, counters.create(db, "second", 10))
    first = db.start("schedule")
    await_batch(db, 1)
    (db.folder / "bgops.toml").unlink()

    ok(db, "schedule")

    assert statuses(db) == ["active", "queued"]
    assert db.show(2)["waiting_for"] == "It is waiting for a free slot."
    assert db.show(2)["waiting_kind"] == "slot"
    hurry(db, 1)
    assert first.wait(30) == 0
    assert (counts(db), counts(db, "second")) == ({1: ROWS}, {1: 10})


def test_a_freed_slot_is_refilled_without_waiting_for_a_tick(db, monkeypatch):
    monkeypatch.setattr("bgops.runner.scheduler._POLL", 3600)
    configure(db, capacity=1)
    for number in range(8):
        enqueue(db, counters.create(db, f"t{number}", 10))

    ok(db, "schedule", "--config", "bgops.toml", "--for", "30s")

    assert statuses(db) == ["finished"] * 8


def test_lowering_the_capacity_takes_slots_from_running_work(db):
    enqueue(db, counters.create(db), *SLOW, "--parallel", 4)
    db.start("schedule")
    wait_until(lambda: slots(db) == 4, "four slots")

    configure(db, capacity=2)
    ok(db, "schedule", "--config", "bgops.toml")

    wait_until(lambda: slots(db) == 2, "two slots")
    hurry(db, 1)
    await_status(db, 1, "finished")
    assert counts(db) == {1: ROWS}


@pytest.mark.parametrize("key", counters.KEYS)
def test_parallel_jobs_tile_the_range_on_any_key(db, key):
    statement = counters.create(db, rows=600, key=key)
    record_batches(db, "t", seconds=0.03)

    runner = db.start("run", statement, "--parallel", 3, "--batch-size", 1, "--yielding", "off")
    wait_until(lambda: most_batches_at_once(db) >= 3, "three batches at once")
    assert len(tiling(db)) >= 3
    ok(db, "tune", 1, "--batch-size", 20)

    assert (runner.wait(30), counts(db)) == (0, {1: 600})
    assert most_batches_at_once(db) == 3
    assert db.show(1)["rows_examined"] == 600


def test_a_long_parallel_operation_keeps_a_bounded_number_of_jobs(db):
    ok(db, "run", counters.create(db, rows=800), "--parallel", 2, "--batch-size", 1)

    assert counts(db) == {1: 800}
    shown = db.show(1)
    assert (shown["rows_examined"], shown["rows_changed"], shown["batches"]) == (800, 800, 800)
    assert db.value("SELECT count(*) FROM bgops.background_operation_jobs") < 60


def test_tuning_parallel_adds_and_removes_slots(db):
    enqueue(db, counters.create(db), *SLOW)
    runner = db.start("schedule")
    await_batch(db, 1)

    ok(db, "tune", 1, "--parallel", 3)
    wait_until(lambda: slots(db) == 3, "three slots")
    ok(db, "tune", 1, "--parallel", 1)
    wait_until(lambda: slots(db) == 1, "one slot")

    hurry(db, 1)
    assert runner.wait(30) == 0
    assert counts(db) == {1: ROWS}


@pytest.mark.parametrize("holder", [("schedule",), ("finalize", 1)], ids=["schedule", "finalize"])
def test_a_long_operation_gives_way_to_a_short_one_after_its_time_slice(db, holder):
    configure(db, capacity=1, time_slice="200ms")
    enqueue(db, counters.create(db), *SLOW)
    runner = db.start(*holder)
    await_batch(db, 1)

    ok(db, "run", counters.create(db, "short", 10))

    assert counts(db, "short") == {1: 10}
    assert field(db, 1, "finished_at") is None
    hurry(db, 1)
    assert runner.wait(30) == 0
    assert counts(db) == {1: ROWS}


def test_every_due_operation_gets_a_slot_before_any_keeps_a_second(db):
    configure(db, capacity=2, time_slice="1h")
    enqueue(db, counters.create(db), *SLOW, "--parallel", 2)
    db.start("schedule")
    wait_until(lambda: slot_holders(db) == [1, 1], "the first operation to have both slots")

    enqueue(db, counters.create(db, "second"), *SLOW)

    wait_until(lambda: slot_holders(db) == [1, 2], "a slot for each")
    assert statuses(db) == ["active", "active"]


def test_a_held_operation_does_not_block_the_line(db):
    configure(db, capacity=1)
    enqueue(db, counters.create(db, "held", 10), "--hold-while", "SELECT true")
    enqueue(db, counters.create(db, rows=10))

    ok(db, "schedule", "--config", "bgops.toml")

    assert statuses(db) == ["held", "finished"]


def write_databases(db, **urls):
    text = "".join(f'[databases.{name}]\nurl = "{url}"\n' for name, url in urls.items())
    (db.folder / "bgops.toml").write_text(text)


def test_a_database_that_is_down_holds_up_no_other(db, server):
    with server.database() as sec, socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for database in (db, sec):
            enqueue(database, counters.create(database))
        write_databases(db, ci=db.via(not_listening.getsockname()[1]).url, main=db.url, sec=sec.url)

        result = db.bgops("schedule", "--log-format", "json")

        assert result.returncode == 1
        assert counts(db) == counts(sec) == {1: ROWS}
    errors = [line for line in map(json.loads, result.stderr.splitlines()) if line["level"] == "error"]
    assert [line["database"] for line in errors] == ["ci"]


def test_a_frozen_database_holds_up_no_other_and_goes_on_when_it_thaws(db, server, proxy):
    with server.database() as ci:
        enqueue(ci, counters.create(ci), *SLOW)
        line = proxy(ci)
        write_databases(db, ci=ci.via(line.port).url, main=db.url)
        db.start("schedule", "--loop")
        await_batch(ci, 1)

        line.freeze()
        enqueue(db, counters.create(db))
        await_status(db, 1, "finished")
        line.thaw()

        hurry(ci, 1)
        await_status(ci, 1, "finished")
        assert counts(db) == counts(ci) == {1: ROWS}
