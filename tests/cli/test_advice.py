"""Each kind of failure gives one next command, the same wherever it is shown, and that command works."""

import html
import re
import shlex
from dataclasses import dataclass

import pytest

from bgops.config import Database
from bgops.web.app import create
from tests.support import counters
from tests.support.counters import ok
from tests.support.triggers import trigger

ADVICE = re.compile(r"run: bgops (\w+ (?:main:)?\d+)|repeat the command with (--allow [\w=-]+)")
DIVIDE = "UPDATE t SET n = 60 / (n + 1)"
SPOIL, MEND = "UPDATE t SET n = -1 WHERE id = 25", "UPDATE t SET n = 0 WHERE id = 25"


@dataclass(frozen=True)
class Case:
    command: tuple[str, ...]
    before: str = ""
    meanwhile: str = ""  # after its first batch
    mend: str = ""
    ends: str = "finished"


CASES = {
    "a bad row": Case((DIVIDE,), SPOIL, mend=MEND),
    "a row that was set aside": Case((DIVIDE, "--skip-errors", "1"), SPOIL, mend=MEND),
    "an error of no row's": Case(
        (DIVIDE,),
        trigger("broken", "AFTER UPDATE ON t", "PERFORM missing(); RETURN NULL"),
        mend="DROP TRIGGER broken ON t",
    ),
    "a renamed table": Case(
        (DIVIDE,), meanwhile="ALTER TABLE t RENAME TO u", mend="ALTER TABLE u RENAME TO t"
    ),
    "a row that changed after being staged": Case(
        ("UPDATE t SET n = (SELECT max(o.n) FROM other o WHERE o.id = t.id)", "--method", "snapshot"),
        "CREATE TABLE other AS SELECT id, 7 AS n FROM t",
        meanwhile=SPOIL,
    ),
    "a guard": Case(
        (DIVIDE, "--keep-undo", "1h"),
        "CREATE TABLE total AS SELECT 0 AS n;"
        + trigger("adds", "AFTER UPDATE ON t", "UPDATE total SET n = 1; RETURN NULL"),
    ),
    "a constraint": Case(("ALTER TABLE t ADD CHECK (n >= 0)",), SPOIL, mend=MEND),
    "a missed deadline": Case(("DO 'BEGIN LOCK t; PERFORM pg_sleep(0.3); END'", "--batch-timeout", "100ms")),
    "a spare column that is out of date": Case(
        ("ALTER TABLE t ALTER n TYPE bigint", "--allow", "move-column"),
        meanwhile="ALTER TABLE t DISABLE TRIGGER USER",
        ends="cancelled",
    ),
}


def the_advice(db, failed, operation):
    """Requires the same one in the command's output, in `show` and on the operation's page."""
    page = (
        create([Database("main", db.url)]).test_client().get(f"/databases/main/operations/{operation}").text
    )
    shown = ok(db, "show", operation).partition("WHEN")[0]
    texts = [failed.stderr, shown, html.unescape(page.partition('id="history"')[0])]
    found = [["".join(each).replace("main:", "") for each in ADVICE.findall(text)] for text in texts]
    assert (failed.returncode, len(found[0]), found) == (1, 1, [found[0]] * 3), texts[0]
    return shlex.split(found[0][0])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_following_it_ends_the_operation(db, case):
    counters.create(db, rows=30)
    db.execute(case.before or "SELECT")
    command = ("run", *case.command, "--batch-size", 10)
    if case.meanwhile:
        db.cli(*command, "--canary", 10)
        db.execute(case.meanwhile)
        ok(db, "resume", 1)
    advice = the_advice(db, db.cli("finalize", 1) if case.meanwhile else db.cli(*command), 1)
    db.execute(case.mend or "SELECT")
    ok(db, *(command if advice[0] == "--allow" else ()), *advice)
    ok(db, "schedule")
    assert counters.statuses(db) == [case.ends]


def test_an_undos_conflict(db):
    ok(db, "run", counters.create(db, rows=30), "--keep-undo", "1h")
    db.execute(SPOIL)
    advice = the_advice(db, db.cli("undo", 1), 2)
    db.execute("UPDATE t SET n = 1 WHERE id = 25")
    ok(db, *advice)
    assert counters.counts(db) == {0: 30}


def test_a_key_that_is_not_enforced_can_be_followed(db):
    db.cluster.skip_before(18, "NOT ENFORCED")
    counters.create(db, rows=3)
    db.execute("""CREATE TABLE child (id int PRIMARY KEY, parent bigint CONSTRAINT loose REFERENCES t NOT ENFORCED);
        INSERT INTO child VALUES (1, 1), (2, 2)""")
    ok(db, "run", "DELETE FROM t WHERE id = 1", "--follow", "loose")
    assert db.rows("SELECT id FROM child") == [(2,)]


def test_a_bad_key_that_many_rows_share_says_how_many_to_skip(db):
    db.execute("CREATE TABLE t AS SELECT id, id / 10 AS team, 0 AS n FROM generate_series(0, 29) id")
    db.execute("ALTER TABLE t ADD PRIMARY KEY (id), ALTER team SET NOT NULL; CREATE INDEX ON t (team)")
    done = db.cli("run", "UPDATE t SET n = 1 + 0 / (id - 15)", "--key", "team", "--skip-errors", 5)
    assert "--skip-errors to 10 or more" in done.stderr
    ok(db, "tune", 1, "--skip-errors", 10)
    ok(db, "retry", 1)
    ok(db, "schedule")
    assert counters.counts(db) == {0: 10, 1: 20}
    assert "bgops show 1" in ok(db, "check")


def test_work_behind_a_failed_undo_is_told_how_to_get_past_it(db):
    ok(db, "run", counters.create(db, rows=5), "--keep-undo", "1h")
    db.execute("DELETE FROM t WHERE id = 2")
    assert "cancel operation 2" in db.cli("undo", 1).stderr
    assert "unless you cancel that, first run bgops undo 1" in db.cli("run", DIVIDE).stderr
    ok(db, "cancel", 2)
    ok(db, "run", DIVIDE)
