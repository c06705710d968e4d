"""Which method `auto` chooses, and what `plan` says about it."""

import json

import pytest

from tests.support.oracle import refusal, start_over

TABLES = """
    CREATE UNLOGGED TABLE t (id int PRIMARY KEY, code int, n int, note text) WITH (autovacuum_enabled = off);
    INSERT INTO t SELECT i, i, i % 1000 FROM generate_series(1, 80000) i;
    CREATE UNLOGGED TABLE rates AS SELECT code, 2 AS rate FROM t;
    CREATE TABLE keyless AS SELECT 1 AS n;
    CREATE TABLE empty (id int PRIMARY KEY, n int);
    ANALYZE t, rates, keyless"""
UNINDEXED = "UPDATE t SET n = rate FROM rates WHERE rates.code = t.code"
DEDUPE = "DELETE FROM t WHERE id NOT IN (SELECT min(id) FROM t GROUP BY n)"


@pytest.fixture(scope="module")
def tables(shared):
    return start_over(shared, TABLES)


def plan(db, *arguments):
    result = db.cli("plan", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("statement", "method", "reason"),
    [
        ("UPDATE t SET n = n + 1", "range", ""),
        ("UPDATE t SET n = rate FROM rates WHERE rates.code = t.id AND t.id < 100", "range", ""),
        ("INSERT INTO keyless SELECT n FROM t", "range", ""),
        ("DELETE FROM t WHERE n = 7", "list", "few rows match"),
        ("DELETE FROM keyless WHERE n = 1", "list", "no key"),
        (DEDUPE, "snapshot", "reads it again"),
        (UNINDEXED, "snapshot", "read all of rates"),
        ("INSERT INTO keyless SELECT DISTINCT n FROM t", "snapshot", "DISTINCT"),
    ],
)
def test_the_plan_gives_the_method_and_the_reason(tables, statement, method, reason):
    shown = plan(tables, statement)
    assert shown["method"] == method
    assert reason in shown["reason"]
    assert (shown["staging_sql"] is None) == (method == "range")


@pytest.mark.parametrize(
    "arguments",
    [
        ["DELETE FROM t USING rates WHERE rates.code = t.code"],
        [f"{UNINDEXED} AND :batch"],
        [UNINDEXED, "--allow", "self-read"],
        [UNINDEXED, "--method", "range"],
        [f"{UNINDEXED} RETURNING pg_notify('changed', note)"],
    ],
)
def test_what_must_read_fresh_values_or_cannot_be_staged_is_only_warned_about(tables, arguments):
    shown = plan(tables, *arguments)
    assert shown["method"] == "range"
    assert "create an index on rates (code)" in shown["warnings"][0]


@pytest.mark.parametrize("method", ["range", "list"])
def test_a_method_that_would_change_the_result_is_refused(tables, method):
    assert "give --method snapshot" in refusal(tables, "plan", DEDUPE, "--method", method)


def test_the_summary_comes_first_and_says_what_is_read_once(tables):
    summary, _, details = tables.cli("plan", UNINDEXED).stdout.partition("\n\n")
    labels = [line.split()[0].rstrip(":") for line in summary.splitlines() if not line[0].isspace()]
    assert labels == ["Table", "Method", "Reads", "Rows", "Batches"]
    assert "rates is read once" in summary
    assert "--explain shows the rest" in details
    assert "--explain shows the rest" not in tables.cli("plan", UNINDEXED, "--explain").stdout


def test_the_range_is_carried_into_a_join_although_the_table_is_still_empty(tables):
    result = tables.cli("enqueue", "UPDATE empty SET n = rate FROM rates WHERE rates.code = empty.id")
    assert result.returncode == 0, result.stderr
    assert "rates.code >=" in tables.value("SELECT definition #>> '{batch, sql}' FROM bgops.steps")
