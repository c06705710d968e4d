"""Statements on tables that have triggers, and statements that call functions."""

import json

import pytest

from tests.support import counters, triggers
from tests.support.counters import counts, ok
from tests.support.oracle import refusal, run_and_compare
from tests.support.triggers import trigger

BLOG = """
CREATE TABLE posts (id int PRIMARY KEY, children int, is_old boolean DEFAULT true, touched timestamptz);
CREATE TABLE comments (id int PRIMARY KEY, post int, v int, reply_to int, children int DEFAULT 0);
INSERT INTO posts SELECT i, 6 FROM generate_series(0, 4) i;
INSERT INTO comments SELECT i, i % 5, i, i + 1, (i > 1)::int FROM generate_series(1, 30) i;"""
COUNTED = BLOG + triggers.counter("comments", "post", "posts")
CROWDED = "DELETE FROM comments WHERE post IN (SELECT id FROM posts WHERE children > 5)"
SMALL = ("--batch-size", 4)


@pytest.mark.parametrize(
    ("statement", "method"),
    [
        (CROWDED, "snapshot"),
        (
            "DELETE FROM comments WHERE v > 20 AND post IN (SELECT id FROM posts WHERE children > 5)",
            "snapshot",
        ),
        ("DELETE FROM comments WHERE post IN (SELECT id FROM posts WHERE is_old)", "range"),
        ("DELETE FROM comments WHERE v > 3", "range"),
    ],
)
def test_a_counter_is_read_once_only_by_a_statement_that_reads_it(db, statement, method):
    db.execute(COUNTED + triggers.audit("comments"))
    assert run_and_compare(db, statement, *SMALL)["method"] == method


@pytest.mark.parametrize("where", ["children = 0", "children > 0"])
def test_a_counter_on_the_same_table_is_read_once(db, where):
    db.execute(BLOG + triggers.counter("comments", "reply_to", "comments"))
    run_and_compare(db, f"DELETE FROM comments WHERE {where}", "--batch-size", 1)


def test_a_trigger_that_first_acts_after_rows_have_changed_fails_its_batch_and_can_be_allowed(db):
    db.execute(
        BLOG
        + trigger(
            "late",
            "AFTER DELETE ON comments",
            "EXECUTE format('UPDATE %I SET children = 6 WHERE %s > 8', 'posts', OLD.id); RETURN NULL",
        )
    )
    failed = db.cli("run", CROWDED, *SMALL)
    assert (failed.returncode, db.value("SELECT min(id) FROM comments")) == (1, 9)
    assert "the trigger late on comments writes posts" in failed.stderr
    ok(db, "run", CROWDED, "--allow", "self-read")
    assert db.rows("TABLE comments") == []


def test_the_method_range_is_not_kept_where_a_trigger_makes_it_wrong(db):
    db.execute(COUNTED)
    failed = db.cli("run", CROWDED, *SMALL, "--method", "range")
    assert (failed.returncode, db.value("SELECT count(*) FROM comments")) == (1, 30)


def test_a_row_whose_key_a_trigger_changes_is_updated_once(db):
    statement = counters.create(db, rows=20)
    db.execute(
        "DELETE FROM t WHERE id % 2 = 0;"
        + trigger("moves", "BEFORE UPDATE ON t", "NEW.id := OLD.id + 3; RETURN NEW")
    )
    assert run_and_compare(db, statement, "--batch-size", 1)["method"] == "list"


FUNCTIONS = """
CREATE VIEW values_only AS SELECT v FROM comments;
CREATE FUNCTION mean() RETURNS numeric STABLE LANGUAGE sql AS 'SELECT avg(v) FROM values_only';
CREATE FUNCTION is_low(int) RETURNS boolean STABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 < mean(); END';
CREATE FUNCTION unmarked_mean() RETURNS numeric LANGUAGE sql AS 'SELECT avg(v) FROM comments';
CREATE FUNCTION post_count() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM posts';
CREATE VIEW limits AS SELECT mean() AS most"""


@pytest.mark.parametrize("options", [(), ("--method", "snapshot")])
@pytest.mark.parametrize(
    "where", ["v < mean()", "is_low(v)", "v < (SELECT unmarked_mean())", "v < (TABLE limits)"]
)
def test_a_function_that_reads_the_written_table_is_evaluated_once(db, where, options):
    db.execute(BLOG + FUNCTIONS)
    run_and_compare(db, f"DELETE FROM comments WHERE {where}", *SMALL, *options)


def test_a_function_that_reads_another_table_needs_no_snapshot(db):
    db.execute(BLOG + FUNCTIONS)
    assert run_and_compare(db, "DELETE FROM comments WHERE v > post_count()", *SMALL)["method"] == "range"
    assert "is_low()" in refusal(db, "run", "DELETE FROM comments WHERE :batch AND is_low(v)")


@pytest.mark.parametrize(
    ("statement", "values"),
    [
        ("UPDATE t SET n = (SELECT 1 + (random() * 1e9)::int)", 1),
        ("UPDATE t SET n = r.n FROM (SELECT 1 + (random() * 1e9)::int AS n) r", 1),
        ("UPDATE t SET n = 1 + (random() * 1e9)::int", 30),
    ],
)
def test_a_volatile_subquery_has_one_value_and_a_call_for_each_row_has_its_own(db, statement, values):
    counters.create(db, rows=30)
    ok(db, "run", statement, *SMALL)
    assert len(counts(db)) == values


def test_a_random_choice_from_another_table_is_made_once(db):
    counters.create(db, rows=30)
    counters.create(db, "u", rows=30)
    for _ in range(3):
        ok(
            db,
            "run",
            "UPDATE t SET n = n + 1 WHERE id IN (SELECT id FROM u ORDER BY random() LIMIT 5)",
            *SMALL,
            "--again",
        )
    assert db.value("SELECT sum(n) FROM t") == 15


def test_a_dry_run_shows_what_a_trigger_sets_and_runs_as_the_operation_would(db):
    db.execute(COUNTED + trigger("clears", "BEFORE UPDATE ON comments", "NEW.reply_to := NULL; RETURN NEW"))
    found = json.loads(ok(db, "run", "UPDATE comments SET v = 0 WHERE id = 1", "--dry-run", "--json"))
    assert found["sample"][0]["after"] == {"v": "0", "reply_to": None}
    assert json.loads(ok(db, "run", CROWDED, "--dry-run", "--json"))["estimated_rows_changed"] == 30


def test_a_table_with_no_trigger_is_not_watched(db):
    counters.enqueue(db, counters.create(db, rows=5))
    assert db.value("SELECT definition -> 'watch' FROM bgops.steps") is None


def test_a_write_that_a_conditional_trigger_has_in_its_source_is_foreseen(db):
    late = "IF OLD.id > 20 THEN UPDATE posts SET is_old = false; END IF; RETURN NULL"
    db.execute(BLOG + trigger("late", "AFTER DELETE ON comments", late))
    statement = "DELETE FROM comments WHERE post IN (SELECT id FROM posts WHERE is_old)"
    assert run_and_compare(db, statement, *SMALL)["method"] == "snapshot"


def test_a_function_that_is_written_like_a_column_is_seen(db):
    db.execute(
        f"{BLOG} CREATE FUNCTION total(comments) RETURNS bigint STABLE RETURN (SELECT sum(v) FROM comments)"
    )
    run_and_compare(db, "UPDATE comments c SET v = c.total", *SMALL)


def test_a_default_that_reads_the_target_is_refused_with_a_way_out(db):
    db.execute(f"""{BLOG} CREATE TABLE loaded (id int PRIMARY KEY, run int);
        CREATE FUNCTION next_run() RETURNS int STABLE RETURN (SELECT coalesce(max(run), 0) + 1 FROM loaded);
        ALTER TABLE loaded ALTER run SET DEFAULT next_run()""")
    assert "next_run()" in refusal(db, "run", "INSERT INTO loaded (id) SELECT id FROM comments")
    run_and_compare(db, "INSERT INTO loaded (id, run) SELECT id, next_run() FROM comments", *SMALL)
