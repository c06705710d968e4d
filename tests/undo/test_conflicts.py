"""An undo must never write over what the application has done since, or attach a row to a stranger."""

import pytest

from tests.support import counters, wait_until
from tests.support.methods import METHODS
from tests.support.undoing import FAMILY, KEEP, TABLE, changes, rows, run, undo

COPY = f"{TABLE} CREATE TABLE copy (LIKE t INCLUDING ALL);"


@pytest.mark.parametrize("method", METHODS)
def test_the_saved_value_is_the_one_that_was_overwritten_while_the_batch_waited(db, method):
    db.execute(TABLE)
    with db.connect(autocommit=False) as application:
        application.execute("UPDATE t SET n = 50 WHERE id = 3")
        command = db.start("run", "UPDATE t SET n = n + 100", *KEEP, "--method", method, *counters.PATIENT)
        counters.await_blocked_batch(db)
    assert command.wait(30) == 0, command.stderr_text
    assert [(c["before"], c["after"]) for c in changes(db, 1) if c["key"] == ["3"]] == [
        ({"n": "50"}, {"n": "150"})
    ]
    assert undo(db, 1) == []
    assert [n for _, n, _ in rows(db)] == [1, 2, 50, 4, 5, 6]


@pytest.mark.parametrize(
    ("statement", "write", "table", "left"),
    [
        ("UPDATE t SET n = 0", "UPDATE t SET n = 50 WHERE id = 3", "t", (3, 50, "note 3")),
        (
            "INSERT INTO copy SELECT * FROM t",
            "UPDATE copy SET n = 50 WHERE id = 3",
            "copy",
            (3, 50, "note 3"),
        ),
        ("INSERT INTO copy SELECT * FROM t", "INSERT INTO child VALUES (3)", "copy", (3, 3, "note 3")),
        ("DELETE FROM t WHERE id IS NOT NULL", "INSERT INTO t VALUES (3, 50)", "t", (3, 50, None)),
    ],
)
def test_a_write_that_commits_while_the_undo_waits_is_a_conflict(db, statement, write, table, left):
    db.execute(f"{COPY} CREATE TABLE child (id int REFERENCES copy ON DELETE CASCADE)")
    operation = run(db, statement)
    with db.connect(autocommit=False) as application:
        application.execute(write)
        command = db.start("undo", operation, *counters.PATIENT)
        counters.await_blocked_batch(db)
    assert command.wait(30) == 1, command.stderr_text
    assert db.show(2)["bad_keys"] == [["3"]]
    assert left in rows(db, table)


def test_edited_and_deleted_rows_are_conflicts_until_they_are_put_right_or_forced(db):
    db.execute(f"{TABLE} ALTER TABLE t ADD other int")
    operation = run(db, "UPDATE t SET n = 0, note = NULL")
    db.execute(
        "UPDATE t SET n = 50 WHERE id IN (1, 2); DELETE FROM t WHERE id = 3; UPDATE t SET other = 7 WHERE id = 4"
    )
    assert undo(db, operation, "--batch-size", 2) == ["t 1", "t 2", "t 3"]
    assert rows(db)[:3] == [(1, 50, None, None), (2, 50, None, None), (4, 4, "note 4", 7)]
    db.execute("UPDATE t SET n = 0 WHERE id = 1; UPDATE t SET n = 0, note = NULL WHERE id = 5")
    assert undo(db, operation) == ["t 2", "t 3"]
    assert undo(db, operation, "--force") == ["t 3"]
    assert [row[:2] for row in rows(db)] == [(1, 1), (2, 2), (4, 4), (5, 0), (6, 6)]


def test_an_inserted_row_stays_if_it_was_edited_and_even_by_force_if_it_has_a_child(db):
    db.execute(f"{COPY} CREATE TABLE child (id int REFERENCES copy ON DELETE CASCADE)")
    operation = run(db, "INSERT INTO copy SELECT * FROM t")
    db.execute(
        "UPDATE copy SET note = NULL WHERE id = 1; INSERT INTO child VALUES (2); DELETE FROM copy WHERE id = 3;"
        "ALTER TABLE copy ADD later text, ADD filled int DEFAULT 1; UPDATE copy SET later = 'new' WHERE id = 4"
    )
    assert undo(db, operation) == ["copy 1", "copy 2", "copy 3", "copy 4"]
    assert undo(db, operation, "--force") == ["copy 2"]
    assert (len(rows(db, "copy")), rows(db, "child")) == (1, [(2,)])


def test_an_update_is_not_undone_if_that_would_cascade(db):
    db.execute(f"{TABLE} ALTER TABLE t ADD UNIQUE (n)")
    operation = run(db, "UPDATE t SET n = -n")
    db.execute("CREATE TABLE child (n int REFERENCES t (n) ON UPDATE CASCADE); INSERT INTO child VALUES (-2)")
    assert undo(db, operation, "--force") == ["t 2"]
    assert rows(db, "child") == [(-2,)]


def test_the_children_of_a_conflict_do_not_attach_to_the_stranger_that_has_its_key(db):
    db.execute(FAMILY)
    tables = ("t", "child", "grandchild", "mention")
    before = [rows(db, table) for table in tables]
    operation = run(db, "DELETE FROM t WHERE id < 4", "--cascade", "--batch-size", 2)
    db.execute("INSERT INTO t VALUES (2, 0, 'stranger')")
    for options in ((), ("--force",)):
        assert undo(db, operation, *options) == ["child 2", "grandchild 2", "mention 2", "t 2"]
    assert db.rows("SELECT FROM child WHERE t_id = 2 UNION ALL SELECT FROM mention WHERE t_id = 2") == []
    db.execute("DELETE FROM t WHERE id = 2")
    assert undo(db, operation) == []
    assert [rows(db, table) for table in tables] == before


@pytest.mark.parametrize(
    ("parent", "child"), [("numeric(6, 2)", "int"), ("char(5)", "varchar"), ("timestamp", "date")]
)
def test_a_child_that_prints_its_parents_key_differently_does_not_attach_to_a_stranger(db, parent, child):
    key = "'2020-01-01'" if child == "date" else "'1'"
    db.execute(
        f"CREATE TABLE t (id {parent} PRIMARY KEY); INSERT INTO t VALUES ({key});"
        f"CREATE TABLE child (id int PRIMARY KEY, t_id {child} REFERENCES t); INSERT INTO child VALUES (1, {key})"
    )
    operation = run(db, "DELETE FROM child WHERE id IS NOT NULL; DELETE FROM t WHERE id IS NOT NULL")
    db.execute(f"INSERT INTO t VALUES ({key})")
    assert len(undo(db, operation)) == 2
    assert rows(db, "child") == []


def test_a_conflict_in_a_tree_keeps_only_its_own_branch_out(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES t ON DELETE CASCADE);"
        "INSERT INTO t SELECT i, nullif(i / 2, 0) FROM generate_series(1, 7) i"
    )
    operation = run(db, "DELETE FROM t WHERE id = 1", "--cascade")
    db.execute("INSERT INTO t VALUES (2)")
    assert undo(db, operation) == ["t 2", "t 4", "t 5"]
    assert rows(db) == [(1, None), (2, None), (3, 1), (6, 3), (7, 3)]


@pytest.mark.parametrize(
    ("last_step", "write", "repair"),
    [
        ("UPDATE t SET n = 20", "UPDATE t SET n = 10 WHERE id = 3", "UPDATE t SET n = 20 WHERE id = 3"),
        (
            "DELETE FROM t WHERE id IS NOT NULL",
            "INSERT INTO t VALUES (3, 10, 'stranger')",
            "DELETE FROM t WHERE id = 3",
        ),
    ],
)
def test_a_conflict_keeps_earlier_steps_off_its_row(db, last_step, write, repair):
    db.execute(TABLE)
    before = rows(db)
    operation = run(db, f"UPDATE t SET n = 10; {last_step}")
    db.execute(write)
    assert undo(db, operation) == ["t 3", "t 3"]
    assert [n for _, n, _ in rows(db)] == [1, 2, 10, 4, 5, 6]
    db.execute(repair)
    assert undo(db, operation) == []
    assert rows(db) == before


@pytest.mark.parametrize(
    "obstacle",
    [
        "ALTER TABLE t ADD CHECK (n <> 3)",
        "CREATE UNIQUE INDEX ON t (abs(n)) WHERE n <> 0; INSERT INTO t VALUES (9, -3)",
        "ALTER TABLE t ADD EXCLUDE (n WITH =) WHERE (n <> 0) INITIALLY DEFERRED; INSERT INTO t VALUES (9, 3)",
        (
            "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
            "CREATE TRIGGER f BEFORE INSERT OR UPDATE ON t FOR EACH ROW WHEN (NEW.n = 3) EXECUTE FUNCTION f()"
        ),
    ],
    ids=["check", "unique", "deferred", "trigger"],
)
def test_a_row_that_a_constraint_or_trigger_keeps_out_is_a_conflict(db, obstacle):
    db.execute(TABLE)
    operation = run(db, "DELETE FROM t WHERE id > 4; UPDATE t SET n = 0; DELETE FROM t WHERE id = 1")
    db.execute(obstacle)
    assert undo(db, operation) == ["t 3"]
    assert [n for _, n, _ in rows(db)][:6] == [1, 2, 0, 4, 5, 6]


def test_a_tree_that_a_constraint_rejects_comes_back_once_that_is_lifted(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES t ON DELETE CASCADE);"
        "INSERT INTO t SELECT i, nullif(i / 2, 0) FROM generate_series(1, 7) i"
    )
    before, operation = rows(db), run(db, "DELETE FROM t WHERE id = 1", "--cascade")
    db.execute("ALTER TABLE t ADD CONSTRAINT odd CHECK (id <> 2)")
    assert {"t 2", "t 4", "t 5"} <= set(undo(db, operation))
    db.execute("ALTER TABLE t DROP CONSTRAINT odd")
    assert undo(db, operation) == []
    assert rows(db) == before


def test_conflicts_are_named_rightly_across_chunks_of_saved_rows(db):
    operation = run(db, counters.create(db, rows=2500), "--batch-size", 2500)
    db.execute("UPDATE t SET n = 7 WHERE id IN (1, 1000, 1001, 2500)")
    assert undo(db, operation, "--batch-size", 700, "--parallel", 2) == ["t 1", "t 1000", "t 1001", "t 2500"]
    db.execute("UPDATE t SET n = 1 WHERE id = 999")
    assert undo(db, operation, "--force") == []
    assert db.rows("SELECT id FROM t WHERE n <> 0") == [(999,)]


def test_a_type_that_changes_under_an_undo_stops_it(db):
    db.execute("CREATE TABLE t AS SELECT i AS id, 1.5 AS n FROM generate_series(1, 100) i")
    operation = run(db, "DELETE FROM t WHERE id IS NOT NULL")
    command = db.start("undo", operation, "--batch-size", 1, "--sleep", "20ms")
    wait_until(lambda: rows(db), "a row to be restored")
    db.execute("ALTER TABLE t ALTER n TYPE int USING 0")
    assert command.wait(30) == 1
    assert "changed from numeric to integer" in db.show(2)["error"]
    assert db.rows("SELECT DISTINCT n FROM t") == [(0,)]
