"""Scripts that copy and then delete, that are corrected, and that have a down half."""

import pytest

from tests.staging.test_stale_rows import around
from tests.support import counters
from tests.support.counters import counts, enqueue, ok, statuses
from tests.support.oracle import refusal

COPY = "INSERT INTO archive SELECT id, n + 1 FROM t WHERE n = 0"
BUMP = "UPDATE t SET n = n + 1"


@pytest.fixture(autouse=True)
def _tables(db):
    counters.create(db, rows=30)
    counters.create(db, "archive", rows=0)
    counters.create(db, "u", rows=30)


def test_a_copy_and_its_delete_run_as_one_move(db):
    db.execute("UPDATE t SET n = 5 WHERE id = 1")
    around(
        db,
        f"{COPY}; DELETE FROM t WHERE n = 0",
        "UPDATE t SET n = 0 WHERE id = 1; INSERT INTO t VALUES (31, 0)",
    )
    assert (counts(db), counts(db, "archive")) == ({0: 2}, {1: 29})


@pytest.mark.parametrize("condition", ["n < 1", "id IN (SELECT id FROM archive)"])
def test_another_delete_of_what_was_copied_is_refused(db, condition):
    script = f"{COPY}; DELETE FROM t WHERE {condition}"
    assert "--allow late-writes" in refusal(db, "run", script)
    ok(db, "run", script, "--allow", "late-writes")
    assert (counts(db), counts(db, "archive")) == ({}, {1: 30})


@pytest.mark.parametrize("options", [(), ("--name", "fix")])
def test_a_corrected_script_goes_on_from_the_step_that_failed(db, options):
    assert db.cli("run", f"{BUMP}; UPDATE u SET n = 1 / n", *options).returncode == 1
    corrected = f"{BUMP}; UPDATE u SET n = 1 / (n + 1); UPDATE u SET n = n + 1"
    ok(db, "run", corrected, *options)
    assert (statuses(db), counts(db), counts(db, "u")) == (["finished"], {1: 30}, {2: 30})
    assert [step["rows_changed"] for step in db.show(1)["steps"]] == [30, 30, 30]
    db.cli("run", corrected, *options)
    assert statuses(db) == ["finished"]


def test_a_correction_is_refused_if_the_step_has_changed_rows_or_the_operation_was_cancelled(db):
    db.cli("run", f"{BUMP}; UPDATE u SET n = 1 / (20 - id)", "--batch-size", 5)
    corrected = f"{BUMP}; UPDATE u SET n = 1"
    assert "step 2, which differs now, has changed rows" in refusal(db, "run", corrected)
    ok(db, "cancel", 1)
    assert "operation 1, which was cancelled" in refusal(db, "run", corrected)
    ok(db, "run", corrected, "--again")
    assert counts(db) == {2: 30}


@pytest.mark.parametrize(
    ("up", "down"),
    [("+goose Up", "+goose Down"), ("migrate:up", "migrate:down"), ("+migrate Up", "+migrate Down")],
)
def test_only_the_up_half_of_a_migration_runs(db, up, down):
    text = f"-- {up}\n{BUMP} WHERE '-- {down}' <> '';\n-- {down}\nUPDATE t SET n = n - 1;"
    assert (db.cli("run", "-f", "-", input=text).returncode, counts(db)) == (0, {1: 30})


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ("INSERT INTO archive SELECT max(id), 0 FROM t", "DELETE FROM t WHERE n = 0", True),
        (BUMP, "UPDATE u SET n = t.n FROM t WHERE t.id = u.id", True),
        (COPY, "UPDATE u SET n = t.n FROM t WHERE t.id = u.id", False),
    ],
)
def test_operations_are_ordered_by_what_they_read_but_two_readers_do_not_wait(db, first, second, waits):
    ok(db, "pause", enqueue(db, first))
    enqueue(db, second)
    ok(db, "schedule")
    assert statuses(db) == ["paused", "queued" if waits else "finished"]
