"""A refresh's writes end before the application can lose a deadlock to them, and still get done."""

import pytest

from tests.support import Database, wait_until
from tests.support.reconciling import (
    AT_GATE,
    CLOSE_GATE,
    EXPECTED,
    GATED,
    OPEN_GATE,
    declare,
    fill,
    reconcile,
    refreshes,
    schedule,
    set_deadlock_timeout,
    wrong_rows,
)

AT_ONCE = "CREATE TRIGGER slow AFTER UPDATE ON access FOR EACH ROW EXECUTE FUNCTION slow()"
DEFERRED = """
    CREATE CONSTRAINT TRIGGER slow AFTER UPDATE ON access INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION slow()"""
BLOCKED_BY = "SELECT count(*) FROM pg_locks WHERE NOT granted AND %s = ANY (pg_blocking_pids(pid))"
both_triggers = pytest.mark.parametrize("trigger", [AT_ONCE, DEFERRED], ids=["at once", "deferred"])


def on_update(db: Database, body: str, trigger: str = AT_ONCE) -> None:
    db.execute(f"""
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
            AS $$ BEGIN {body}; RETURN NULL; END $$;
        {trigger}""")


@both_triggers
def test_the_application_does_not_lose_a_deadlock_to_slow_writes(db, trigger):
    fill(db)
    db.execute("UPDATE members SET level = 40 WHERE (user_id, project_id) = (10, 1)")
    on_update(db, "PERFORM FROM users WHERE id = 10 FOR UPDATE", trigger)
    # The refresh does not look for the deadlock itself, as if it had only just begun to wait.
    db.execute("ALTER FUNCTION slow SECURITY DEFINER SET deadlock_timeout = '1h'", role="postgres")
    db.execute("ALTER FUNCTION slow OWNER TO postgres", role="postgres")
    declare(db).mark(db.connect(), {"user_id": 10})
    application = db.connect(autocommit=False)
    application.execute("SELECT FROM users WHERE id = 10 FOR UPDATE")
    db.start("schedule", "--loop")
    wait_until(lambda: db.value(BLOCKED_BY, [application.info.backend_pid]), "the refresh to hold its row")
    application.execute("SELECT FROM access WHERE user_id = 10 FOR UPDATE")
    application.commit()
    wait_until(lambda: not wrong_rows(db), "the refresh")


@both_triggers
def test_writes_that_miss_the_deadline_are_done_in_smaller_parts(db, trigger):
    fill(db, users=20)
    db.execute("UPDATE members SET level = 40")
    on_update(db, "PERFORM pg_sleep(0.02)", trigger)
    declare(db).mark(db.connect(), {})
    written = refreshes(schedule(db))
    assert (sum(written), wrong_rows(db)) == (40, [])
    assert max(written) <= 10
    assert db.value("SELECT rows_written FROM bgops.reconcilers") == 40


def test_the_comparison_may_take_longer_than_the_deadline(db):
    fill(db)
    db.execute("UPDATE members SET level = 40")
    declare(db, f"SELECT rows.* FROM ({EXPECTED}) rows, pg_sleep(0.6)").mark(db.connect(), {})
    assert refreshes(schedule(db)) == [20]


def test_parts_are_compared_again_so_that_a_later_answer_stays(db):
    fill(db, users=20)
    on_update(db, "PERFORM pg_sleep(0.02)")
    access, conn = declare(db, GATED), db.connect()
    conn.execute(f"{CLOSE_GATE}; UPDATE members SET level = 40")
    access.mark(conn, {})
    runner = db.start("schedule")
    wait_until(lambda: db.value(AT_GATE), "the old answer to be read")
    conn.execute("UPDATE members SET level = 5 WHERE user_id = 200")
    access.mark(conn, {"user_id": 200})
    conn.execute(OPEN_GATE)
    assert (runner.wait(30), wrong_rows(db)) == (0, [])


def test_one_row_that_is_too_slow_is_reported_and_the_rest_is_written(db):
    set_deadlock_timeout(db, "400ms")
    fill(db, users=2)
    db.execute("UPDATE members SET level = 40")
    on_update(db, "PERFORM pg_sleep(60) WHERE (NEW.user_id, NEW.project_id) = (10, 2)")
    declare(db).mark(db.connect(), {})
    db.start("schedule", "--loop")
    error = wait_until(lambda: db.value("SELECT max(error) FROM bgops.marks"), "the failure")
    assert "one row of access cannot be written within 200ms" in error
    assert {row[:2] for row in wrong_rows(db)} == {(10, 2)}


def test_every_sweep_that_found_a_scope_waits_for_its_parts(db):
    fill(db, users=20)
    db.execute("UPDATE members SET level = 40")
    on_update(db, "PERFORM pg_sleep(0.02); ASSERT NEW.user_id <> 200")
    declare(db)
    conn = db.connect()
    conn.execute("SELECT pg_advisory_lock(hashtextextended('bgops.reconciler:access', 0))")
    first = reconcile(db)
    schedule(db)
    # A second sweep's mark of the same scope.
    conn.execute(f"""
        INSERT INTO bgops.marks (target, is_background, key, scope, operation_id)
        SELECT target, true, key, scope, {first + 1} FROM bgops.marks;
        SELECT pg_advisory_unlock_all()""")
    schedule(db)
    assert db.rows("SELECT DISTINCT operation_id FROM bgops.marks ORDER BY 1") == [(first,), (first + 1,)]
    assert db.show(first)["status"] == "held"


def test_values_are_written_exactly_whatever_the_runners_output_settings(db):
    db.execute(f"""
        ALTER DATABASE {db.name} SET extra_float_digits = -3;
        CREATE DOMAIN short AS varchar(5) NOT NULL;
        CREATE TABLE derived (id short PRIMARY KEY, third float8, list int[])""")
    expected = "SELECT 'a' AS id, 1 / 3::float8 AS third, '[2:3]={1,2}'::int[] AS list"
    declare(db, expected, table="derived", key="id", sweep=None).mark(db.connect(), {})
    assert refreshes(schedule(db)) == [1]
    assert wrong_rows(db, expected, "derived") == []


def test_a_difference_of_very_wide_rows_is_split_by_its_size(db):
    set_deadlock_timeout(db, "4s")
    db.execute("CREATE TABLE derived (id int PRIMARY KEY, body text)")
    expected = "SELECT id, repeat('x', 1000000) AS body FROM generate_series(1, 70) AS id"
    declare(db, expected, table="derived", key="id", sweep=None).mark(db.connect(), {})
    written = refreshes(schedule(db))
    assert (written[0], sum(written)) == (0, 70)


def test_the_writes_find_their_rows_in_a_large_table_by_its_index(db):
    fill(db, users=10_000)
    db.execute("UPDATE members SET level = 40 WHERE user_id = 10; ANALYZE")
    on_update(db, "PERFORM setval('scans', pg_stat_get_xact_numscans('access'::regclass) + 1)")
    db.execute("CREATE SEQUENCE scans")
    declare(db).mark(db.connect(), {"user_id": 10})
    db.ok("schedule")
    assert db.rows("SELECT is_called, last_value - 1 FROM scans") == [(True, 0)]
