"""Over column types, statements and batch sizes, an undo restores every table exactly."""

import json
import os

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.oracle import contents, start_over

EXAMPLES = int(os.environ.get("UNDO_EXAMPLES", "12"))
ROWS = 8
VALUES = {
    "int": ["0", "-7"],
    "numeric": ["1.500", "NaN", "1e-30"],
    "float8": ["0.1", "1e308", "-0", "0.30000000000000004"],
    "real": ["0.1", "16777217"],
    "text": ["", "NULL", '(a,"b")', "{\\\\}", " é\n"],
    "char(4)": ["a", ""],
    "bpchar": ["a  ", "a"],
    "bit(3)": ["101", "000"],
    "bool": ["t", "f"],
    "bytea": ["\\x00ff", ""],
    "json": ['{"a": 1,  "a": 2}', "null"],
    "jsonb": ["null", '"x"', "1.10"],
    "int[]": ["[0:1]={1,NULL}", "{}", "{{1,2},{3,4}}"],
    "timestamptz": ["2020-03-04 05:06:07.000001+05:30", "infinity", "0044-03-15 BC"],
    "date": ["2020-03-04", "-infinity"],
    "interval": ["-1 mon +2 days -3 sec", "24 hours"],
    "inet": ["10.0.0.1", "10.0.0.1/8"],
    "point": ["(0.1,0.2)"],
    "numrange": ["empty", "(1.0,2.50]"],
    "mood": ["sad", "so so"],
    "pair": ["(,)", '(1,"")'],
    "positive": ["1"],
}
TYPES = """
CREATE TYPE mood AS ENUM ('sad', 'so so'); CREATE TYPE pair AS (a int, b text);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);"""
KEYS = {
    "id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY": "",
    "id float8 PRIMARY KEY DEFAULT random()": "",
    "id timestamptz DEFAULT clock_timestamp(), PRIMARY KEY (id, n)": " PARTITION BY HASH (n)",
}
STATEMENTS = [
    ("UPDATE t SET a = NULL WHERE n % 3 <> 0", ()),
    ("UPDATE t SET a = o.a, b = DEFAULT FROM t o WHERE o.n = t.n + 1", ()),
    ("UPDATE t SET (a, b) = (SELECT a, b FROM other WHERE other.n = 9 - t.n)", ("--method", "list")),
    ("DELETE FROM t WHERE n > 2", ()),
    ("DELETE FROM t WHERE n IN (SELECT n + 2 FROM t)", ()),
    ("DELETE FROM tree WHERE n > 1", ()),
    ("DELETE FROM owner WHERE n % 2 = 0", ("--cascade",)),
    ("INSERT INTO other SELECT n + 4, a, b FROM t ON CONFLICT DO NOTHING", ()),
    ("INSERT INTO tree SELECT n + 20, n + 19 + (n = 1)::int, a FROM t ORDER BY n", ("--method", "snapshot")),
    (
        "WITH gone AS (DELETE FROM t WHERE n > 3 RETURNING n + 50, a, b) INSERT INTO other SELECT * FROM gone",
        (),
    ),
    (
        "UPDATE t SET a = NULL WHERE n < 6; UPDATE t SET b = NULL, a = DEFAULT; DELETE FROM t WHERE n % 2 = 0",
        (),
    ),
]
SETTINGS = [
    (),
    ("--set", "datestyle=German", "--set", "extra_float_digits=-3", "--set", "intervalstyle=sql_standard"),
]


@st.composite
def setups(draw):
    kinds = [draw(st.sampled_from(sorted(VALUES))) for _ in "ab"]
    key = draw(st.sampled_from(sorted(KEYS)))

    def cell(kind):
        value = draw(st.sampled_from([*VALUES[kind], None]))
        return "NULL" if value is None else f"$${value}$$"

    rows = ", ".join(f"({n}, {cell(kinds[0])}, {cell(kinds[1])})" for n in range(1, ROWS + 1))
    columns = f"a {kinds[0]}, b {kinds[1]}"
    partitions = [
        f"CREATE TABLE t{r} PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER {r});" for r in (0, 1)
    ]
    return f"""{TYPES}
        CREATE TABLE t (n int NOT NULL, {columns}, twice int GENERATED ALWAYS AS (n * 2) STORED, {key}){KEYS[key]};
        {"".join(partitions) if KEYS[key] else ""}
        INSERT INTO t (n, a, b) VALUES {rows};
        CREATE TABLE other (n int PRIMARY KEY, {columns}); INSERT INTO other SELECT n, a, b FROM t;
        CREATE TABLE tree (n int PRIMARY KEY, above int REFERENCES tree, a {kinds[0]});
        INSERT INTO tree SELECT n, nullif(n / 2, 0), a FROM t;
        CREATE TABLE owner (n int PRIMARY KEY, best int); INSERT INTO owner SELECT n, n FROM t;
        CREATE TABLE owned (n int PRIMARY KEY, owner int REFERENCES owner ON DELETE CASCADE, a {kinds[0]});
        INSERT INTO owned SELECT n, n, a FROM t;
        ALTER TABLE owner ADD FOREIGN KEY (best) REFERENCES owned;
        CREATE TABLE keyless (owned int REFERENCES owned ON DELETE CASCADE, b {kinds[1]});
        CREATE INDEX ON keyless (owned);
        INSERT INTO keyless SELECT n / 2 + 1, b FROM t, generate_series(1, 2);
        CREATE TABLE fan (n int PRIMARY KEY, owner int REFERENCES owner ON DELETE SET NULL);
        INSERT INTO fan SELECT n, n FROM t"""


def tables(db):
    with db.session() as connection:
        return contents(connection)


def test_an_undo_restores_every_table_exactly(db):
    sizes, turn = st.sampled_from([1, 2, 3, 100]), iter(range(10**6))

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(setups(), sizes, sizes, st.sampled_from(SETTINGS))
    def check(setup, size, undo_size, given_settings):
        statement, options = STATEMENTS[next(turn) % len(STATEMENTS)]
        before = tables(start_over(db, setup))
        done = db.cli(
            "run",
            statement,
            *options,
            *given_settings,
            "--keep-undo",
            "1h",
            "--batch-size",
            size,
            "--again",
            "--json",
        )
        assert done.returncode == 0, done.stderr
        operation = json.loads(done.stdout)
        assert operation["rows_changed"]
        saved = db.cli("changes", operation["id"]).stdout.splitlines()
        assert len(saved) == sum(
            each["inserted"] + each["updated"] + each["deleted"] for each in operation["tables"]
        )
        undone = db.cli("undo", operation["id"], "--batch-size", undo_size)
        assert undone.returncode == 0, undone.stderr
        assert tables(db) == before

    check()
