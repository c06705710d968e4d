from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from bgops.pacing.clock import next_tick
from tests.support import counters, wait_until
from tests.support.counters import configure, counts, enqueue, ok, statuses

BERLIN = ZoneInfo("Europe/Berlin")


def recur(db, statement, extra=""):
    """A daily entry whose next tick is hours away, so only `miss_ticks` makes one due."""
    hour = (db.value("SELECT extract(hour FROM now())::int") + 12) % 24
    configure(db, f'[recurring.bump]\ncron = "0 {hour} * * *"\nsql = "{statement}"\n{extra}')
    ok(db, "schedule")


def miss_ticks(db, days=1):
    db.execute(f"UPDATE bgops.recurring SET ticked_at = now() - interval '{days} days'")
    result = db.cli("schedule")
    assert result.returncode == 0
    return result.stderr


def test_several_runners_make_one_run_for_each_tick(db):
    configure(db, f'[recurring.bump]\ncron = "* * * * * *"\nsql = "{counters.create(db, rows=10)}"')
    runners = [db.start("schedule", "--loop") for _ in range(3)]
    wait_until(lambda: db.value("SELECT count(*) FROM bgops.runners") == 3, "three runners")
    ticks = db.connect()
    ticks.execute(
        "CREATE TABLE ticks (second timestamptz);"
        "CREATE FUNCTION note_tick() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN INSERT INTO ticks VALUES (date_trunc('second', NEW.ticked_at)); RETURN NULL; END $$;"
        "CREATE TRIGGER note AFTER UPDATE ON bgops.recurring FOR EACH ROW EXECUTE FUNCTION note_tick()"
    )
    before = len(statuses(db))

    wait_until(lambda: statuses(db).count("finished") >= before + 3, "three more runs")
    for runner in runners:
        runner.terminate()

    assert [runner.wait(30) for runner in runners] == [0, 0, 0]
    seconds = db.rows("SELECT second FROM ticks")
    assert len(set(seconds)) == len(seconds) >= len(statuses(db)) - before
    (db.folder / "bgops.toml").unlink()
    ok(db, "schedule")
    assert counts(db) == {len(statuses(db)): 10}


def test_a_new_entry_owes_no_earlier_tick_and_missed_ticks_collapse_into_one(db):
    recur(db, counters.create(db, rows=10))
    assert statuses(db) == []

    miss_ticks(db, days=30)
    ok(db, "schedule")

    assert (statuses(db), counts(db)) == (["finished"], {1: 10})
    assert db.show("bump")["id"] == 1


@pytest.mark.parametrize("status", ["held", "paused"])
def test_a_tick_is_skipped_while_the_last_run_is_live_or_paused(db, status):
    recur(db, counters.create(db, rows=10), 'hold_while = "SELECT true"')
    miss_ticks(db)
    if status == "paused":
        ok(db, "pause", "bump")

    log = miss_ticks(db)

    assert f"tick skipped recurring=bump: operation 1 is {status}" in log
    assert statuses(db) == [status]


def test_a_tick_cancels_a_failed_run_and_starts_anew(db):
    statement = counters.create(db, rows=10)
    db.execute("ALTER TABLE t ADD CONSTRAINT stays_zero CHECK (n = 0)")
    recur(db, statement)
    miss_ticks(db)
    assert statuses(db) == ["failed"]
    db.execute("ALTER TABLE t DROP CONSTRAINT stays_zero")

    miss_ticks(db)

    assert (statuses(db), counts(db)) == (["cancelled", "finished"], {1: 10})


def test_a_recurring_run_does_not_wait_for_other_work_on_its_table(db):
    recur(db, counters.create(db, rows=10))
    ok(db, "pause", enqueue(db, "UPDATE t SET n = 5"))

    miss_ticks(db)

    assert statuses(db) == ["paused", "finished"]


def test_a_refused_tick_is_logged_and_the_next_is_tried(db):
    recur(db, "UPDATE t SET n = n + 1")

    assert "tick refused recurring=bump" in miss_ticks(db)

    counters.create(db, rows=10)
    miss_ticks(db)
    assert counts(db) == {1: 10}


def ticks(cron, start, count):
    found, moment = [], datetime.fromisoformat(start).timestamp()
    for _ in range(count):
        moment = next_tick(cron, BERLIN, moment)
        found.append(datetime.fromtimestamp(moment, BERLIN).strftime("%d %H:%M%z"))
    return found


def test_a_daily_tick_in_the_hour_that_spring_skips_still_fires():
    assert ticks("30 2 * * *", "2025-03-29T12:00+01:00", 2) == ["30 03:00+0200", "31 02:30+0200"]


def test_a_daily_tick_in_the_hour_that_autumn_repeats_fires_once():
    assert ticks("30 2 * * *", "2025-10-25T12:00+02:00", 2) == ["26 02:30+0200", "27 02:30+0100"]


def test_from_inside_the_repeated_hour_the_next_tick_is_never_in_the_past():
    assert ticks("30 2 * * *", "2025-10-26T02:10+01:00", 1) == ["27 02:30+0100"]


def test_a_frequent_tick_keeps_its_pace_through_both_changes():
    autumn = ["26 02:30+0200", "26 02:00+0100", "26 02:30+0100", "26 03:00+0100"]
    assert ticks("*/30 * * * *", "2025-10-26T02:00+02:00", 4) == autumn
    assert ticks("*/30 * * * *", "2025-03-30T01:00+01:00", 2) == ["30 01:30+0100", "30 03:00+0200"]
