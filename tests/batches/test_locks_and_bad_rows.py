"""Locks, deadlines, rights and bad rows: the application wins, and no row is dropped or done twice."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until

WORK = "UPDATE t SET n = n + 1"
CONVERT = "UPDATE t SET n = n + 100 / raw::int"


@pytest.fixture
def db(db):
    db.execute("""
        CREATE TABLE parents AS SELECT 1 AS id;
        ALTER TABLE parents ADD PRIMARY KEY (id);
        CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0 CHECK (n >= 0), raw text DEFAULT '100', parent int);
        INSERT INTO t SELECT generate_series(1, 300);
        ANALYZE t""")
    return db


def holding(db, statement):
    connection = db.connect(autocommit=False)
    connection.execute(statement)
    return connection


def not_done_once(db):
    return [id_ for (id_,) in db.rows("SELECT id FROM t WHERE n <> 1 ORDER BY id")]


def until_held(db, *arguments):
    """Returns what the operation then waits for."""
    assert db.cli("enqueue", *arguments).returncode == 0
    return waits_for(db)


def waits_for(db):
    runner = db.start("schedule", "--loop")
    reason = wait_until(
        lambda: db.value("SELECT waiting_for FROM bgops.operations WHERE status = 'held'"), "a hold"
    )
    runner.terminate()
    assert runner.wait(30) == 0
    return reason


def finish(db):
    result = db.cli("finalize", 1)
    assert result.returncode == 0, result.stderr
    assert not_done_once(db) == []
    assert (db.show(1)["rows_changed"], db.show(1)["bad_keys"]) == (300, [])


@pytest.mark.parametrize(
    "options", [[], ["--parallel", 3], ["--lock-timeout", "off", "--batch-timeout", "300ms"]]
)
def test_a_locked_row_delays_only_itself_and_sees_the_applications_write(db, options):
    application = holding(db, "UPDATE t SET raw = '50' WHERE id = 70")
    assert "a row lock" in until_held(db, CONVERT, *options)
    assert not_done_once(db) == [70]
    application.commit()
    assert db.cli("finalize", 1).returncode == 0
    assert db.rows("SELECT id, n FROM t WHERE n <> 1") == [(70, 2)]


def test_a_locked_parent_row_holds_instead_of_splitting_off_every_key(db):
    db.execute("ALTER TABLE t ADD FOREIGN KEY (parent) REFERENCES parents")
    application = holding(db, "SELECT FROM parents FOR UPDATE")
    assert "a row that it needs" in until_held(db, f"{WORK}, parent = 1", "--lock-timeout", "10ms")
    assert db.value("SELECT count(*) FROM bgops.background_operation_jobs") < 100
    application.commit()
    finish(db)


@pytest.mark.parametrize("mode", ["SHARE", "ACCESS EXCLUSIVE"])
def test_a_locked_table_holds_and_splits_nothing(db, mode):
    db.cli("enqueue", WORK)
    application = holding(db, f"LOCK t IN {mode} MODE")
    assert "a table lock" in waits_for(db)
    assert db.value("SELECT count(*) FROM bgops.background_operation_jobs") == 1
    application.commit()
    finish(db)


def test_the_application_survives_what_would_be_a_deadlock(db):
    # The server's check comes late enough, and so the batch's deadline, for a loaded machine to close the cycle.
    db.cluster.execute(f"ALTER DATABASE {db.name} SET deadlock_timeout = '3s'")
    db.execute("""CREATE FUNCTION gate(id int) RETURNS int LANGUAGE sql
                  AS 'SELECT pg_advisory_xact_lock_shared(1) WHERE id = 2; SELECT 1'""")
    application, gate = holding(db, "UPDATE t SET raw = 'mine' WHERE id = 3"), db.connect()
    gate.execute("SELECT pg_advisory_lock(1)")
    runner = db.start("run", "UPDATE t SET n = n + gate(id)", "--lock-timeout", "off")

    def waits_on(blocker):
        blocked = "SELECT pid FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
        return wait_until(lambda: db.value(blocked, [blocker]), f"a backend to wait on {blocker}")

    batch = waits_on(gate.info.backend_pid)
    with ThreadPoolExecutor() as pool:
        # It waits first, so its deadlock check would be the first to fire, and it would be the victim.
        write = pool.submit(application.execute, "UPDATE t SET raw = 'mine' WHERE id = 1")
        try:
            assert waits_on(batch) == application.info.backend_pid
        finally:
            gate.close()
        assert waits_on(application.info.backend_pid) == batch
        assert write.result().rowcount == 1
    application.commit()
    assert runner.wait(30) == 0
    assert (not_done_once(db), db.value("SELECT count(*) FROM t WHERE raw = 'mine'")) == ([], 2)


def test_a_deferred_constraint_is_narrowed_to_its_row(db):
    db.execute("ALTER TABLE t ADD FOREIGN KEY (parent) REFERENCES parents DEFERRABLE INITIALLY DEFERRED")
    assert db.cli("run", f"{WORK}, parent = 1 + (id = 150)::int", "--skip-errors", 1).returncode == 1
    assert [(row["key"], row["sqlstate"]) for row in db.show(1)["bad_rows"]] == [(["150"], "23503")]
    assert not_done_once(db) == [150]


@pytest.mark.parametrize(
    "trigger",
    ["TRIGGER slow AFTER UPDATE ON t", "CONSTRAINT TRIGGER slow AFTER UPDATE ON t INITIALLY DEFERRED"],
    ids=["at once", "deferred"],
)
def test_a_slow_row_is_cut_off_at_the_deadline_and_waits_alone(db, trigger):
    db.execute(f"""
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
        CREATE {trigger} FOR EACH ROW WHEN (NEW.id = 70) EXECUTE FUNCTION dawdle()""")
    assert "id = 70 cannot be done within the 300ms batch timeout" in until_held(
        db, WORK, "--batch-timeout", "300ms"
    )
    assert not_done_once(db) == [70]
    db.execute("DROP TRIGGER slow ON t")
    assert db.cli("tune", 1, "--batch-timeout", "900ms").returncode == 0
    finish(db)


def test_missing_rights_hold_until_they_are_granted(db):
    db.cli("enqueue", WORK)
    db.execute("REVOKE UPDATE ON t FROM app")
    assert "permission denied for table t" in waits_for(db)
    db.execute("GRANT UPDATE ON t TO app")
    finish(db)


def spoil(db):
    db.execute("""UPDATE t SET raw = bad FROM (VALUES (1, 'n/a'), (150, '0'), (151, '-1'), (300, '')) v (key, bad)
                  WHERE id = key""")


def test_a_bad_row_stops_the_operation_exactly_there(db):
    db.execute("UPDATE t SET raw = '0' WHERE id IN (150, 200)")
    result = db.cli("run", CONVERT)
    assert result.returncode == 1
    assert "id = 150: division by zero (SQLSTATE 22012)" in result.stderr
    assert (db.show(1)["status"], db.show(1)["bad_keys"]) == ("failed", [["150"]])
    assert not_done_once(db) == list(range(150, 301))
    db.execute("UPDATE t SET raw = '100'")
    assert db.cli("retry", 1).returncode == 0
    finish(db)


@pytest.mark.parametrize("parallel", [1, 3])
def test_skipped_rows_are_named_and_a_retry_works_only_those(db, parallel):
    spoil(db)
    result = db.cli("run", CONVERT, "--skip-errors", 4, "--parallel", parallel)
    assert (result.returncode, "the rest is done, with 4 bad rows" in result.stderr) == (1, True)
    expected = {"1": "22P02", "150": "22012", "151": "23514", "300": "22P02"}
    assert {row["key"][0]: row["sqlstate"] for row in db.show(1)["bad_rows"]} == expected
    lines = [line.split()[:2] for line in db.cli("show", 1).stdout.splitlines()]
    assert [pair for pair in map(list, expected.items()) if pair not in lines] == []
    assert not_done_once(db) == [1, 150, 151, 300]

    db.execute("UPDATE t SET raw = '100' WHERE id <> 151")
    db.cli("retry", 1)
    assert db.cli("finalize", 1).returncode == 1
    assert (db.show(1)["bad_keys"], not_done_once(db)) == ([["151"]], [151])
    db.execute("UPDATE t SET raw = '100'")
    db.cli("retry", 1)
    finish(db)


def test_one_bad_row_more_than_may_be_skipped_stops_the_operation(db):
    spoil(db)
    assert db.cli("run", CONVERT, "--skip-errors", 2).returncode == 1
    assert db.show(1)["bad_keys"] == [["1"], ["150"], ["151"]]
    assert not_done_once(db) == [1, *range(150, 301)]


def test_a_runners_log_has_no_bad_rows_values(db):
    db.execute("UPDATE t SET raw = 'private' WHERE id = 5")
    db.cli("enqueue", CONVERT)
    result = db.cli("schedule")
    assert (result.returncode, "22P02" in result.stderr, "private" in result.stderr) == (0, True, False)
    assert "private" in db.show(1)["error"]


def test_a_dropped_column_fails_the_operation_and_blames_no_row(db):
    db.cli("enqueue", CONVERT, "--skip-errors", "off")
    db.execute("ALTER TABLE t DROP raw")
    assert db.cli("finalize", 1).returncode == 1
    shown = db.show(1)
    assert (shown["status"], shown["bad_keys"], shown["rows_examined"]) == ("failed", [], 0)
    assert 'column "raw" does not exist' in shown["error"]
    db.execute("ALTER TABLE t ADD raw text DEFAULT '100'")
    db.cli("retry", 1)
    finish(db)
