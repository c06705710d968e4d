"""Rules that PostgreSQL applies to a statement as a whole."""

import pytest

from tests.support.oracle import run_and_compare

FEED = """
CREATE TABLE feed (line int PRIMARY KEY, code text, n int); INSERT INTO feed SELECT i, 'c' || i, i
    FROM generate_series(1, 20) i;
CREATE TABLE prices (code text PRIMARY KEY, n int); CREATE UNIQUE INDEX ON prices (lower(code));"""
UPSERT = "INSERT INTO prices SELECT code, n FROM feed ON CONFLICT {} DO UPDATE SET n = excluded.n"


@pytest.mark.parametrize(
    ("target", "code"), [("(code)", "c1"), ("ON CONSTRAINT prices_pkey", "c1"), ("(lower(code))", "C1")]
)
def test_duplicates_in_an_upsert_fail_it_before_any_row_is_written(db, target, code):
    db.execute(f"{FEED} INSERT INTO feed VALUES (21, '{code}', 0)")
    for dry_run in (["--dry-run"], []):
        failed = db.cli("run", UPSERT.format(target), "--batch-size", 5, *dry_run)
        assert (failed.returncode, "(c1)" in failed.stderr + failed.stdout, db.rows("TABLE prices")) == (
            1,
            True,
            [],
        )
    db.execute("DELETE FROM feed WHERE line = 21")
    run_and_compare(db, UPSERT.format(target))


@pytest.mark.parametrize(
    "value",
    ["place + 1", "place - 1", "21 - place", "place % 20 + 1", "(SELECT max(place) FROM t) + 1 - place"],
)
def test_values_can_be_shifted_under_a_deferrable_key(db, value):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY, list int, place int, UNIQUE (list, place) DEFERRABLE);
                  INSERT INTO t SELECT i, i % 2, (i + 1) / 2 FROM generate_series(1, 40) i""")
    run_and_compare(db, f"UPDATE t SET place = {value}", "--batch-size", 3)


def test_a_copy_into_a_table_that_refers_to_itself_puts_parents_first(db):
    db.execute("""CREATE TABLE old AS SELECT i AS id, CASE WHEN i < 20 THEN i + 1 ELSE 19 END AS parent
        FROM generate_series(1, 20) i;
                  ALTER TABLE old ADD PRIMARY KEY (id); CREATE TABLE tree (id int PRIMARY KEY, parent int
                      REFERENCES tree)""")
    run_and_compare(db, "INSERT INTO tree SELECT * FROM old", "--batch-size", 3)
