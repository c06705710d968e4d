"""--yielding, on a real server. `test_duty.py` tests its decisions, and the benchmark measures its effect."""

import threading
from contextlib import contextmanager

import pytest

from tests.support import counters, local_cluster, wait_until

WORK = "UPDATE t SET n = n + 1"
DUTY = "SELECT min(duty_cycle) FROM bgops.operations"
BUSY_SHARE = (
    "SELECT extract(epoch FROM sum(ended - began)) / extract(epoch FROM max(ended) - min(began)) FROM batches"
)


@pytest.fixture(scope="module")
def server():
    """Sessions in any database of a shared server would count as load."""
    with local_cluster() as cluster:
        yield cluster


def fill(db):
    """Every batch keeps the application waiting for 50 ms."""
    counters.create(db, rows=20_000)
    db.execute("""
        CREATE FUNCTION block() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_advisory_xact_lock(1), pg_sleep(0.05); RETURN NULL; END $$;
        CREATE TRIGGER block AFTER UPDATE ON t EXECUTE FUNCTION block()""")


@contextmanager
def application(db):
    """It has another role, whose sessions an ordinary one can see little of."""
    stopped = threading.Event()

    def work(connection):
        while not stopped.wait(0.05):
            connection.execute("SELECT pg_advisory_xact_lock_shared(1), pg_sleep(0.02)")

    threads = [threading.Thread(target=work, args=[db.connect("other")]) for _ in range(12)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopped.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("is_pooled", [False, True], ids=["direct", "PgBouncer"])
def test_it_yields_to_a_load_says_so_and_speeds_up_when_the_load_stops(db, request, is_pooled):
    fill(db)
    through = request.getfixturevalue("pgbouncer")(db) if is_pooled else db
    through.start("run", WORK, "--batch-size", 10)
    wait_until(lambda: db.value(DUTY) == 1, "full speed")
    with application(db):
        wait_until(lambda: db.value(DUTY) < 0.5, "the duty cycle to fall")
        wait_until(lambda: "yielding to the application" in db.ok("show", 1), "show to say why")
        wait_until(lambda: 'bgops_duty_cycle{database="main"} 0.' in db.ok("metrics"), "the metric")
    wait_until(lambda: db.value(DUTY) == 1, "full speed again")
    assert "yielding to the application" not in db.ok("show", 1)


def test_with_yielding_off_a_load_changes_nothing(db):
    fill(db)
    with application(db):
        db.ok("run", f"{WORK} WHERE id <= 200", "--batch-size", 10, "--yielding", "off")
    assert db.rows("SELECT state FROM bgops.duty") == []


def test_an_unreadable_load_is_reported_once_and_all_runners_share_a_quarter_of_the_time(db):
    tables = ["a", "b", "c"]
    for table in tables:
        counters.create(db, table, rows=100)
    counters.record_batches(db, *tables, seconds=0.03)
    db.execute("REVOKE SELECT ON pg_stat_activity FROM PUBLIC", role="postgres")
    runners = [db.start("run", f"UPDATE {table} SET n = n + 1", "--batch-size", 10) for table in tables]
    for table, runner in zip(tables, runners, strict=True):
        assert runner.wait(60) == 0, runner.stderr_text
        assert runner.stderr_text.count("the application's load cannot be read") == 1
        assert counters.counts(db, table) == {1: 100}
    # A slow machine can only make this lower. With a duty cycle for each runner, it is over 0.4.
    assert db.value(BUSY_SHARE) < 0.35


def test_batches_that_outlast_a_turn_keep_to_the_duty_cycle(db):
    counters.create(db, rows=20)
    counters.record_batches(db, "t", seconds=1)
    db.execute("REVOKE SELECT ON pg_stat_activity FROM PUBLIC", role="postgres")
    db.ok("run", WORK, "--batch-size", 10, "--batch-timeout", "5s")
    assert db.value("SELECT extract(epoch FROM max(began) - min(ended)) FROM batches") > 2.9


@contextmanager
def saturated(db):
    """Keeps the stored duty cycle where a saturated server would put it."""
    connection, stopped = db.connect(), threading.Event()
    state = '{"share": 0.1, "load": 6, "normal": 6, "crowding": 0.25, "rest": 0}'

    def store():
        connection.execute(
            "INSERT INTO bgops.duty VALUES (true, %s, now(), now()) "
            "ON CONFLICT (is_only_row) DO UPDATE SET state = excluded.state, decided_at = now()",
            [state],
        )

    def keep():
        while not stopped.wait(0.05):
            store()

    store()
    thread = threading.Thread(target=keep)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def test_staging_waits_for_a_saturated_server_but_not_anew_in_every_slot(db):
    counters.create(db, rows=10)
    db.ok("enqueue", WORK, "--method", "list")
    with saturated(db):
        db.ok("schedule", "--for", "1s")
        assert counters.counts(db) == {0: 10}
        db.execute("""
            UPDATE bgops.background_operation_workers SET started_at = started_at - interval '15s';
            UPDATE bgops.samples SET taken_at = taken_at - interval '15s'""")
        db.ok("schedule", "--for", "5s")
    assert counters.counts(db) == {1: 10}


def test_a_parallel_operation_shows_the_duty_cycle_of_all_its_slots(db):
    counters.create(db, rows=20_000)
    db.execute("REVOKE SELECT ON pg_stat_activity FROM PUBLIC", role="postgres")
    db.start("run", WORK, "--batch-size", 10, "--parallel", 3)
    wait_until(lambda: db.value("SELECT count(*) FROM bgops.slots") == 3, "three slots")
    db.execute("UPDATE bgops.background_operation_workers SET duty_cycle = 1")
    assert wait_until(lambda: db.value(f"SELECT nullif(({DUTY}), 1)"), "a new figure") == 0.25


@pytest.mark.parametrize("role", ["app", "other"])
def test_a_session_that_only_sits_in_a_transaction_is_no_load(db, role):
    counters.create(db)
    db.start("run", WORK, "--batch-size", 1, "--sleep", "1h")
    slot = wait_until(lambda: db.value("SELECT id FROM bgops.slots"), "a slot")
    db.connect(role).execute("BEGIN; SELECT pg_current_xact_id()")
    assert db.value("SELECT bgops.slot_state(1, 1, %s) -> 'busy_sessions'", [slot]) == []
