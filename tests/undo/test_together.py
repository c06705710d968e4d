"""Writes that belong together are undone together, and in the table that they were made in."""

import pytest

from tests.support import tenants
from tests.support.counters import ok
from tests.support.undoing import KEEP, TABLE, refusal, rows, run, undo

ARCHIVE = f"{TABLE} CREATE UNIQUE INDEX ON t (note); CREATE TABLE archive (was int PRIMARY KEY, note text)"
MOVE = "WITH gone AS (DELETE FROM t WHERE n > 2 RETURNING *) INSERT INTO archive SELECT id, note FROM gone"


@pytest.mark.parametrize(
    "edit", ["INSERT INTO t VALUES (9, 9, 'note 4')", "UPDATE archive SET note = '' WHERE was = 4"]
)
def test_a_moved_row_that_cannot_go_back_stays_in_the_archive_alone(db, edit):
    db.execute(ARCHIVE)
    operation = run(db, MOVE)
    db.execute(edit)
    assert undo(db, operation) == ["archive 4", "t 4"]
    assert (
        db.rows("SELECT was FROM archive"),
        db.rows("SELECT id FROM t WHERE id BETWEEN 3 AND 6 ORDER BY 1"),
    ) == (
        [(4,)],
        [(3,), (5,), (6,)],
    )


def test_a_row_that_two_steps_changed_is_restored_wholly_or_not_at_all(db):
    db.execute(TABLE)
    before, operation = rows(db), run(db, "UPDATE t SET n = n + 50; UPDATE t SET note = NULL")
    db.execute("UPDATE t SET n = 0 WHERE id = 1")
    for _ in range(2):
        assert undo(db, operation) == ["t 1", "t 1"]
        assert rows(db) == [(1, 0, None), *before[1:]]
    assert undo(db, operation, "--force") == []
    assert rows(db) == before


@pytest.mark.parametrize("index", ["(lower(note))", "(note) WHERE n > 0"])
def test_one_clash_does_not_make_its_neighbours_conflicts(db, index):
    db.execute(f"{TABLE} ALTER TABLE t ADD parent int REFERENCES t; CREATE UNIQUE INDEX ON t {index}")
    operation = run(db, "DELETE FROM t WHERE id > 1")
    db.execute("INSERT INTO t VALUES (9, 9, 'note 4')")
    assert undo(db, operation) == ["t 4"]


def test_the_cause_comes_before_the_children_that_depend_on_it(db):
    tenants.create(db)
    operation = run(db, tenants.DELETE, "--cascade")
    db.execute("INSERT INTO projects VALUES (3, 2)")
    assert len(undo(db, operation)) == 13
    shown = db.show(2)
    assert (
        shown["bad_rows"][0]["table"],
        "1 conflict" in shown["error"],
        "12 other rows" in shown["error"],
    ) == (
        "projects",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)",
            "another table has taken its name",
        ),
        (
            "ALTER TABLE t RENAME n TO old; ALTER TABLE t ADD n int DEFAULT 0",
            "another column has taken the name n",
        ),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", "(id) is no longer a unique key"),
    ],
)
def test_an_undo_does_not_mistake_its_target(db, change, cause):
    db.execute(TABLE)
    operation = run(db, "UPDATE t SET n = 0")
    db.execute(change)
    assert cause in refusal(db, "undo", operation)


def test_an_undo_follows_renames_and_widened_columns_from_the_middle_of_the_operation(db):
    db.execute(f"{TABLE} ALTER TABLE t ALTER note TYPE varchar(9)")
    before = rows(db)
    db.cli("run", "DELETE FROM t WHERE id > 0", *KEEP, "--batch-size", 1, "--canary", 2)
    db.execute(
        "ALTER TABLE t RENAME note TO remark; ALTER TABLE t ALTER remark TYPE text, ALTER n TYPE bigint"
    )
    ok(db, "resume", 1)
    ok(db, "finalize", 1)
    db.execute("ALTER TABLE t RENAME TO u")
    assert undo(db, 1) == []
    assert rows(db, "u") == before


@pytest.mark.parametrize("default", ["", "DEFAULT 7"])
def test_an_edit_to_a_column_that_was_added_since_is_a_conflict(db, default):
    db.execute(ARCHIVE)
    operation = run(db, "INSERT INTO archive SELECT id, note FROM t")
    db.execute(f"ALTER TABLE archive ADD stars int {default}; UPDATE archive SET stars = 5 WHERE was = 2")
    assert undo(db, operation) == ["archive 2"]


def test_an_erasure_names_the_saved_rows_that_it_does_not_reach_and_keeps_no_key(db):
    db.execute(
        "CREATE TABLE people (email text PRIMARY KEY, name text); INSERT INTO people VALUES ('ann@example.com', 'Ann')"
    )
    run(db, "UPDATE people SET name = upper(name)")
    assert "bgops undo 1 --discard" in db.cli("run", "DELETE FROM people WHERE name = 'ANN'").stderr
    for table in ("jobs", "workers"):
        assert db.rows(f"SELECT FROM bgops.background_operation_{table} r WHERE r::text ~ 'ann@'") == []


def test_an_update_is_told_of_earlier_copies_only_if_it_looks_like_an_erasure(db):
    db.execute("CREATE TABLE users (id int PRIMARY KEY, email text, login text)")
    db.execute("INSERT INTO users VALUES (1, 'Ann@example.com', 'ann')")
    db.ok("run", "UPDATE users SET email = lower(email)", "--keep-undo", "1d")
    assert "--discard" not in db.cli("run", "UPDATE users SET email = login || '@example.org'").stderr
    assert "bgops undo 1 --discard" in db.cli("run", "UPDATE users SET email = 'deleted-' || id").stderr
