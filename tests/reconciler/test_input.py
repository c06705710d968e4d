"""A reconciler's mistakes are named, and write nothing."""

import pytest

import bgops
from tests.support import wait_until
from tests.support.reconciling import (
    EXPECTED,
    declare,
    fill,
    refreshes,
    schedule,
    sweep,
    versions,
    wrong_rows,
)

QUEUED = "SELECT (SELECT count(*) FROM bgops.marks) + (SELECT count(*) FROM bgops.operations)"


@pytest.fixture(scope="module")
def shared(shared):
    fill(shared)
    return shared


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"key": []}, "key must name"),
        ({"key": None}, "key must name"),
        ({"key": ["user_id", "user_id"]}, "each once"),
        ({"table": "a b"}, "SQL name"),
        ({"expected": None}, "text of a SELECT"),
        ({"sweep": "users.id"}, "one key column and its owner"),
        ({"sweep": {"user": "users.id"}}, "did you mean 'user_id'"),
        ({"sweep": {"user_id": "users"}}, 'like "users.id"'),
    ],
)
def test_a_bad_declaration_is_refused_at_once(given, words):
    with pytest.raises(bgops.Error, match=words):
        bgops.Reconciler(**{"table": "access", "key": ["user_id"], "expected": EXPECTED, **given})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"expected": "SELECT user_id, project_id, max(level) FROM members GROUP BY 1, 2"}, "gives 'max'"),
        ({"expected": "SELECT *, level FROM members"}, "comes twice"),
        ({"expected": "SELECT user_id, level FROM members"}, "gives no project_id"),
        ({"expected": "SELECT user_id, project_id, level::text FROM members"}, "is of type integer"),
        ({"expected": "SELECT * FROM nowhere"}, '"nowhere" does not exist'),
        ({"expected": "SELEC 1"}, "syntax error"),
        ({"expected": ""}, "one SELECT"),
        ({"expected": "TABLE members; DELETE FROM access"}, "one SELECT"),
        ({"expected": "WITH gone AS (DELETE FROM members RETURNING *) TABLE gone"}, "writes nothing"),
        ({"expected": "SELECT * FROM members WHERE :scope(user_id)"}, "write :scope(key_column, expression)"),
        ({"expected": "SELECT * FROM members WHERE :scope"}, "write :scope(key_column, expression)"),
        ({"expected": "SELECT * FROM members WHERE :scope(level, level)"}, "key column in :scope 'level'"),
        ({"expected": "SELECT * FROM members WHERE :scope(user_id, nobody)"}, '"nobody" does not exist'),
        ({"key": ["user_id", "project"]}, "did you mean 'project_id'"),
        ({"key": ["user_id"]}, "unique index on (user_id)"),
        ({"table": "missing", "name": "access"}, "does not exist"),
    ],
)
def test_a_query_that_does_not_fit_is_refused_by_reconcile_and_by_a_runner(shared, given, words):
    declare(shared, **given)
    for command in (["reconcile", "access"], ["schedule"]):
        result = shared.cli(*command)
        assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert shared.value(QUEUED) == 0


@pytest.mark.parametrize(
    ("name", "owner", "words"),
    [
        ("acess", "users.id", "did you mean 'access'"),
        ("access", "people.id", "does not exist"),
        ("access", "users.uid", "users has no column uid"),
        ("access", "members.level", "a sweep walks members.level"),
    ],
)
def test_a_sweep_with_nothing_to_walk_is_refused(shared, name, owner, words):
    declare(shared, sweep={"user_id": owner})
    result = shared.cli("reconcile", name)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert shared.value(QUEUED) == 0


@pytest.mark.parametrize(
    ("scope", "words"),
    [
        (7, "maps key columns"),
        ({"level": 1}, "unknown key column 'level'"),
        ({1: 1}, "unknown key column"),
        ({"user_id": None}, "cannot be None"),
        ({"user_id": {"from": 1}}, "cannot be"),
        ({"user_id": [1, "two"]}, "not a value of access.user_id"),
        ({"user_id": 2**40}, "out of range"),
    ],
)
def test_a_bad_scope_is_refused_and_leaves_the_transaction_usable(shared, scope, words):
    with shared.connect(autocommit=False) as conn:
        with pytest.raises(bgops.Error, match=words):
            declare(shared).mark(conn, scope)
        assert conn.execute(QUEUED).fetchone() == (0,)


def test_an_empty_list_marks_nothing(shared):
    declare(shared).mark(shared.connect(), {"user_id": [], "project_id": 1})
    assert shared.value(QUEUED) == 0


def test_a_mark_says_when_bgops_is_not_installed(bare_db):
    with pytest.raises(bgops.Error, match="bgops install"):
        declare(bare_db).mark(bare_db.connect(), {"user_id": 1})


@pytest.mark.parametrize(
    ("row", "words"), [("10, 1, 77", "2 rows for one key"), ("10, NULL, 77", "a NULL key")]
)
def test_an_ambiguous_answer_writes_nothing_holds_up_no_other_scope_and_keeps_its_mark(db, row, words):
    fill(db)
    access, conn = declare(db, "TABLE members"), db.connect()
    db.execute(f"UPDATE members SET level = 40 WHERE user_id <= 20; INSERT INTO members VALUES ({row})")
    access.mark(conn, {"user_id": 10})
    access.mark(conn, {"user_id": 20})
    log = schedule(db)
    (failure,) = [line["reason"] for line in log if line["level"] == "error"]
    assert words in failure
    assert "(10," not in failure
    assert db.rows("SELECT DISTINCT user_id FROM access WHERE level <> 30") == [(20,)]
    assert "the key is (10," in db.value("SELECT error FROM bgops.marks")

    db.execute("DELETE FROM members WHERE level = 77")
    access.mark(conn, {"user_id": 10})
    assert refreshes(schedule(db)) == [2]
    assert (wrong_rows(db), db.value(QUEUED)) == ([], 0)


def test_two_rows_for_one_key_fail_a_sweep(db):
    fill(db)
    declare(db, "TABLE members")
    db.execute("UPDATE members SET level = 40; INSERT INTO members VALUES (10, 1, 77)")
    before = versions(db)
    report = sweep(db)
    assert report["status"] == "failed"
    assert "2 rows for one key" in report["error"]
    assert versions(db) == before


def test_a_sweep_whose_refresh_fails_says_so_and_does_not_finish(db):
    fill(db)
    declare(db)
    db.execute("ALTER TABLE access ADD CONSTRAINT modest CHECK (level < 40); UPDATE members SET level = 40")
    operation = sweep(db)["id"]
    wait_until(
        lambda: schedule(db) is not None and "modest" in db.show(operation)["waiting_for"], "the reason"
    )
    assert db.show(operation)["status"] == "held"


def test_a_policy_that_hides_source_rows_revokes_nothing(db):
    fill(db)
    db.execute("ALTER TABLE members ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    declare(db).mark(db.connect(), {})
    result = db.cli("schedule")
    assert (result.returncode, "row-level security" in result.stderr) == (2, True), result.stderr
    assert db.value("SELECT count(*) FROM access") == 20
