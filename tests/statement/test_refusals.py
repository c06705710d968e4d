"""What would mean something else in batches is refused, with its cause and the way out."""

from collections.abc import Iterator

import pytest

from tests.support import Cluster, Database
from tests.support.oracle import refusal, run_and_compare

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL DEFAULT 0, code int UNIQUE, tag text);
    INSERT INTO t SELECT g, 0, nullif(g, 5), 'x' FROM generate_series(1, 9) g;
    CREATE TABLE copy (id int UNIQUE, n int);
    CREATE TABLE heap (a int NOT NULL, b int NOT NULL, c int NOT NULL);
    CREATE INDEX ON heap USING hash (a);
    CREATE UNIQUE INDEX ON heap (b) WHERE b > 0;
    CREATE UNIQUE INDEX ON heap ((c + 1));
    CREATE VIEW inner_view AS SELECT * FROM t;
    CREATE VIEW outer_view AS SELECT * FROM inner_view;
    CREATE TABLE derived (a int NOT NULL, id int GENERATED ALWAYS AS (a * 2) STORED PRIMARY KEY);
    CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY HASH (id);
    CREATE TABLE part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    CREATE TABLE nodes (
        id int PRIMARY KEY, up int REFERENCES nodes ON DELETE SET NULL,
        is_root bool GENERATED ALWAYS AS (up IS NULL) STORED);
    CREATE INDEX ON nodes (up);
    CREATE TABLE threads (id int PRIMARY KEY, up int REFERENCES threads ON DELETE CASCADE);
    CREATE TABLE people (id int PRIMARY KEY, team int);
    CREATE TABLE teams (id int PRIMARY KEY, owner int REFERENCES people ON DELETE CASCADE);
    ALTER TABLE people ADD FOREIGN KEY (team) REFERENCES teams ON DELETE SET NULL;
    CREATE TABLE notes (
        author int REFERENCES people ON DELETE CASCADE, team int REFERENCES teams ON DELETE CASCADE);
    CREATE VIEW authors AS SELECT author FROM notes;
    CREATE TABLE private (id int PRIMARY KEY, n int);
    INSERT INTO private SELECT g, 0 FROM generate_series(1, 6) g;
    ALTER TABLE private ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY even ON private USING (id % 2 = 0);
"""
BUMP = "UPDATE t SET n = n + 1"
GONE = "WITH gone AS (DELETE FROM t WHERE id > 1 RETURNING *)"
COPY = "INSERT INTO copy SELECT"
ON_T = ("--table", "t")
REPEATS = ("would repeat", "run that part once")
PER_BATCH = "compute from that afterwards"
SELF_READ = "--allow self-read"
RANGE = ("--method", "range")

# The statement and its options, then the cause and the way out that the message must have.
CASES = [
    ([""], "empty", "give an UPDATE"),
    (["/* nothing */ ;"], "empty", "give an UPDATE"),
    (["UPDATE t\nSET n = 1 LIMIT 5"], '"LIMIT" (its line 2)', "correct the statement"),
    (["UPDATE t SET tag = 'open"], "unterminated", "correct the statement"),
    (["UPDATE t SET tag = \u2018a b\u2019"], "typographic quote", "retype"),
    (["UPDATE t SET n = :amount"], "psql's variables", "plain statement"),
    (["UPDATE t SET n = $1"], "parameter", "write its value"),
    (["UPDATE t SET tags = 'a'"], "the server rejects", '"tags"'),
    (["UPDATE t SET n = 'many'"], "the server rejects", '"many"'),
    (["DELETE FROM pg_class WHERE oid = 1"], "the server rejects", "permission denied"),
    (['UPDATE "T" SET n = 1'], '"T" does not exist', "name the schema"),
    ([f"EXPLAIN ANALYZE {BUMP}"], "EXPLAIN cannot", "--dry-run"),
    (["SELECT * INTO fresh FROM t WHERE :batch", *ON_T], "not an UPDATE", ":batch"),
    (["SELECT id FROM t WHERE :batch", *ON_T], "changes nothing", "give an UPDATE"),
    ([f"{BUMP} WHERE CURRENT OF c"], "CURRENT OF", "give a filter"),
    (["UPDATE outer_view SET n = 1"], "is a view", "name the table"),
    (["UPDATE heap SET a = a + 1"], "no primary key or unique index", "--key"),
    (["UPDATE heap SET b = 1", "--key", "a"], "no B-tree index", "create one"),
    (["UPDATE heap SET a = 1", "--key", "b"], "no B-tree index", "create one"),
    (["UPDATE heap SET a = 1", "--key", "c"], "no B-tree index", "create one"),
    ([BUMP, "--key", "tag"], "no B-tree index", "--key code or id"),
    ([BUMP, "--key", "idd"], "--key names idd", "id, n, code, tag"),
    ([BUMP, "--key", "code"], "may be NULL", "AND code IS NOT NULL"),
    ([f"{BUMP} WHERE code > 3 OR n = 0", "--key", "code"], "may be NULL", "IS NOT NULL"),
    ([f"{BUMP} WHERE code IS DISTINCT FROM 3", "--key", "code"], "may be NULL", "IS NOT NULL"),
    ([f"{BUMP} WHERE code <> ALL ('{{}}')", "--key", "code"], "may be NULL", "IS NOT NULL"),
    ([f"{BUMP} WHERE code NOT IN (SELECT id FROM copy)", "--key", "code"], "may be NULL", "IS NOT NULL"),
    (["UPDATE t SET (n, id) = (1, id + 100)"], "changes id", "--key"),
    (["UPDATE derived SET a = a + 100"], "changes id", "--key"),
    (["DELETE FROM nodes WHERE up > 1", "--key", "up", "--allow", "self-read"], "changes up", "--key"),
    ([f"WITH once AS (INSERT INTO copy VALUES (1, 1)) {BUMP}"], *REPEATS),
    ([f"{GONE} UPDATE copy SET n = n + 1"], *REPEATS),
    ([f"{GONE} {COPY} id, n FROM gone UNION ALL SELECT 0, 0"], *REPEATS),
    ([f"{COPY} p.id, 1 FROM parts p LEFT JOIN t USING (id) WHERE :batch", *ON_T], *REPEATS),
    ([f"{GONE} {COPY} id, 1 FROM gone FULL JOIN parts USING (id)"], *REPEATS),
    (
        [f"{GONE} DELETE FROM copy WHERE id NOT IN (SELECT id FROM gone)"],
        "one batch at a time",
        "FROM or USING",
    ),
    ([f"{GONE} {COPY} 1, max(n) FROM gone"], "aggregate max()", PER_BATCH),
    ([f"{GONE} {COPY} id, rank() OVER (ORDER BY n) FROM gone"], "window", PER_BATCH),
    ([f"{COPY} n, 1 FROM t WHERE :batch GROUP BY n", *ON_T], "GROUP BY", PER_BATCH),
    ([f"{COPY} DISTINCT ON (n) id, n FROM t WHERE :batch", *ON_T], "DISTINCT", PER_BATCH),
    ([f"{COPY} id, n FROM (SELECT * FROM t WHERE :batch) b FETCH FIRST ROW ONLY", *ON_T], "LIMIT", PER_BATCH),
    ([f"{GONE} {COPY} id, n FROM gone EXCEPT SELECT id, n FROM parts"], "EXCEPT", PER_BATCH),
    ([f"{GONE} {COPY} a.id, b.id FROM gone a, gone b"], "with themselves", PER_BATCH),
    (
        [f"{COPY} n, id FROM t WHERE :batch ORDER BY id DESC ON CONFLICT DO NOTHING", *ON_T],
        "ORDER BY",
        PER_BATCH,
    ),
    ([f"{COPY} id, n FROM t WHERE :batch FOR UPDATE SKIP LOCKED", *ON_T], "SKIP LOCKED", "leave it out"),
    ([f"{BUMP} WHERE :batch AND n = 1 OR n = 2"], "must be ANDed", "WHERE :batch AND (the rest)"),
    ([f"{BUMP} WHERE NOT :batch"], "must be ANDed", "WHERE :batch AND (the rest)"),
    ([f"{COPY} t.id, 1 FROM t JOIN parts p ON :batch", *ON_T], "must be ANDed", "WHERE :batch AND"),
    ([f"{BUMP} WHERE :batch AND :batch"], "only once", "WITH query"),
    ([f"{COPY} id, n FROM t WHERE :batch"], ":batch walks", "--table"),
    ([BUMP, "--table", "copy"], "--table names copy", "write :batch"),
    ([f"{COPY} a.id, b.n FROM t a JOIN t b USING (id) WHERE :batch", *ON_T], "joined to itself", "subquery"),
    (["DELETE FROM t"], "no filter", "--allow no-where"),
    (["DELETE FROM t WHERE :batch"], "no filter", "--allow no-where"),
    (["DELETE FROM t", "--allow", "self-read"], "no filter", "--allow no-where"),
    (["DELETE FROM t", "--allow", "nowhere"], "unknown --allow name", "'no-where'"),
    (
        ["DELETE FROM t WHERE id IN (SELECT id FROM public.t LIMIT 2)", *RANGE],
        "reads it again",
        "--method snapshot",
    ),
    (["UPDATE t SET n = (SELECT max(n) + 1 FROM outer_view)", *RANGE], "through outer_view", SELF_READ),
    (["UPDATE part SET n = (SELECT sum(n) FROM parts)", *RANGE], "through parts", SELF_READ),
    (["UPDATE copy c SET n = c.n + 1 FROM t WHERE :batch AND t.n = c.id", *ON_T], "would repeat", SELF_READ),
    (["DELETE FROM nodes WHERE up IS NULL", *RANGE], "nodes_up_fkey", SELF_READ),
    (["DELETE FROM nodes WHERE is_root", *RANGE], "nodes_up_fkey", SELF_READ),
    (["DELETE FROM people WHERE team IS NULL", *RANGE], "people_team_fkey", SELF_READ),
    (["DELETE FROM people WHERE id NOT IN (SELECT author FROM notes)", *RANGE], "reads notes", SELF_READ),
    (["DELETE FROM people WHERE id NOT IN (SELECT author FROM authors)", *RANGE], "reads notes", SELF_READ),
    ([f"WITH g AS (DELETE FROM threads WHERE id > 0 RETURNING id) {COPY} id FROM g"], "RETURNING", SELF_READ),
    (["UPDATE private SET n = 1"], "policy", "--allow row-security"),
    ([f"{BUMP} WHERE id IN (SELECT id FROM private)"], "policy", "--allow row-security"),
    ([BUMP, "--set", "statement_timeout=0"], "cannot change statement_timeout", "--batch-timeout"),
    ([BUMP, "--set", "work_mem=lots"], "rejects --set work_mem", '"lots"'),
    ([BUMP, "--set", "work_mem"], "--set cannot be", "SETTING=VALUE"),
]

CHAINED_QUERIES = ", ".join(f"q{n + 1} AS (TABLE q{n})" for n in range(300))
TOO_DEEP = {
    "additions": "UPDATE t SET n = n" + "+1" * 100_000,
    "fewer additions": "UPDATE t SET n = n" + "+1" * 1000,
    "brackets": f"UPDATE t SET n = {'(' * 20_000}1{')' * 20_000}",
    "negations": f"DELETE FROM t WHERE {'NOT ' * 20_000}true",
    "casts": "UPDATE t SET n = n" + "::int" * 20_000,
    "unions": f"DELETE FROM t WHERE (id, n) IN (SELECT 1, 1{' UNION SELECT 1, 1' * 10_000})",
    "joins": f"DELETE FROM t USING copy{' JOIN copy ON true AND true' * 10_000} WHERE true",
    "subqueries": f"UPDATE t SET n = {'(SELECT ' * 900}1{')' * 900}",
    "queries": f"WITH q0 AS (DELETE FROM t WHERE n = 0 RETURNING id), {CHAINED_QUERIES} {COPY} id FROM q300",
}


@pytest.fixture(scope="module")
def tables(server: Cluster) -> Iterator[Database]:
    """Shared, as a refusal changes nothing."""
    with server.database() as database:
        database.execute(TABLES)
        yield database


@pytest.mark.parametrize(("arguments", "cause", "way_out"), CASES, ids=[" ".join(case[0]) for case in CASES])
def test_a_refusal_names_its_cause_and_the_way_out(
    tables: Database, arguments: list[str], cause: str, way_out: str
) -> None:
    message = refusal(tables, "enqueue", *arguments)
    assert cause in message
    assert way_out in message


@pytest.mark.parametrize("command", ["run", "plan"])
def test_run_and_plan_refuse_what_enqueue_refuses(tables: Database, command: str) -> None:
    assert refusal(tables, command, "DELETE FROM t") == refusal(tables, "enqueue", "DELETE FROM t")
    assert tables.value("SELECT count(*) FROM t") == 9


@pytest.mark.parametrize("kind", TOO_DEEP)
def test_nesting_beyond_the_parser_is_refused(tables: Database, kind: str) -> None:
    assert "nested too deeply" in refusal(tables, "enqueue", TOO_DEEP[kind])


@pytest.mark.parametrize("size", [1024 * 1024, 5 * 1024 * 1024])
def test_a_statement_over_a_megabyte_is_refused(tables: Database, size: int) -> None:
    assert "over 1 MB" in refusal(tables, "enqueue", "-f", "-", input=f"UPDATE t SET tag = '{'x' * size}'")


def test_a_key_that_only_a_child_lets_be_null_is_refused(db: Database) -> None:
    db.execute("""
        CREATE TABLE elder (id int, n int);
        CREATE TABLE heir () INHERITS (elder);
        CREATE UNIQUE INDEX ON elder (id);
        INSERT INTO heir VALUES (NULL, 0)""")
    assert "may be NULL" in refusal(db, "enqueue", "UPDATE elder SET n = n + 1")


def test_a_backslash_that_psql_would_take_for_an_escape_is_refused(db: Database) -> None:
    db.execute(f"{TABLES}; ALTER DATABASE {db.name} SET standard_conforming_strings = off")
    message = refusal(db, "enqueue", r"UPDATE t SET tag = 'a\tb'")
    assert "standard_conforming_strings is off" in message
    assert "E'...'" in message
    run_and_compare(db, r"UPDATE t SET tag = E'a\tb' || $$\n$$")


def test_allow_lifts_each_of_its_three_refusals(db: Database) -> None:
    db.execute(TABLES)
    assert run_and_compare(db, "UPDATE private SET n = n + 1", "--allow", "row-security")["rows_changed"] == 3
    duplicates = "DELETE FROM t a USING t b WHERE a.id % 3 = b.id % 3 AND a.id > b.id"
    assert run_and_compare(db, duplicates, "--allow", "self-read", "--batch-size", 2)["rows_changed"] == 6
    assert run_and_compare(db, "DELETE FROM t", "--allow", "self-read,no-where")["rows_changed"] == 3


@pytest.mark.parametrize(
    "condition",
    ["code IS NOT NULL", "NOT t.code IS NULL", "code < 3 OR 7 <= code", "code IN (SELECT id FROM copy)"],
)
def test_a_filter_that_rules_null_out_admits_a_nullable_key(tables: Database, condition: str) -> None:
    result = tables.cli("plan", f"{BUMP} WHERE {condition}", "--key", "code")
    assert "by the index t_code_key" in result.stdout, result.stderr
