"""An undo beside triggers is exact, or `--keep-undo` is refused before any row changes."""

import pytest

from tests.support import tenants, triggers
from tests.support.counters import ok
from tests.support.triggers import trigger
from tests.support.undoing import KEEP, TABLE, changes, rows, run, undo

DELETE, UPDATE = "DELETE FROM t WHERE id > 2", "UPDATE t SET n = n + 10 WHERE id > 2"
STOCK = "CREATE TABLE stock AS SELECT 100 AS n;"
HASH = "NEW.note := md5(NEW.note); RETURN NEW"


@pytest.mark.parametrize(
    ("statement", "setup"),
    [
        (DELETE, trigger("hash", "BEFORE INSERT ON t", HASH)),
        (
            UPDATE,
            trigger("clear", "BEFORE UPDATE ON t", "IF NEW.n > 14 THEN NEW.note = NULL; END IF; RETURN NEW"),
        ),
        (
            UPDATE,
            trigger(
                "whole",
                "BEFORE UPDATE ON t",
                "IF NEW.n > 14 THEN NEW := (NEW.id, NEW.n, ''); END IF; RETURN NEW",
            ),
        ),
        (f"{UPDATE}; {DELETE}", triggers.audit("t")),
    ],
)
def test_what_a_trigger_sets_in_the_row_is_put_right(db, statement, setup):
    db.execute(TABLE + setup)
    before = rows(db)
    assert undo(db, run(db, statement)) == []
    assert rows(db) == before


@pytest.mark.parametrize(
    ("statement", "setup"),
    [
        (DELETE, STOCK + trigger("guilty", "AFTER INSERT ON t", "UPDATE stock SET n = n - 1; RETURN NULL")),
        (DELETE, STOCK + trigger("guilty", "AFTER DELETE ON t", "DELETE FROM stock; RETURN NULL")),
        (
            DELETE,
            trigger(
                "guilty", "BEFORE DELETE ON t", "UPDATE t SET note = 'gone' WHERE id = OLD.id; RETURN NULL"
            ),
        ),
        (DELETE, trigger("guilty", "BEFORE INSERT OR UPDATE ON t", HASH)),
        (DELETE, "ALTER TABLE t DROP CONSTRAINT t_pkey;" + trigger("guilty", "BEFORE INSERT ON t", HASH)),
        (UPDATE, trigger("guilty", "BEFORE UPDATE ON t", "NEW.note := OLD.note || '+'; RETURN NEW")),
        (
            UPDATE,
            trigger(
                "guilty", "BEFORE UPDATE ON t", "IF NEW.n < OLD.n THEN NEW.note := ''; END IF; RETURN NEW"
            ),
        ),
    ],
)
def test_a_trigger_that_an_undo_cannot_make_up_for_is_named_and_can_be_allowed(db, statement, setup):
    db.execute(TABLE + setup + triggers.audit("t"))
    before, failed = rows(db), db.cli("run", statement, *KEEP)
    assert (failed.returncode, rows(db), db.rows("TABLE audit")) == (1, before, [])
    assert ("--allow undo-trigger=guilty" in failed.stderr, "audit_t" in failed.stderr) == (True, False)
    ok(db, "run", statement, *KEEP, "--allow", "undo-trigger=guilty")
    assert undo(db, 1) == []
    assert [row[:2] for row in rows(db)] == [row[:2] for row in before]


def test_an_edit_that_touches_the_row_is_no_conflict_and_is_kept(db):
    db.execute(f"{TABLE} ALTER TABLE t ADD touched timestamptz; {triggers.touch('t')}")
    db.execute(
        trigger("clear", "BEFORE UPDATE ON t", "IF NEW.n > 99 THEN NEW.note := NULL; END IF; RETURN NEW")
    )
    operation = run(db, UPDATE)
    assert set(changes(db, operation)[0]["after"]) == {"n", "touched"}
    db.execute("UPDATE t SET note = 'edited' WHERE id = 3")
    assert undo(db, operation) == []
    assert rows(db)[2][:3] == (3, 3, "edited")


def test_a_trigger_that_is_added_before_the_undo_stops_it_until_it_is_allowed(db):
    db.execute(TABLE + STOCK)
    operation = run(db, DELETE)
    db.execute(trigger("takes", "AFTER INSERT ON t", "UPDATE stock SET n = n - 1; RETURN NULL"))
    failed = db.cli("undo", operation)
    assert ("--allow undo-trigger=takes" in failed.stderr, rows(db, "stock")) == (True, [(100,)])
    assert undo(db, operation, "--allow", "undo-trigger=takes") == []


@pytest.mark.parametrize("tasks", [12, 2000], ids=["tried", "too large to try"])
def test_a_saved_child_replaces_the_one_that_a_trigger_makes(db, tasks):
    tenants.create(db, tasks=tasks)
    db.execute("""CREATE TABLE profiles (tenant int PRIMARY KEY REFERENCES tenants ON DELETE CASCADE, bio text);
                  INSERT INTO profiles VALUES (1, 'ours')""")
    db.execute(
        trigger("welcome", "AFTER INSERT ON tenants", "INSERT INTO profiles VALUES (NEW.id, ''); RETURN NULL")
    )
    before, failed = tenants.sizes(db), db.cli("run", tenants.DELETE, "--cascade", *KEEP)
    assert ("--allow undo-trigger=welcome" in failed.stderr, tenants.sizes(db)) == (True, before)
    assert undo(db, run(db, tenants.DELETE, "--cascade", "--allow", "undo-trigger=welcome")) == []
    assert (rows(db, "profiles"), tenants.sizes(db)) == ([(1, "ours")], before)


def test_a_time_that_a_trigger_cleared_is_restored(db):
    stamp = "IF NEW.n > 10 THEN NEW.done := NULL; ELSIF OLD.n > 10 THEN NEW.done := now(); END IF; RETURN NEW"
    db.execute(
        f"{TABLE} ALTER TABLE t ADD done date DEFAULT '2020-01-01';"
        + trigger("stamp", "BEFORE UPDATE ON t", stamp)
    )
    before = rows(db)
    assert undo(db, run(db, UPDATE)) == []
    assert rows(db) == before


@pytest.mark.parametrize(
    ("event", "body"),
    [
        ("BEFORE", "IF NEW.id < 5 THEN RETURN NEW; END IF; INSERT INTO other VALUES (NULL); RETURN NULL"),
        ("AFTER", "INSERT INTO other VALUES (NEW.id); RETURN NULL"),
    ],
)
def test_a_copy_whose_rows_a_trigger_sends_on_or_gives_children_is_refused(db, event, body):
    db.execute(f"{TABLE} CREATE TABLE u (id int PRIMARY KEY); CREATE TABLE other (id int REFERENCES u);")
    db.execute(trigger("extra", f"{event} INSERT ON u", body))
    result = db.cli("run", "INSERT INTO u SELECT id FROM t", *KEEP, "--batch-size", 2)
    assert ("--allow undo-trigger=extra" in result.stderr, rows(db, "u")) == (True, [])
