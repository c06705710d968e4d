"""At ten times the rows, no shape of statement, cascade or undo makes the server do more than 15 times the work.

`COST_EXAMPLES=300 pytest` draws more shapes.
"""

import math
import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from bgops.cascade import batch
from tests.cost import measuring

EXAMPLES = int(os.environ.get("COST_EXAMPLES", "3"))
SEED = int(os.environ.get("COST_SEED", "1"))
SMALL = 1000
BATCH = ("--batch-size", 100)

# `t` has {n} rows. Each refers to a row of `other`, which has as many.
STATEMENTS = {
    "join": "DELETE FROM t USING other o WHERE o.id = t.other AND o.v > 1",
    "join to one": "DELETE FROM t USING other o WHERE o.id = t.other AND o.id = 1",
    "semi-join": "DELETE FROM t WHERE other IN (SELECT id FROM other WHERE v > 1)",
    "orphans": "DELETE FROM t WHERE NOT EXISTS (SELECT FROM other o WHERE o.id = t.id)",
    "fill": "UPDATE t SET v = o.v FROM other o WHERE o.id = t.other",
    "join with no index": "UPDATE t SET v = o.v FROM other o WHERE o.name = t.name",
    "duplicates": "DELETE FROM t a USING t b WHERE a.twin = b.twin AND a.id > b.id",
    "oldest": "DELETE FROM t WHERE id < (SELECT max(id) FROM t) - {n} / 2",
    "unlike": "DELETE FROM t WHERE id <> (SELECT min(id) FROM t)",
    "numbering": "UPDATE t SET v = n FROM (SELECT id, rank() OVER (ORDER BY twin) n FROM t) r WHERE r.id = t.id",
    "totals": "UPDATE t SET v = g.n FROM (SELECT twin, count(*) AS n FROM t GROUP BY twin) g WHERE g.twin = t.twin",
    "move": """WITH gone AS (DELETE FROM t WHERE id > (SELECT avg(id) FROM t) RETURNING *)
               INSERT INTO archive SELECT id, v FROM gone""",
}
# The rows are spread thinly, because the planner rightly scans a table of a few pages.
TABLES = {
    "keyed": "CREATE TABLE t (id int PRIMARY KEY, {columns}) WITH (fillfactor = 10)",
    "keyless": "CREATE TABLE t (id int, {columns}) WITH (fillfactor = 10)",
    "partitioned": """CREATE TABLE t (id int PRIMARY KEY, {columns}) PARTITION BY HASH (id);
        CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0) WITH (fillfactor = 10);
        CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1) WITH (fillfactor = 10)""",
}
# Which of {of} parents the row `g` has.
SPREADS = {"even": "1 + g % {of}", "skewed": "CASE WHEN g % 10 > 0 THEN 1 ELSE 1 + g / 10 % {of} END"}

_CHILD = "REFERENCES {} ON DELETE CASCADE"
# What `t`, the lowest table, refers to, and how its rows do so. `other` belongs to `tenants`.
CASCADES = {
    "levels": (f"other int {_CHILD.format('other')}", "other = {spread}"),
    "diamond": (
        f"other int {_CHILD.format('other')}, tenant int {_CHILD.format('tenants')}",
        "other = {spread}, tenant = 1",
    ),
    "set null": ("other int REFERENCES other ON DELETE SET NULL", "other = {spread}"),
    "tree": (
        f"other int {_CHILD.format('other')}, parent int {_CHILD.format('t')}",
        "other = CASE g WHEN 1 THEN 1 END, parent = nullif((g + 3) / 5, 0)",
    ),
    "chain": (
        f"other int {_CHILD.format('other')}, parent int {_CHILD.format('t')}",
        "other = CASE g WHEN 1 THEN 1 END, parent = nullif(g - 1, 0)",
    ),
    "replies": (
        f"other int {_CHILD.format('other')}, parent int REFERENCES t ON DELETE SET NULL",
        "other = {spread}, parent = nullif(g / 2, 0)",
    ),
}


@pytest.fixture(autouse=True)
def no_work_by_the_clock(monkeypatch):
    """A long chain is followed to its root again once a second, which would make the counts depend on the machine."""
    monkeypatch.setattr(batch, "_DEEP_PATH_SECONDS", math.inf)


def create(table, columns):
    return TABLES[table].format(columns=f"{columns}, filler text DEFAULT repeat('.', 80)")


def for_statement(table, spread, n):
    return f"""
        CREATE TABLE other (id int PRIMARY KEY, v int, name text) WITH (fillfactor = 10);
        CREATE TABLE archive (id int PRIMARY KEY, v int);
        INSERT INTO other SELECT g, g % 5 + 1, 'n' || g FROM generate_series(1, {n}) g;
            UPDATE other SET v = 2 WHERE id = 1;
        {create(table, "other int, twin int, v int, name text")};
        INSERT INTO t SELECT g, {SPREADS[spread].format(of=n // 10)}, g / 2, 0, 'n' || g / 10
            FROM generate_series(1, {n}) g;
        CREATE INDEX ON t (other); CREATE INDEX ON t (twin)"""


def for_cascade(shape, table, spread, n):
    links, values = CASCADES[shape]
    table = "keyed" if table == "keyless" and "parent" in links else table
    assigned = dict(
        each.split(" = ", 1) for each in values.replace(", t", ";t").replace(", p", ";p").split(";")
    )
    selected = ", ".join(assigned.values()).format(spread=SPREADS[spread].format(of=n // 10))
    return f"""
        CREATE TABLE tenants (id int PRIMARY KEY); INSERT INTO tenants SELECT generate_series(1, {n // 10});
        CREATE TABLE other (id int PRIMARY KEY, tenant int {_CHILD.format("tenants")}); CREATE INDEX ON other (tenant);
        INSERT INTO other SELECT g, greatest(g - {n // 10} + 1, 1) FROM generate_series(1, {n // 5 - 1}) g;
        {create(table, links)}; {"".join(f"CREATE INDEX ON t ({name});" for name in assigned)}
        INSERT INTO t SELECT g, {selected} FROM generate_series(1, {n}) g"""


def require_linear(server, setup, commands, *, is_analyzed):
    """The two functions are given the number of rows."""
    found = []
    for n in (SMALL, 10 * SMALL):
        with server.database() as db:
            db.execute(f"{setup(n)}; {'ANALYZE other, t' if is_analyzed else ''}")
            found.append([measuring.of(db, *command, *BATCH) for command in commands(n)])
    for command, small, large in zip(commands(SMALL), *found, strict=True):
        # Hashing a small table can take fewer pages than the one index lookup for each row that a large one needs.
        growth = round(large.pages / max(small.pages, 4 * SMALL), 1), round(large.rows / small.rows, 1)
        assert max(growth) <= 15, (
            f"{growth}, to {large.pages} pages and {large.rows} rows, for {command}, "
            f"most of it in: {large.worst[-1500:]}"
        )


def check_statement(server, shape, table, spread, is_analyzed):
    def commands(n):
        return [("run", STATEMENTS[shape].format(n=n))]

    require_linear(server, lambda n: for_statement(table, spread, n), commands, is_analyzed=is_analyzed)


def check_cascade(server, shape, table, spread, is_analyzed):
    run = ("run", "DELETE FROM tenants WHERE id = 1", "--cascade")
    commands = (
        [run] if (shape, table) == ("set null", "keyless") else [(*run, "--keep-undo", "1h"), ("undo", 1)]
    )
    require_linear(
        server, lambda n: for_cascade(shape, table, spread, n), lambda _: commands, is_analyzed=is_analyzed
    )


@pytest.mark.parametrize(
    ("check", "shape", "table"),
    [
        (check_statement, "join", "keyless"),
        (check_statement, "duplicates", "keyed"),
        (check_cascade, "tree", "keyed"),
        (check_cascade, "chain", "keyed"),
    ],
)
def test_a_shape_that_the_planner_misjudges(icu_server, check, shape, table):
    check(icu_server, shape, table, "skewed", True)


@seed(SEED)
@settings(
    max_examples=EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(
    st.sampled_from(
        [*((check_statement, each) for each in STATEMENTS), *((check_cascade, each) for each in CASCADES)]
    ),
    st.sampled_from(list(TABLES)),
    st.sampled_from(list(SPREADS)),
    st.booleans(),
)
def test_a_drawn_shape(icu_server, work, table, spread, is_analyzed):
    check, shape = work
    check(icu_server, shape, table, spread, is_analyzed)
