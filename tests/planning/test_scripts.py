"""Several statements as one operation."""

import json

import psycopg
import pytest

import bgops
from bgops.statement import scripts
from tests.alembic.test_migrations import Project
from tests.store.test_erasure import EMAIL, end_retention, tables_with_the_email
from tests.support import counters, dumps, wait_until
from tests.support.counters import PATIENT, counts, enqueue, field, ok, statuses

TABLES = """
CREATE TABLE a (id int PRIMARY KEY, n int, note text);
CREATE TABLE b (LIKE a INCLUDING ALL);
CREATE TABLE keyless (n int);
CREATE TABLE child (id int PRIMARY KEY, a int REFERENCES a ON DELETE CASCADE);
CREATE INDEX ON child (a);
INSERT INTO a SELECT i, i % 7 FROM generate_series(1, 60) AS i;
INSERT INTO child SELECT i, i % 60 + 1 FROM generate_series(1, 120) AS i;
INSERT INTO keyless SELECT n FROM a"""

MIXED = [
    "INSERT INTO b SELECT id + 100, n FROM a WHERE n > 1",
    "UPDATE b SET n = n + 1, note = 'x;''y' /* ; /* ; */ */ || $q$;$$;$q$ -- ;\n || E'\\';é'",
    "UPDATE a SET n = n + (SELECT max(n) FROM a)",
    "DELETE FROM keyless WHERE n < 3",
    "DELETE FROM a WHERE n = 8",
    'UPDATE b AS ";" SET n = n - (SELECT min(n) FROM b)',
    "DELETE FROM a WHERE id > 1000",
    "INSERT INTO keyless SELECT count(*) FROM b GROUP BY n",
    "DELETE FROM a WHERE n = 9",
    "UPDATE a SET n = n + 1",
]


def contents(db):
    return [db.rows(f"SELECT t::text FROM {t} t ORDER BY 1") for t in ("a", "b", "keyless", "child")]


def bumps(db, *tables, rows=20):
    return "; ".join(counters.create(db, table, rows) for table in tables)


def steps(db, key="status", operation=1):
    return [step[key] for step in db.show(operation)["steps"]]


@pytest.mark.parametrize("options", [(), ("--cascade", "--parallel", 3)], ids=["plain", "parallel cascade"])
def test_a_script_leaves_what_postgresql_leaves(db, bare_db, options):
    db.execute(TABLES)
    bare_db.execute(TABLES)
    with bare_db.session() as connection:
        changed = [connection.execute(statement).rowcount for statement in MIXED]
    options = (*options, "--allow", "late-writes")
    script = "-- first; then\n;" + ";\n".join(MIXED) + ";; -- done;"

    planned = json.loads(ok(db, "plan", script, "--json", *options))
    result = db.cli("run", "-f", "-", "--batch-size", 15, *options, input=script)

    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr
    assert contents(db) == contents(bare_db)
    assert {step["method"] for step in planned["steps"]} == {"range", "list", "snapshot"}
    (listed,) = json.loads(ok(db, "list", "--json"))
    assert (planned["method"], listed["method"], listed["progress"]) == (None, None, 1)
    assert (listed["statement"], listed["rows_changed"]) == (MIXED[0], sum(changed))
    assert (steps(db, "statement"), steps(db, "rows_changed")) == (MIXED, changed)
    written = {each.pop("table"): each for each in listed["tables"]}
    assert written["b"] == {"inserted": changed[0], "updated": changed[1] + changed[5], "deleted": 0}
    assert written["child"]["deleted"] == 2 * written["a"]["deleted"] > 0


def test_a_repeat_adds_cascade_to_a_script_whose_first_step_clears_the_way(db):
    db.execute(f"{TABLES}; ALTER TABLE b ADD FOREIGN KEY (id) REFERENCES a; INSERT INTO b VALUES (1), (2)")
    script = "DELETE FROM b WHERE id < 9; DELETE FROM a WHERE id <= 30; UPDATE a SET n = -id"
    assert db.cli("run", script, "--canary", 10).returncode == 1
    ok(db, "resume", 1)
    ok(db, "run", script, "--cascade")
    assert steps(db, "rows_changed") == [2, 30, 30]
    assert {each["table"]: each["deleted"] for each in db.show(1)["tables"]} == {"a": 30, "b": 2, "child": 60}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_long_script_is_split_with_its_line_numbers(newline):
    statement = "DELETE FROM t WHERE id = 1"
    assert scripts.split(f"{statement};{newline}" * 600) == [(line, statement) for line in range(1, 601)]


@pytest.fixture(scope="module")
def untouched(shared):
    shared.execute(TABLES)
    return shared


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ("UPDATE a SET nope = 1", "nope"),
        ("DELETE FROM nope", "nope"),
        ("UPDATE a SET n = (1", "syntax error"),
        ("UPDATE a SET n = 1)", "syntax error"),
        ("UPDATE a SET n = $1", "parameter"),
        ("ROLLBACK", "each step commits"),
    ],
)
def test_one_bad_statement_is_named_and_nothing_is_queued(untouched, bad, says):
    result = untouched.cli("enqueue", f"UPDATE a SET n = 0;\n\n{bad};\nUPDATE b SET n = 0")
    assert result.returncode == 2
    assert says in result.stderr
    assert "line 3" in result.stderr
    assert statuses(untouched) == []


def test_a_bad_file_is_named(untouched):
    (untouched.folder / "one.sql").write_text("UPDATE a SET n = 0")
    for text, says in [
        ("--\nDELETE FROM nope", "line 2 of two.sql"),
        ("SELECT '", "two.sql"),
        ("", "two.sql"),
    ]:
        (untouched.folder / "two.sql").write_text(text)
        result = untouched.cli("enqueue", "-f", "one.sql", "-f", "two.sql")
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr
    assert statuses(untouched) == []


def test_a_failed_step_stops_later_ones_and_retry_goes_on(db):
    script = bumps(db, "a", "b", "c")
    db.execute("ALTER TABLE b ADD CONSTRAINT no CHECK (n = 0 OR id <> 7)")
    result = db.cli("run", script, "--skip-errors", 5)
    assert (result.returncode, "step 2 of 3" in result.stderr) == (1, True)
    assert steps(db) == ["finished", "failed", "queued"]
    assert [(row["table"], row["key"]) for row in db.show(1)["bad_rows"]] == [("b", ["7"])]
    assert counts(db, "c") == {0: 20}
    db.execute("ALTER TABLE b DROP CONSTRAINT no")
    ok(db, "retry", 1)
    ok(db, "run", script)
    assert [counts(db, table) for table in "abc"] == [{1: 20}] * 3


def test_a_canary_counts_every_step_and_cancel_ends_the_rest(db):
    assert db.cli("run", bumps(db, "a", "b", "c"), "--canary", 30).returncode == 1
    assert steps(db) == ["finished", "paused", "queued"]
    assert steps(db, "rows_changed") == [20, 10, 0]
    assert db.show(1)["progress"] == pytest.approx(0.5, abs=0.1)
    ok(db, "cancel", 1)
    assert db.cli("wait", 1).returncode == 1
    assert steps(db) == ["finished", "cancelled", "cancelled"]
    assert counts(db, "c") == {0: 20}


def test_a_script_survives_sigkill_and_a_restore_from_a_dump(db, bare_db):
    enqueue(db, bumps(db, "a", "b", "c"), *PATIENT[2:], "--batch-size", 5)
    with counters.row_locked(db, "b", 12):
        runner = db.start("schedule")
        counters.await_blocked_batch(db)
        runner.close()
    counters.expire_leases(db)
    assert steps(db, "rows_changed") == [20, 10, 0]
    dumps.restore(db, bare_db)
    for each in (db, bare_db):
        ok(each, "finalize", 1)
        assert [counts(each, table) for table in "abc"] == [{1: 20}] * 3


def test_a_runner_that_thaws_in_a_later_step_changes_nothing_twice(db):
    enqueue(db, bumps(db, "a", "b", rows=300), *counters.SLOW)
    late = db.start("schedule")
    counters.await_batch(db, 1)
    counters.freeze_between_transactions(db, late)
    counters.expire_leases(db)
    ok(db, "tune", 1, "--batch-size", 100, "--sleep", "off", "--canary", 400)
    assert db.cli("finalize", 1).returncode == 1
    assert steps(db) == ["finished", "paused"]
    ok(db, "resume", 1)
    late.thaw()
    ok(db, "finalize", 1)
    assert late.wait(30) == 0
    assert [counts(db, table) for table in "ab"] == [{1: 300}] * 2


def test_the_next_step_waits_for_a_slower_slot_and_for_a_resume(db):
    enqueue(db, bumps(db, "a", "b", rows=400), *PATIENT[2:], "--batch-size", 20, "--parallel", 3)
    with counters.row_locked(db, "a", 1):
        runner = db.start("schedule")
        wait_until(lambda: counts(db, "a").get(1) and counters.slots(db) == 1, "the other slots to end")
        counters.await_blocked_batch(db)
        db.execute("SELECT bgops.pause(1)")
    runner.wait(30)
    assert counts(db, "b") == {0: 400}
    ok(db, "resume", 1)
    ok(db, "finalize", 1)
    assert [counts(db, table) for table in "ab"] == [{1: 400}] * 2


def test_order_is_by_every_table_of_every_step(db):
    script = bumps(db, "a", "b")
    counters.create(db, "c", 0)
    enqueue(db, "UPDATE b SET n = 5")
    enqueue(db, f"{script}; INSERT INTO c SELECT * FROM b")
    enqueue(db, "UPDATE c SET n = n * 10")
    assert [field(db, n, "waiting_kind") for n in (2, 3)] == ["predecessor"] * 2
    ok(db, "schedule")
    assert counts(db, "c") == {60: 20}


def test_verify_covers_every_step_and_counts_a_table_once(db):
    bumps(db, "a", "b")
    db.execute("ALTER TABLE b ADD m int")
    ok(db, "run", "UPDATE a SET n = 1 WHERE n = 0; DELETE FROM b WHERE id = 1; DELETE FROM b WHERE id = 2")
    ok(db, "verify", 1)
    db.execute("INSERT INTO b VALUES (2, 0, 7)")
    assert "step 3" in db.cli("verify", 1).stderr
    result = db.cli("verify", 1, "--where", "m = 7", "--json")
    assert (result.returncode, json.loads(result.stdout)["rows_matching"]) == (1, 1)
    assert "a was not checked" in result.stderr
    assert db.cli("verify", 1, "--where", "nope = 7").returncode == 2


@pytest.mark.parametrize("again", [False, True])
def test_retention_keeps_the_counts_of_steps_and_erases_their_statements(db, again):
    script = f"{bumps(db, 'a', 'b')} WHERE id::text <> '{EMAIL}'"
    ok(db, "run", script)
    if again:
        ok(db, "run", script, "--again")
    before = db.show(1)
    end_retention(db)
    after = db.show(1)
    assert tables_with_the_email(db) == []
    assert after["steps"] == [step | {"statement": ""} for step in before["steps"]]
    assert all(after[key] == before[key] and after[key] for key in ("tables", "method", "queued_by"))
    refused = db.cli("verify", 1, "--where", "n = 0")
    assert (refused.returncode, "erased" in refused.stderr) == (2, True)


def test_python_queues_a_script_in_the_callers_transaction(db):
    script = bumps(db, "a", "b")
    with psycopg.connect(db.url) as connection:
        with pytest.raises(bgops.InvalidStatement, match="line 1"):
            bgops.enqueue(connection, f"{script}; ROLLBACK")
        assert len(bgops.enqueue(connection, script).steps) == 2
        assert statuses(db) == []
    ok(db, "schedule")
    assert counts(db, "b") == {1: 20}


def test_the_gate_counts_the_rows_that_later_steps_have_now(db):
    bumps(db, "a", "b", rows=1)
    enqueue(db, "UPDATE a SET n = 1 WHERE n = 0; UPDATE b SET n = 1 WHERE n = 0", "--name", "fill")
    db.execute("INSERT INTO b SELECT i, 0 FROM generate_series(2, 100) AS i")
    alembic = Project(db, ("ensure_finished('fill', verify=True, inline_rows=50)", "pass"))
    with pytest.raises(bgops.NotFinished, match="more than 50 rows left"):
        alembic("upgrade", "head")
    db.execute("DELETE FROM b WHERE id > 10")
    alembic("upgrade", "head")
    assert counts(db, "b") == {1: 10}
