"""A key that can never be done costs less and less, and batches that fail count toward the limits."""

import pytest

from tests.support import counters, wait_until
from tests.support.counters import counts, enqueue, field, ok

KEY = 987654
SLOW_KEY = f"""
    CREATE TABLE t (id int PRIMARY KEY, n int);
    INSERT INTO t VALUES (1, 0), ({KEY}, 0), ({KEY + 1}, 0);
    CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(60); RETURN NEW; END $$;
    CREATE TRIGGER dawdle BEFORE UPDATE ON t FOR EACH ROW WHEN (NEW.id = {KEY}) EXECUTE FUNCTION dawdle()"""
# This is measured between two times that the server recorded, so a slow test does not change it.
HELD_FOR = """
    SELECT extract(epoch FROM on_hold_until - (SELECT max(happened_at) FROM bgops.events))::float8
    FROM bgops.background_operation_workers"""
LET_TIME_PASS = """
    UPDATE bgops.background_operation_workers SET due_at = now(), on_hold_until = now();
    UPDATE bgops.background_operation_jobs SET retry_at = now() WHERE status = 2;
    UPDATE bgops.events SET happened_at = now()"""
LIMITED = """
    CREATE FUNCTION limit_rows() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF (SELECT count(*) FROM changed) > {most} THEN
            RAISE 'too many rows for one transaction' USING ERRCODE = '{sqlstate}';
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER limit_rows AFTER UPDATE ON t REFERENCING NEW TABLE AS changed EXECUTE FUNCTION limit_rows()"""


def schedule(db, *options):
    result = db.cli("schedule", *options)
    assert result.returncode == 0
    return result.stderr


@pytest.fixture
def hopeless(db):
    """Returns the log of the first try."""
    db.execute(SLOW_KEY)
    enqueue(db, "UPDATE t SET n = n + 1", "--batch-timeout", "150ms", "--batch-size", 1)
    return schedule(db)


def test_a_hopeless_key_is_named_with_its_cause_and_tried_less_and_less_often(db, hopeless):
    shown, log, waits = db.show(1), hopeless, []
    assert shown["waiting_kind"] == "deadline"
    assert f"id = {KEY} cannot be done within the 150ms batch timeout" in shown["waiting_for"]
    assert "the trigger dawdle" in shown["waiting_for"]
    for log_format in ("json", "text"):
        db.execute(LET_TIME_PASS)
        log += schedule(db, "--log-format", log_format)
        waits.append(db.value(HELD_FOR))
    assert waits[0] > 20
    assert waits[1] > 120
    assert counts(db) == {1: 2, 0: 1}
    assert "deadline" in log
    assert str(KEY) not in log


@pytest.mark.usefixtures("hopeless")
@pytest.mark.parametrize("command", [("resume", 1), ("tune", 1, "--batch-timeout", "400ms")])
def test_a_person_ends_the_back_off(db, command):
    db.execute("""
        UPDATE bgops.background_operation_workers
        SET due_at = now() + interval '1h', on_hold_until = now() + interval '1h', setbacks = 5;
        UPDATE bgops.background_operation_jobs SET retry_at = now() + interval '1h', attempts = 5 WHERE status = 2;
        DROP TRIGGER dawdle ON t""")
    ok(db, *command)
    assert db.value("SELECT setbacks FROM bgops.background_operation_workers") == 0
    schedule(db)
    assert (field(db, 1, "status"), counts(db)) == ("finished", {1: 3})


def test_when_every_key_is_hopeless_the_operation_backs_off_and_logs_no_key(db):
    db.execute(SLOW_KEY.replace(f"WHEN (NEW.id = {KEY})", ""))
    db.execute(f"DELETE FROM t; INSERT INTO t SELECT generate_series({KEY}, {KEY + 9}), 0")
    enqueue(db, "UPDATE t SET n = n + 1", "--batch-timeout", "100ms", "--batch-size", 1)
    log = schedule(db)
    db.execute(LET_TIME_PASS)
    log += schedule(db)
    assert db.value(HELD_FOR) > 20
    assert str(KEY)[:4] in db.show(1)["waiting_for"]
    assert "deadline" in log
    assert [key for key in range(KEY, KEY + 10) if str(key) in log] == []


@pytest.mark.parametrize("limit", [("--sleep", "1h"), ("--rate", 0.001)])
def test_a_failed_batch_counts_toward_the_limits(db, limit):
    db.execute(SLOW_KEY)
    enqueue(db, f"UPDATE t SET n = n + 1 WHERE id >= {KEY}", "--batch-timeout", "100ms", *limit)
    db.start("schedule")
    is_charged = "SELECT paced_until > now() + interval '10 minutes' FROM bgops.background_operation_workers"
    wait_until(lambda: db.value(is_charged), "the failed batch to be charged")
    assert (field(db, 1, "batches"), counts(db)) == (0, {0: 3})


@pytest.mark.parametrize("sqlstate", ["53400", "53200"])
@pytest.mark.parametrize("size", [(), ("--batch-size", 100)])
def test_a_batch_that_exceeds_a_limit_of_the_server_is_tried_smaller(db, sqlstate, size):
    statement = counters.create(db, rows=200)
    db.execute(LIMITED.format(most=30, sqlstate=sqlstate))
    enqueue(db, statement, *size)
    schedule(db, "--for", "20s")
    assert counts(db) == {1: 200}
