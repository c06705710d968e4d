"""Generated joins, self-reads and copies, by every method that accepts them, against the single statement."""

import os
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support.methods import METHODS, run_by_every_method

# For a longer search, set this to a few hundred. It is the seed too.
EXAMPLES = int(os.environ.get("METHOD_EXAMPLES", "10"))

KEYS = [
    "ALTER TABLE t ADD PRIMARY KEY (id)",
    "ALTER TABLE t ADD PRIMARY KEY (g, id)",
    "CREATE UNIQUE INDEX ON t (id DESC, n)",
]

# Each statement has one possible result: a join finds at most one row to assign from, and every order is total.
GRAMMAR = {
    "statement": [
        "UPDATE t SET n = {value} WHERE {filter}",
        "UPDATE t SET n = {value} + j.v FROM {one_each} WHERE j.k = t.{column} AND ({filter})",
        "UPDATE t SET (n, m) = (SELECT max(v), count(*) FROM {many} WHERE j.k = t.{column}) WHERE {filter}",
        "WITH c AS (SELECT * FROM {one_each}) UPDATE t SET n = v, m = n FROM c WHERE k = id AND v {sign} t.{column}",
        "DELETE FROM t WHERE {filter}",
        "DELETE FROM t USING {many} WHERE j.k = t.{column} AND (j.v {sign} t.n OR {test})",
        "WITH gone AS (DELETE FROM t WHERE {filter} RETURNING *) INSERT INTO copied SELECT id, n FROM gone",
        "INSERT INTO copied SELECT id, {value} FROM t WHERE {filter}",
        "INSERT INTO copied SELECT t.id, j.v FROM t {join} {many} ON j.k = t.{column}",
        "INSERT INTO copied SELECT g, sum({value}) FROM t WHERE {filter} GROUP BY g",
        "INSERT INTO numbered SELECT t.{column}, id FROM t WHERE {filter} ORDER BY {order} ON CONFLICT DO NOTHING",
    ],
    "filter": ["{test}", "{test} AND {test}", "{test} OR {test}", "NOT ({test})"],
    "test": [
        "t.{column} {sign} {number}",
        "t.n IS NULL",
        "t.{column} {sign} {scalar}",
        "t.{column} {not} IN (SELECT k FROM {many} WHERE v {sign} {number})",
        "{not} EXISTS (SELECT FROM {many} WHERE j.k = t.{column} AND j.v {sign} t.g)",
    ],
    "value": [
        "t.n + 1",
        "t.g",
        "{scalar}",
        "t.n + coalesce({scalar}, 0)",
        "coalesce(t.n, {scalar})",
        "CASE WHEN {test} THEN {scalar} ELSE t.n - 1 END",
    ],
    "scalar": [
        "(SELECT count(*) FROM {many} WHERE j.k {sign} t.{column})",
        "(SELECT v FROM {one_each} WHERE k = t.{column})",
    ],
    "many": ["o j", "o j", "{one_each}", "(SELECT g AS k, n AS v FROM t) j"],
    "one_each": [
        "(SELECT k, sum(v) AS v FROM o GROUP BY k) j",
        "(SELECT DISTINCT ON (k) k, v FROM o ORDER BY k, v) j",
        "(SELECT k, rank() OVER (ORDER BY min(v)) AS v FROM o GROUP BY k) j",
        "(SELECT id AS k, row_number() OVER (PARTITION BY g ORDER BY {order}) AS v FROM t) j",
        "(SELECT id + 1 AS k, n AS v FROM t ORDER BY {order} LIMIT 6) j",
    ],
    "order": ["id", "id DESC", "n, id"],
    "join": ["JOIN", "LEFT JOIN", "RIGHT JOIN"],
    "column": ["id", "id", "g", "n"],
    "sign": ["<", "=", ">=", "<>"],
    "not": ["", "NOT"],
    "number": ["1", "3", "5"],
}


class Rules(dict):
    """For `format_map`, which then expands each placeholder anew."""

    def __init__(self, random):
        self.random = random

    def __missing__(self, name):
        return self.random.choice(GRAMMAR[name]).format_map(self)


@st.composite
def cases(draw):
    # Hypothesis's own choices lean to the first of each list, and so few examples need variety.
    random = draw(st.randoms(use_true_random=True))

    def value():
        return random.choice(["NULL", *range(8)])

    rows = ", ".join(f"({key}, {random.randrange(4)}, {value()})" for key in random.sample(range(14), 10))
    others = ", ".join(f"({value()}, {value()})" for _ in range(12))
    setup = f"""
        CREATE TABLE t (id int NOT NULL, g int NOT NULL, n int, m int);
        CREATE TABLE o (k int, v int);
        CREATE TABLE copied (k int, v int);
        CREATE TABLE numbered (k int UNIQUE, v int, number serial);
        INSERT INTO t VALUES {rows};
        INSERT INTO o VALUES {others};
        {random.choice(KEYS)}"""
    options = "--batch-size", random.choice([2, 3, 7]), "--parallel", random.choice([1, 1, 2])
    return setup, Rules(random)["statement"], *options


def test_every_method_leaves_what_the_single_statement_leaves(shared):
    ran = Counter()

    @seed(EXAMPLES)
    @settings(
        max_examples=EXAMPLES,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    def check(case):
        ran.update(run_by_every_method(shared, *case))

    check()
    assert all(ran[method] >= 3 for method in METHODS), ran
