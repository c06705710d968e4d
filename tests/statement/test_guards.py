"""Statements that look harmless in batches and are not, and their ordinary neighbours, which must still run."""

import pytest

from tests.support.counters import ok
from tests.support.oracle import contents, refusal, run_and_compare, start_over

TABLES = """
    CREATE TABLE a (id int PRIMARY KEY, kind int, n int, note text, tags int[]);
    CREATE TABLE b (a_id int PRIMARY KEY, kind int);
    CREATE TABLE latest (kind int PRIMARY KEY, id int);
    CREATE TABLE numbered (number serial, id int);
    CREATE TABLE identified (id int, number int GENERATED ALWAYS AS IDENTITY);
    INSERT INTO a SELECT i, i % 3, 0, 'note', ARRAY[i % 4] FROM generate_series(1, 12) i;
    INSERT INTO b VALUES (2, 1), (7, 1)"""
SMALL = ("--batch-size", 2)


@pytest.fixture
def db(shared):
    return start_over(shared, TABLES)


def assert_same_result_or_refusal(db, setup, statement, *options):
    """A rollback would not undo a sequence, so the tables are made anew for bgops."""
    start_over(db, setup).execute(statement.replace(":batch", "true"))
    with db.session() as connection:
        expected = contents(connection)
        start_over(db, setup)
        before = contents(connection)
        result = db.cli("run", statement, "--again", *SMALL, *options)
        assert (result.returncode, contents(connection)) in [(0, expected), (2, before)], result.stderr
    return result.returncode == 0


@pytest.mark.parametrize(
    "statement",
    [
        (
            "WITH s AS (SELECT * FROM a WHERE :batch ORDER BY id DESC)"
            " INSERT INTO latest SELECT kind, id FROM s ON CONFLICT DO NOTHING"
        ),
        "INSERT INTO latest SELECT kind, id FROM a WHERE :batch ORDER BY id DESC ON CONFLICT DO NOTHING",
        "INSERT INTO latest SELECT kind, -id AS id FROM a WHERE :batch ORDER BY id ON CONFLICT DO NOTHING",
        "INSERT INTO numbered (id) SELECT id FROM a WHERE :batch ORDER BY kind, id",
        "INSERT INTO numbered (id) SELECT id FROM a WHERE :batch ORDER BY id USING >",
        "INSERT INTO numbered (id) SELECT id FROM (SELECT * FROM a WHERE :batch ORDER BY id DESC) s",
        "INSERT INTO numbered SELECT nextval('numbered_number_seq'), id FROM a WHERE :batch ORDER BY id DESC",
        "INSERT INTO identified SELECT id FROM a WHERE :batch ORDER BY id DESC",
        (
            "WITH gone AS (DELETE FROM a WHERE :batch AND id > 1 RETURNING *)"
            " INSERT INTO numbered (id) SELECT id FROM gone ORDER BY id DESC"
        ),
    ],
)
def test_an_order_that_decides_the_result_gives_that_result_or_is_refused(db, statement):
    assert_same_result_or_refusal(db, TABLES, statement, "--table", "a")


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO numbered (id) SELECT id FROM a WHERE :batch ORDER BY id",
        "INSERT INTO numbered SELECT id, kind FROM a WHERE :batch ORDER BY kind",
    ],
)
def test_an_order_that_batches_keep_or_that_decides_nothing_runs(db, statement):
    assert assert_same_result_or_refusal(db, TABLES, statement, "--table", "a")


@pytest.mark.parametrize("returned", ["to_jsonb(old)", "WITH (OLD AS was) to_jsonb(was)", "to_jsonb(old.*)"])
def test_returning_the_old_row_under_set_null_gives_the_same_result_or_is_refused(db, returned):
    db.cluster.skip_before(18, "this syntax")
    setup = """
        CREATE TABLE tree (id int PRIMARY KEY, parent int REFERENCES tree ON DELETE SET NULL);
        CREATE TABLE archive (old_row jsonb);
        INSERT INTO tree SELECT i, nullif(i - 1, 0) FROM generate_series(1, 9) i"""
    statement = (
        f"WITH gone AS (DELETE FROM tree WHERE id < 8 RETURNING {returned}) INSERT INTO archive TABLE gone"
    )
    assert_same_result_or_refusal(db, setup, statement)


@pytest.mark.parametrize(
    ("statement", "warning", "is_given"),
    [
        ("DELETE FROM a WHERE kind = 1 RETURNING *", "RETURNING are discarded", True),
        (
            "WITH gone AS (DELETE FROM a WHERE kind = 1 RETURNING *) INSERT INTO latest SELECT id, 0 FROM gone",
            "RETURNING are discarded",
            False,
        ),
        ("UPDATE a SET n = 1 WHERE kind = 1 OR 1 = 1", "true for every row", True),
        ("UPDATE a SET n = 1 WHERE 1 = 1 AND kind = 1", "true for every row", False),
    ],
)
def test_a_warning_is_given_only_where_it_applies(db, statement, warning, is_given):
    result = db.cli("run", statement, "--table", "a", "--again")
    assert result.returncode == 0, result.stderr
    assert (warning in result.stderr) == is_given


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM a WHERE id IN (SELECT id FROM b)",
        "DELETE FROM a WHERE id = ANY (SELECT id FROM b WHERE kind = 1)",
        "DELETE FROM a WHERE (id, n) IN (SELECT id, n FROM b)",
        "DELETE FROM a WHERE id IN (SELECT DISTINCT id FROM b) AND kind = 1",
        "UPDATE a SET n = 1 WHERE id IN (SELECT id FROM b)",
        "DELETE FROM a WHERE kind = 1 OR 1 = 1",
        "DELETE FROM a WHERE kind = 1 OR 'x' = 'x'",
        "DELETE FROM a WHERE kind = 1 OR true",
        "DELETE FROM a WHERE id = id",
        "DELETE FROM a USING b WHERE b.kind = 1",
        "DELETE FROM a WHERE EXISTS (SELECT FROM b WHERE kind = 1)",
        "WITH gone AS (DELETE FROM a WHERE id IN (SELECT id FROM b) RETURNING id) INSERT INTO latest TABLE gone",
    ],
)
def test_a_filter_that_is_no_filter_is_refused_unless_it_is_allowed(db, statement):
    assert "--allow no-where" in refusal(db, "run", statement)
    run_and_compare(db, statement, "--allow", "no-where")


@pytest.mark.parametrize(
    "rest",
    [
        "WHERE true",
        "WHERE 1 = 1",
        "WHERE 1 = 1 AND kind = 1",
        "WHERE kind = 1 OR 1 = 0",
        "WHERE id = kind",
        "WHERE id IN (SELECT a_id FROM b)",
        "WHERE kind IN (SELECT kind FROM b)",
        "WHERE id IN (SELECT id FROM (SELECT a_id AS id FROM b) s)",
        "WHERE id IN (SELECT id FROM b AS renamed (id))",
        "WHERE id IN (SELECT id FROM unnest(ARRAY[1, 2]) id)",
        "WHERE id IN (SELECT id FROM (VALUES (1), (2)) v (id))",
        "WHERE id IN (SELECT id FROM jsonb_to_recordset('[{\"id\": 1}]') AS j (id int))",
        "WHERE id IN (SELECT a_id FROM b UNION SELECT 1)",
        "WHERE id = (SELECT max(a_id) FROM b)",
        "WHERE EXISTS (SELECT FROM b WHERE a_id = id)",
        "WHERE NOT EXISTS (SELECT FROM b WHERE b.a_id = a.id)",
        "WHERE EXISTS (SELECT FROM unnest(tags) tag WHERE tag = 1)",
        "WHERE EXISTS (SELECT FROM (SELECT a_id FROM b WHERE a_id = a.id) s)",
        "WHERE EXISTS (WITH s AS (SELECT FROM b WHERE a_id = id) SELECT FROM s)",
        "WHERE to_jsonb(a) ->> 'kind' = '1'",
        "WHERE public.a.kind = 1",
        "WHERE (a).kind = 1",
        "AS x WHERE x.tags[1] = 1",
        "USING b WHERE a_id = id",
        "USING b, LATERAL (SELECT b.a_id AS wanted) s WHERE wanted = id",
    ],
)
def test_an_ordinary_filter_runs(db, rest):
    run_and_compare(db, f"DELETE FROM a {rest}")


def test_the_advice_for_a_nullable_key_keeps_the_rows_that_the_filter_wants(db):
    db.execute("CREATE INDEX ON a (n); UPDATE a SET n = NULL WHERE id > 4")
    statement = "DELETE FROM a WHERE n IS NULL"
    message = refusal(db, "run", statement, "--key", "n")
    assert "name a NOT NULL column with --key. Only if rows where n is NULL should be left alone" in message
    run_and_compare(db, statement, "--key", "id")


def test_a_constraint_that_is_not_enforced_gets_no_warning(db):
    db.cluster.skip_before(18, "this syntax")
    db.execute("""
        ALTER TABLE a ADD CONSTRAINT positive CHECK (n > 0) NOT ENFORCED;
        ALTER TABLE b ADD CONSTRAINT kind_of_a FOREIGN KEY (kind) REFERENCES a ON DELETE CASCADE NOT ENFORCED""")

    def plans():
        results = [db.cli("plan", each) for each in ("UPDATE a SET n = 1", "DELETE FROM a WHERE kind = 1")]
        assert [result.returncode for result in results] == [0, 0]
        printed = "".join(result.stdout + result.stderr for result in results)
        return ["positive" in printed, "kind_of_a" in printed]

    assert plans() == [False, False]
    db.execute("""
        ALTER TABLE a DROP CONSTRAINT positive, ADD CONSTRAINT positive CHECK (n > 0) NOT VALID;
        ALTER TABLE b ALTER CONSTRAINT kind_of_a ENFORCED""")
    assert plans() == [True, True]


def test_a_table_with_a_without_overlaps_key_is_not_told_that_it_has_no_primary_key(db):
    db.cluster.skip_before(18, "this syntax")
    db.execute("""
        CREATE TABLE stays (room int4range, during daterange, n int, PRIMARY KEY (room, during WITHOUT OVERLAPS));
        INSERT INTO stays VALUES ('[1,2)', '[2020-01-01,2020-02-01)', 0)""")
    result = db.cli("plan", "UPDATE stays SET n = 1")
    assert result.returncode == 0 or "that is a B-tree" in result.stderr
    db.execute("CREATE INDEX ON stays (room)")
    ok(db, "run", "UPDATE stays SET n = 1", "--key", "room")
    assert db.value("SELECT n FROM stays") == 1
