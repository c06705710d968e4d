"""Any indexed key is walked once over, and a batch reads no more at the end of a table than at its start."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pytest

from bgops.db.session import Connection, Result
from tests.support import Cluster, Database
from tests.support.oracle import run_and_compare, start_over

BUMP = "UPDATE t SET n = n + 1"
TYPES = """
    CREATE TYPE size AS ENUM ('small', 'medium', 'large', 'huge');
    CREATE DOMAIN fit AS size;
    CREATE DOMAIN code AS varchar(3) CHECK (VALUE <> '');
    CREATE DOMAIN short_code AS code;
    CREATE TYPE pair AS (a int, b text);
"""

# Values that their type holds to be equal, such as 1.0 and 1.00, are there on purpose.
VALUES = {
    "smallint": ["-32768", "-1", "0", "32767"],
    "bigint": ["-9223372036854775808", "0", "1000000000000000", "9223372036854775807"],
    "numeric": ["1.0", "1.00", "1", "NaN", "-Infinity", "1" * 40 + ".1", "1" * 40 + ".2"],
    "numeric(4, 1)": ["-0.1", "0.1", "999.9"],
    "real": ["0.1", "0.10000001", "-0", "0", "3.4e38", "NaN"],
    "float8": ["0.30000000000000004", "0.3", "5e-324", "Infinity"],
    "money": ["-1234.5", "0", "1000000"],
    "bool": ["false", "true"],
    "text": ["", " ", "NULL", "a'b", 'a"b', "a\\", "{x,y}", "%s", "line\nbreak", "é", "📚"],
    "char(3)": ["U", "US", "US ", "USA", "USB"],
    '"char"': ["A", "a", "z"],
    "name": ["a", "B", "c d"],
    "bytea": ["", "\\x00", "\\x0000", "\\x5c", "\\xff"],
    "bit(3)": ["000", "001", "100", "101"],
    "uuid": ["0" * 32, "8" + "0" * 31, "f" * 32],
    "date": ["0044-03-15 BC", "2024-03-04", "2024-04-03", "infinity"],
    "timestamp": ["-infinity", "2024-03-04 00:00:00.000001", "2024-03-04 00:00:00.000002"],
    "timestamptz": ["1850-01-01 00:00+00", "2024-10-27 00:30+00", "2024-10-27 01:30+00", "infinity"],
    "timetz": ["00:00+14", "12:00+01", "11:00+00", "24:00-12"],
    "interval": ["-1 day +1 hour", "-1 day -1 hour", "24 hours", "1 day", "30 days", "1 mon", "-0.5 sec"],
    "inet": ["10.0.0.1", "10.0.0.1/8", "9.0.0.0", "::1"],
    "int[]": ["{}", "{1}", "{1,NULL}", "{1,2}", "[0:1]={1,2}", "{{1},{2}}"],
    "text[]": ['{""}', '{"a,b"}', '{"NULL"}', "{NULL}"],
    "int4range": ["empty", "(,3)", "[1,2)", "[1,)"],
    "jsonb": ["null", '"a"', "1.0", "1", "[]", '{"a": 1}'],
    "size": ["small", "medium", "large", "huge"],
    "fit": ["small", "medium", "large", "huge"],
    "short_code": ["a", "ab", "abc"],
    "pair": ["(1,a)", "(1,)", "(,)", '(2,"x y")'],
}
EXTENSION_VALUES = {
    "ext.citext": ["a", "A", "b", "B", "Z", "_"],
    "ext.ltree": ["a", "a.b", "a.b.c", "ab"],
    'text COLLATE "sv-x-icu"': ["a", "B", "z", "Å", "ä", "_a"],
    "text COLLATE ext.caseless": ["a", "A", "á", "b", "B"],
}
INDEXES = [
    "k DESC, id DESC",
    "k, id DESC",
    "k DESC NULLS LAST, id NULLS FIRST",
    "k text_pattern_ops, id",
    "k text_pattern_ops DESC, id",
    'k COLLATE "C", id',
]


@pytest.fixture(scope="module")
def shared(server: Cluster) -> Iterator[Database]:
    """Its defaults print keys in forms that do not read back."""
    with server.database() as database:
        for setting in (
            "DateStyle = 'SQL, DMY'",
            "TimeZone = 'Asia/Kolkata'",
            "IntervalStyle = sql_standard",
            "extra_float_digits = 0",
            "bytea_output = escape",
        ):
            database.execute(f"ALTER DATABASE {database.name} SET {setting}")
        yield database


@pytest.fixture(scope="module")
def extended(icu_server: Cluster) -> Iterator[Database]:
    """The extensions' operators are not on the search path."""
    with icu_server.database() as database:
        database.execute("""
            CREATE SCHEMA ext; CREATE EXTENSION citext SCHEMA ext; CREATE EXTENSION ltree SCHEMA ext;
            CREATE COLLATION ext.caseless (provider = icu, locale = 'und-u-ks-level1', deterministic = false)""")
        yield database


def fill(db: Database, kind: str, values: list[str], index: str = "k, id") -> Database:
    """Three rows for each value, with ids that interleave those of equal values."""
    start_over(db, f"{TYPES} CREATE TABLE t (k {kind} NOT NULL, id int NOT NULL, n int DEFAULT 0)")
    db.execute(f"CREATE UNIQUE INDEX ON t ({index})")
    rows = ", ".join(f"($${value}$$, {n})" for n, value in enumerate(values * 3))
    db.execute(f"INSERT INTO t VALUES {rows}")
    return db


def walk_with_and_without_ties(db: Database, rows: int) -> None:
    whole = run_and_compare(db, BUMP, "--batch-size", 4)
    assert (whole["rows_examined"], whole["batches"]) == (rows, -(-rows // 4))
    assert run_and_compare(db, BUMP, "--batch-size", 2, "--key", "k")["rows_examined"] == rows


@pytest.mark.parametrize("kind", VALUES)
def test_each_row_is_met_once_whatever_the_type_of_its_key(shared: Database, kind: str) -> None:
    walk_with_and_without_ties(fill(shared, kind, VALUES[kind]), 3 * len(VALUES[kind]))


@pytest.mark.parametrize("kind", EXTENSION_VALUES)
def test_a_key_is_compared_by_its_own_operators_and_collation(extended: Database, kind: str) -> None:
    walk_with_and_without_ties(fill(extended, kind, EXTENSION_VALUES[kind]), 3 * len(EXTENSION_VALUES[kind]))


@pytest.mark.parametrize("index", INDEXES)
def test_a_key_is_walked_in_the_order_of_its_index(extended: Database, index: str) -> None:
    walk_with_and_without_ties(fill(extended, 'text COLLATE "en-x-icu"', list("aBcD_é"), index), 18)


def test_a_row_key_with_null_fields_is_not_taken_for_null(shared: Database) -> None:
    fill(shared, "pair", VALUES["pair"]).execute("ALTER TABLE t ALTER k DROP NOT NULL")
    assert run_and_compare(shared, f"{BUMP} WHERE k > '(0,a)'::pair", "--batch-size", 2)["rows_changed"] == 12


@pytest.mark.parametrize("rows", [0, 1])
def test_a_table_can_have_one_row_or_none(shared: Database, rows: int) -> None:
    start_over(shared, "CREATE TABLE t (id int PRIMARY KEY, n int)")
    shared.execute("INSERT INTO t SELECT 0, 0 FROM generate_series(1, %s)", [rows])
    report = run_and_compare(shared, BUMP, may_do_nothing=True)
    assert (report["status"], report["rows_changed"], report["progress"]) == ("finished", rows, 1)


def test_inheritance_children_may_repeat_the_primary_key(shared: Database) -> None:
    start_over(shared, "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE heir () INHERITS (t)")
    shared.execute("""
        INSERT INTO t SELECT generate_series(1, 6), 0;
        INSERT INTO heir SELECT g / 2, 0 FROM generate_series(0, 17) g""")
    assert run_and_compare(shared, BUMP, "--batch-size", 2)["rows_examined"] == 24
    assert run_and_compare(shared, "UPDATE ONLY t SET n = n + 1", "--batch-size", 2)["rows_examined"] == 6


TENANTS = """
    CREATE TABLE t (tenant int, id int, n int DEFAULT 0, PRIMARY KEY (tenant, id));
    INSERT INTO t SELECT tenant, id FROM generate_series(1, 5) tenant, generate_series(1, 10) id"""
NARROWING = {
    "tenant = 2": 10,
    "2 = t.tenant AND (id > 3 AND n = 0)": 7,
    "tenant IN (2) AND id BETWEEN 4 AND 6": 3,
    "tenant BETWEEN SYMMETRIC 4 AND 3": 20,
    "tenant IN (1, 5)": 20,
    "tenant = ANY ('{2, 4}')": 20,
    "tenant < 2.5": 20,
    "tenant > sign(extract(year FROM now()))::int * 4": 10,
    "CASE WHEN id > 1 AND id < 9 THEN true END AND tenant >= 5": 10,
    "tenant = 9": 0,
    "tenant = NULL": 0,
    "tenant = 2 OR id = 1": 50,
    "NOT tenant < 5": 50,
    "tenant NOT IN (1, 5)": 50,
    "tenant NOT BETWEEN 2 AND 4": 50,
    "tenant < id": 50,
    "tenant < 2 + 0 * random()": 50,
    "tenant = (SELECT 2)": 50,
    "id = 3": 50,
}


@pytest.mark.parametrize("condition", NARROWING)
def test_only_terms_that_bound_the_leading_columns_narrow_the_walk(shared: Database, condition: str) -> None:
    start_over(shared, TENANTS)
    report = run_and_compare(shared, f"{BUMP} WHERE {condition}", "--batch-size", 13, may_do_nothing=True)
    assert report["rows_examined"] == NARROWING[condition]


def test_the_range_is_fixed_at_enqueue(db: Database) -> None:
    db.execute(TENANTS)
    db.cli("enqueue", BUMP, "--batch-size", 20)
    db.execute("INSERT INTO t VALUES (5, 11), (6, 1), (3, 11)")
    assert db.cli("schedule").returncode == 0
    assert db.rows("SELECT tenant, id FROM t WHERE n <> 1 ORDER BY 1") == [(5, 11), (6, 1)]


@pytest.fixture(scope="module")
def million(server: Cluster) -> Iterator[Database]:
    """Four tenants of 250,000 rows."""
    with server.database() as database:
        database.execute("""
            CREATE UNLOGGED TABLE big WITH (autovacuum_enabled = false) AS
            SELECT g AS serial, g / 250000 AS tenant, g % 250000 AS id, 0 AS n FROM generate_series(0, 999999) g;
            ALTER TABLE big ADD PRIMARY KEY (tenant, id), ADD UNIQUE (serial), ALTER serial SET NOT NULL;
            ANALYZE big""")
        yield database


def pages_of_a_batch(db: Database, after: list[int], *arguments: str) -> int:
    """Runs one batch of 200 rows from that cursor, and adds up the pages that its queries on the table read."""
    operation = int(db.cli("enqueue", *arguments, "--again", "--batch-size", 200, "--canary", 200).stdout)
    moved = (
        "UPDATE bgops.background_operation_jobs SET after_key = %s, cursor_key = %s WHERE operation_id = %s"
    )
    db.execute(moved, [list(map(str, after))] * 2 + [operation])
    plans: list[Any] = []
    send = Connection.run

    def explain_and_send(connection: Connection, text: str) -> Result:
        query = text.rpartition("; ")[2]
        # Only a canary looks up its rows' places, and only the first batch takes a sample.
        if re.match(r'UPDATE big |SELECT .* FROM "big" ', query) and not re.search(
            "AS place|TABLESAMPLE", query
        ):
            with connection.rolled_back():
                plans.extend(
                    send(connection, f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}").rows[0].values()
                )
        return send(connection, text)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "run", explain_and_send)
        report = json.loads(db.cli("finalize", operation, "--json").stdout)
    assert db.cli("cancel", operation).returncode == 0
    assert (report["batches"], report["rows_changed"]) == (1, 200)
    # What a write costs depends on the free space near its rows, so only the finding of them is counted.
    scans = [
        top["Plans"][0] if top["Node Type"] == "ModifyTable" else top for top in (p[0]["Plan"] for p in plans)
    ]
    assert len(scans) >= 2
    return sum(scan["Shared Hit Blocks"] + scan["Shared Read Blocks"] for scan in scans)


@pytest.mark.parametrize(
    ("arguments", "cursors"),
    [
        (["", "--key", "serial"], [[5000], [510_000], [999_000]]),
        ([""], [[0, 9000], [2, 120_000], [3, 248_000]]),
        (["WHERE tenant = 1"], [[1, 10], [1, 125_000], [1, 249_000]]),
        ([""], [[0, 249_900], [2, 249_900]]),
    ],
    ids=["one column", "two columns", "inside one tenant", "across tenants"],
)
def test_a_batch_reads_as_few_pages_at_the_end_as_at_the_start(
    million: Database, arguments: list[str], cursors: list[list[int]]
) -> None:
    statement = f"UPDATE big SET n = n + 1 {arguments[0]}"
    pages = [pages_of_a_batch(million, cursor, statement, *arguments[1:]) for cursor in cursors]
    # A range may straddle a page boundary of the index and of the table. One tenant's index is 700 pages.
    assert max(pages) - min(pages) <= 12, pages
    assert max(pages) < 60, pages
