import json

from tests.support import counters, wait_until
from tests.support.application import uncommitted_enqueue
from tests.support.counters import configure, counts, enqueue, ok, statuses


def partitions(db):
    """Their numbers, once the tables that exist have been seen to agree."""
    numbers = [number for (number,) in db.rows("SELECT number FROM bgops.partitions ORDER BY 1")]
    tables = db.rows(
        "SELECT relname::text FROM pg_class"
        " WHERE relnamespace = 'bgops'::regnamespace AND relispartition AND relkind = 'r'"
    )
    parents = ("background_operation_workers", "background_operation_jobs", "events", "samples")
    assert {name for (name,) in tables} == {f"{parent}_{n}" for parent in parents for n in numbers}
    return numbers


def pass_days(db, days):
    db.execute(
        f"UPDATE bgops.partitions SET opened_at = opened_at - '{days} days'::interval,"
        f" closed_at = closed_at - '{days} days'::interval;"
        f"UPDATE bgops.background_operation_workers SET finished_at = finished_at - '{days} days'::interval"
    )


def upkeep_after(db, days, *options):
    pass_days(db, days)
    ok(db, "schedule", *options)
    return partitions(db)


def test_a_partition_is_closed_when_old_and_dropped_after_its_retention(db):
    ok(db, "run", counters.create(db, rows=10))

    assert upkeep_after(db, 13) == [1]
    assert upkeep_after(db, 2) == [1, 2]
    assert upkeep_after(db, 13) == [1, 2]
    assert upkeep_after(db, 2) == [2]
    assert upkeep_after(db, 100) == [2]


def test_age_size_and_retention_come_from_the_config_and_stay_stored(db):
    ok(db, "run", counters.create(db, rows=10))
    configure(db, partition_age="2d", retention="1d")
    ok(db, "schedule")
    (db.folder / "bgops.toml").unlink()

    assert upkeep_after(db, 3) == [1, 2]
    assert upkeep_after(db, 2) == [2]
    ok(db, "run", "UPDATE t SET n = 5")
    configure(db, partition_size="1kB")
    assert upkeep_after(db, 0) == [2, 3]


def test_unfinished_work_keeps_its_own_partition_and_no_later_one(db):
    ok(db, "pause", enqueue(db, counters.create(db, rows=10)))
    upkeep_after(db, 15)
    ok(db, "run", counters.create(db, "later", 10))
    upkeep_after(db, 15)

    assert upkeep_after(db, 15) == [1, 3]

    ok(db, "resume", 1)
    enqueue(db, "UPDATE later SET n = 5")
    assert [o["id"] for o in json.loads(ok(db, "schedule", "--dry-run", "--json"))] == [1, 3]
    ok(db, "schedule")
    assert counts(db) == {1: 10}
    assert db.rows("SELECT operation_id, partition FROM bgops.background_operation_jobs ORDER BY 1") == [
        (1, 1),
        (3, 3),
    ]


def test_outcomes_and_identities_outlive_their_partition(db):
    named, unnamed = counters.create(db, rows=10), counters.create(db, "unnamed", 10)
    ok(db, "run", named, "--name", "fill")
    ok(db, "run", unnamed)
    ok(db, "cancel", enqueue(db, "UPDATE t SET n = 5", "--name", "dropped"))
    db.execute("ALTER TABLE unnamed RENAME TO renamed")
    upkeep_after(db, 15)
    assert (upkeep_after(db, 15), statuses(db)) == ([2], [])
    db.execute("ALTER TABLE renamed RENAME TO unnamed")

    shown = db.show("fill")
    assert (shown["id"], shown["status"], shown["rows_changed"]) == (1, "finished", 10)
    assert [db.cli("wait", name).returncode for name in ("fill", "dropped")] == [0, 1]
    ok(db, "finalize", "fill")
    ok(db, "run", named, "--name", "fill")
    assert db.cli("run", unnamed).returncode == 2
    assert "it is finished" in db.cli("pause", "fill").stderr
    assert "is cancelled" in ok(db, "cancel", "dropped")
    assert counts(db) == counts(db, "unnamed") == {1: 10}
    ok(db, "run", named, "--name", "fill", "--again", "--after", 2)
    assert counts(db) == {2: 10}


def test_a_granted_role_enqueues_runs_and_keeps_up_the_partitions(db):
    statement = counters.create(db, rows=10)
    db.execute("GRANT SELECT, UPDATE ON t TO other")
    as_other = ("--url", db.url_for("other"))
    assert db.cli("run", statement, *as_other).returncode == 2
    ok(db, "install", "--grant", "other")

    ok(db, "run", statement, *as_other)
    assert upkeep_after(db, 15, *as_other) == [1, 2]
    assert upkeep_after(db, 15, *as_other) == [2]
    ok(db, "run", statement, "--again", *as_other)

    assert counts(db) == {2: 10}
    assert db.value("SELECT count(*) FROM pg_class WHERE relowner = 'other'::regrole") == 0


def test_upkeep_neither_waits_for_an_open_enqueue_nor_loses_it(db):
    statement = counters.create(db, rows=10)
    ok(db, "run", counters.create(db, "earlier", 10))

    with uncommitted_enqueue(db, statement) as late:
        assert upkeep_after(db, 15) == [1, 2]
        enqueue(db, "UPDATE earlier SET n = 5")
        assert upkeep_after(db, 15) == [1, 2, 3]
        assert counts(db, "earlier") == {5: 10}

    ok(db, "pause", late)
    assert upkeep_after(db, 15) == [1, 3]
    ok(db, "resume", late)
    ok(db, "schedule")
    assert counts(db) == {1: 10}


def test_the_history_of_recurring_work_stays_bounded(db):
    statement = counters.create(db, rows=10)
    configure(db, f'[recurring.bump]\ncron = "* * * * *"\nsql = "{statement}"')

    for _ in range(12):
        db.execute("UPDATE bgops.recurring SET ticked_at = ticked_at - interval '8 days'")
        assert len(upkeep_after(db, 8)) <= 3

    assert min(counts(db)) >= 12
    assert len(statuses(db)) <= 6
    assert db.value("SELECT count(*) FROM bgops.identities") == 0


def test_an_operation_that_is_handed_back_again_and_again_keeps_a_bounded_history(db):
    enqueue(db, counters.create(db, rows=10))

    db.execute("SELECT bgops.set_status(1, turn % 2) FROM generate_series(1, 300) AS turn")

    events = [event["event"] for event in db.show(1)["history"]]
    assert (events[0], len(events)) == ("enqueued", 51)


def test_runners_that_were_killed_are_forgotten_by_one_that_stays_up(db):
    killed = db.start("schedule", "--loop")
    gone = wait_until(lambda: db.value("SELECT id FROM bgops.runners"), "the first runner")
    killed.close()
    db.execute("UPDATE bgops.runners SET expires_at = now() - interval '1 second'")

    db.start("schedule", "--loop")

    wait_until(lambda: (gone,) not in db.rows("SELECT id FROM bgops.runners"), "its row to go", timeout=15)
