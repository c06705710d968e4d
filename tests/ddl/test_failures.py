"""A file waits without being in the way, fails without leaving anything, and goes on from where it stopped."""

import json

import pytest

from tests.support import files, wait_until
from tests.support.counters import field, ok

# A build waits here for as long as the test holds the advisory lock.
GATE = """CREATE FUNCTION gate(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1; END'"""
AT_THE_GATE = (
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
)


@pytest.mark.parametrize(
    ("text", "row", "mend"),
    [
        ("CREATE UNIQUE INDEX ON customers (email)", "(email) = (c1)", "UPDATE customers SET email = id"),
        ("ALTER TABLE invoices ALTER state SET NOT NULL", "(id) = (8)", "UPDATE invoices SET state = ''"),
        (
            "ALTER TABLE invoices ADD FOREIGN KEY (customer) REFERENCES customers",
            "(id) = (8)",
            "UPDATE invoices SET customer = 1",
        ),
    ],
    ids=["index", "not null", "foreign key"],
)
def test_a_failed_step_names_a_row_and_leaves_nothing(db, text, row, mend):
    spoil = (
        "UPDATE customers SET email = 'c1' WHERE id = 2; UPDATE invoices SET state = NULL, "
        "customer = 0 WHERE id = 8"
    )
    reference = files.prepare(db, spoil)
    failed = db.cli("run", text, *files.ONLINE)
    assert (failed.returncode, row in failed.stderr) == (1, True), failed.stderr
    files.require_same(db, reference, "")
    db.execute(mend)
    ok(db, "run", text)
    files.require_same(db, reference, f"{mend}; {text}")


def test_a_corrected_file_goes_on_unless_what_differs_is_done(db):
    reference = files.prepare(db)
    text = (
        "ALTER TABLE invoices ADD n int; UPDATE invoices SET amount = amount + {}; "
        "ALTER TABLE invoices ADD CHECK (amount > {})"
    )
    assert db.cli("run", text.format(1, 9), *files.ONLINE).returncode == 1
    refusal = db.cli("run", text.format(2, 1), *files.ONLINE)
    assert (refusal.returncode, "has changed rows" in refusal.stderr) == (2, True)
    ok(db, "run", text.format(1, 1), *files.ONLINE)
    files.require_same(db, reference, text.format(1, 1))


def test_a_file_on_small_tables_fails_whole(db):
    reference = files.prepare(db)
    text = "ALTER TABLE tiers ADD n int; UPDATE tiers SET n = 1; ALTER TABLE tiers ADD UNIQUE (n)"
    assert db.cli("run", text).returncode == 1
    files.require_same(db, reference, "")


def test_it_waits_for_a_long_reader_without_keeping_writers_out(db):
    files.prepare(db)
    with db.connect(autocommit=False) as reader:
        reader.execute("SELECT FROM invoices")
        run = db.start("run", "ALTER TABLE invoices ADD note text")
        wait_until(
            lambda: f"process {reader.info.backend_pid}" in (field(db, 1, "waiting_for") or ""), "the hold"
        )
        db.execute("SET lock_timeout = '10s'; UPDATE invoices SET amount = 1")
    assert run.wait(30) == 0


def test_a_statement_that_misses_the_deadline_names_the_way_out(db):
    reference = files.prepare(db)
    text = "ALTER TABLE invoices ADD n int; DO 'BEGIN LOCK invoices; PERFORM pg_sleep(0.4); END'"
    failed = db.cli("run", text, "--batch-timeout", "200ms")
    assert (failed.returncode, "--allow blocking" in failed.stderr) == (1, True), failed.stderr
    ok(db, "run", text, "--allow", "blocking")
    files.require_same(db, reference, text)


@pytest.mark.parametrize("ending", ["kill", "pause", "cancel"])
def test_an_index_build_shows_its_progress_blocks_no_writer_and_can_be_interrupted(db, ending):
    reference, text = files.prepare(db, GATE), "CREATE INDEX ON invoices (gate(id))"
    with db.connect() as gate:
        gate.execute("SELECT pg_advisory_lock(1)")
        run = db.start("run", text, *files.ONLINE)
        builder = wait_until(lambda: db.value(AT_THE_GATE), "the build")
        assert "building an index: building index" in field(db, 1, "waiting_for")
        db.execute("SET lock_timeout = '10s'; LOCK invoices IN ROW EXCLUSIVE MODE")
        if ending == "kill":
            run.kill()
            db.execute("SELECT pg_terminate_backend(%s)", [builder])
            db.execute("DELETE FROM bgops.slots")
        else:
            ok(db, ending, 1)
            assert run.wait(30) == 1
    if ending != "cancel":
        db.cli("resume", 1)
        ok(db, "run", text)
    files.require_same(db, reference, "" if ending == "cancel" else text)


def test_a_closed_window_holds_a_build_before_it_starts(db):
    files.prepare(db)
    window = db.value(
        "SELECT to_char(t + '2h', 'HH24:MI-') || to_char(t + '3h', 'HH24:MI') FROM timezone('UTC', now()) t"
    )
    ok(db, "enqueue", "CREATE INDEX ON invoices (state)", *files.ONLINE, "--window", window)
    ok(db, "schedule")
    assert db.show(1)["waiting_kind"] == "window"
    assert db.value("SELECT count(*) FROM pg_index WHERE indrelid = 'invoices'::regclass") == 1


@pytest.mark.parametrize(("stalls", "code", "says"), [(1, 2, "nope"), (2, 0, "not checked from line 1")])
def test_a_rehearsal_that_stalls_is_tried_once_more(db, stalls, code, says):
    db.execute(f"""CREATE TABLE few AS SELECT 1 AS n; CREATE SEQUENCE calls;
        CREATE FUNCTION stall() RETURNS bool LANGUAGE sql
        AS 'SELECT true FROM pg_sleep(CASE WHEN nextval(''calls'') <= {stalls} THEN 60 ELSE 0 END)'""")
    done = db.cli("enqueue", "ALTER TABLE few ADD CHECK (stall());\nCREATE VIEW v AS SELECT nope FROM few")
    assert (done.returncode, says in done.stderr) == (code, True), done.stderr


@pytest.mark.parametrize(("options", "says"), [((), "line 2 may change rows"), (files.ONLINE, "--canary")])
def test_a_dry_run_does_not_call_rows_unchanged_that_it_has_not_tried(db, options, says):
    files.prepare(db)
    text = "ALTER TABLE customers ADD n int;\nUPDATE customers SET n = 1 / (id % 2)"
    found = json.loads(ok(db, "run", text, "--dry-run", "--json", *options))
    (note,) = found["not_estimated"]
    assert (found["estimated_rows_changed"], says in note) == (None, True), note


def test_a_plan_refuses_a_column_that_is_there_already(db):
    files.prepare(db)
    done = db.cli("plan", "ALTER TABLE customers ADD email int")
    assert (done.returncode, "already exists" in done.stderr) == (2, True)


@pytest.mark.parametrize("copy", ["CREATE TABLE email (e text); INSERT INTO email", "CREATE TABLE email AS"])
def test_a_column_named_as_the_copys_table_is_not_taken_for_the_whole_row(db, copy):
    files.prepare(db, "ALTER TABLE customers ADD unrelated int")
    ok(db, "plan", f"{copy} SELECT email FROM customers; ALTER TABLE customers DROP unrelated", *files.ONLINE)


def test_a_line_that_later_ones_need_is_not_to_be_moved(db):
    files.prepare(db, "CREATE TYPE mood AS ENUM ('a')")
    text = "ALTER TYPE mood RENAME TO old; CREATE TYPE mood AS ENUM ('b'); CREATE INDEX ON customers (email)"
    assert "give the new mood another name" in ok(db, "plan", text, *files.ONLINE)
