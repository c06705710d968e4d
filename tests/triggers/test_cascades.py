"""Triggers under `--cascade`, which deletes children before their parents."""

import pytest

from tests.support import tenants, triggers, undoing
from tests.support.counters import ok
from tests.support.oracle import refusal, run_and_compare
from tests.support.tenants import DELETE, ONE_LEFT, WHOLE, sizes
from tests.support.triggers import trigger

CASCADE = ("--cascade", "--batch-size", 5)
REFUND = "CREATE TABLE refunds (id int);" + trigger(
    "refund",
    "AFTER DELETE ON projects",
    "INSERT INTO refunds SELECT OLD.id FROM tenants WHERE id = OLD.tenant; RETURN NULL",
)
LEDGER = """
CREATE TABLE entries (id int PRIMARY KEY); INSERT INTO entries SELECT generate_series(1, 20);
CREATE TABLE postings (id int PRIMARY KEY, entry int REFERENCES entries ON DELETE CASCADE, amount int);
INSERT INTO postings SELECT 3 * i + k, i, (ARRAY[1, 2, -3])[k + 1] FROM generate_series(1, 20) i,
    generate_series(0, 2) k;
CREATE INDEX postings_entry ON postings (entry);
CREATE FUNCTION balanced() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF (SELECT sum(amount) FROM postings WHERE entry = coalesce(NEW.entry,
        OLD.entry)) <> 0 THEN RAISE 'unbalanced'; END IF;
    RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER balanced AFTER INSERT OR DELETE ON postings INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION balanced()"""


@pytest.mark.parametrize("tasks", [12, 2000], ids=["tried", "too large to try"])
def test_a_trigger_that_reads_a_table_above_it_is_refused_before_any_row_goes(db, tasks):
    tenants.create(db, tasks=tasks)
    db.execute(REFUND + triggers.audit("projects"))
    before, failed = sizes(db), db.cli("run", DELETE, "--cascade")
    assert (failed.returncode, sizes(db)) == (1, before)
    assert "--allow delete-trigger=refund" in failed.stderr
    assert db.cli("run", DELETE, "--cascade", "--allow", "delete-trigger=audit_projects").returncode == 1
    ok(db, "run", DELETE, "--cascade", "--allow", "delete-trigger=refund")
    assert sizes(db)[:2] == ONE_LEFT[:2]


def test_a_trigger_that_reads_it_only_for_some_rows_fails_their_batch(db):
    tenants.create(db)
    body = "IF OLD.id = 40 THEN PERFORM FROM tenants; END IF; RETURN NULL"
    db.execute(trigger("rarely", "AFTER DELETE ON tasks", body))
    assert "delete-trigger=rarely" in db.cli("run", DELETE, *CASCADE).stderr
    assert db.rows("SELECT FROM tasks WHERE id = 40") == [()]


def test_a_trigger_that_reads_it_only_on_insert_needs_no_flag(db):
    tenants.create(db)
    body = "IF TG_OP = 'INSERT' THEN PERFORM FROM projects; END IF; RETURN NULL"
    db.execute(trigger("checks", "AFTER INSERT OR DELETE ON tasks", body))
    run_and_compare(db, DELETE, *CASCADE)


def test_counters_touch_triggers_and_audit_triggers_need_no_flag(db):
    tenants.create(db)
    db.execute("ALTER TABLE projects ADD children int DEFAULT 12, ADD touched timestamptz")
    db.execute(
        triggers.counter("tasks", "project", "projects")
        + triggers.touch("projects")
        + triggers.audit("tasks")
    )
    run_and_compare(db, DELETE, *CASCADE)


def test_a_counter_that_its_parents_trigger_reads_is_refused(db):
    tenants.create(db)
    db.execute("ALTER TABLE projects ADD children int DEFAULT 12; CREATE TABLE totals AS SELECT 96 AS n")
    subtracts = trigger(
        "subtracts", "AFTER DELETE ON projects", "UPDATE totals SET n = n - OLD.children; RETURN NULL"
    )
    db.execute(triggers.counter("tasks", "project", "projects") + subtracts)
    assert ("count_tasks_project" in db.cli("run", DELETE, *CASCADE).stderr, sizes(db)) == (True, WHOLE)


def test_waiving_one_trigger_does_not_waive_another(db):
    tenants.create(db)
    tenants.trigger(db, "BEFORE DELETE", "tenants", "NULL", name="first")
    tenants.trigger(db, "BEFORE DELETE", "projects", "NULL", name="second")
    message = refusal(db, "run", DELETE, *CASCADE, "--allow", "delete-trigger=first")
    assert ("delete-trigger=second" in message, "trigger first" in message) == (True, False)
    run_and_compare(db, DELETE, *CASCADE, "--allow", "delete-trigger=first,delete-trigger=second")


def test_rows_that_must_balance_go_together_and_come_back_together(db):
    db.execute(LEDGER)
    before = undoing.rows(db, "postings")
    run_and_compare(db, "DELETE FROM entries WHERE id < 19", "--cascade", "--batch-size", 2, *undoing.KEEP)
    assert undoing.undo(db, 1, "--batch-size", 2) == []
    assert undoing.rows(db, "postings") == before
    db.execute("DROP INDEX postings_entry")
    assert "delete-trigger=balanced" in refusal(db, "run", "DELETE FROM entries WHERE id < 9", "--cascade")


@pytest.mark.parametrize(
    "body",
    [
        "INSERT INTO seen SELECT count(*) FROM seats WHERE tenant = OLD.tenant",
        "UPDATE tenants SET id = id WHERE id = OLD.tenant; IF FOUND THEN INSERT INTO seen VALUES (1); END IF",
    ],
)
def test_a_trigger_that_looks_beside_it_or_at_its_own_update_is_refused(db, body):
    tenants.create(db)
    db.execute(
        "CREATE TABLE seen (n int); CREATE TABLE seats (tenant int REFERENCES tenants ON DELETE CASCADE);"
    )
    db.execute(trigger("look", "AFTER DELETE ON projects", f"{body}; RETURN NULL"))
    assert "--allow delete-trigger=look" in db.cli("run", DELETE, *CASCADE).stderr
    assert sizes(db) == WHOLE
