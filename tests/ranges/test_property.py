"""Generated keys, rows, filters and batch sizes, against the single statement."""

from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

from tests.support import Database
from tests.support.oracle import run_and_compare, start_over

# Deadlines and health checks measure time, so they would fail on a busy machine.
SETTINGS = settings(
    max_examples=4, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def formatted(template: str, *parts: st.SearchStrategy[object]) -> st.SearchStrategy[str]:
    return st.tuples(*parts).map(lambda values: template.format(*values))


# Each type has few values, so that keys repeat and filters match. Some equal values are spelled in two ways.
VALUES = {
    "int": st.integers(-6, 6),
    "bigint": formatted("{}{}", st.integers(-9, 9), st.sampled_from(["", "0" * 15])),
    "numeric": formatted("{:.{}f}", st.integers(-4, 4).map(lambda n: n / 2), st.integers(1, 3)),
    "float8": st.integers(0, 9).map(lambda n: n * 0.1),
    "text": st.text("aB '\\%é", max_size=2),
    "char(2)": st.text("ab ", min_size=1, max_size=2),
    "uuid": st.integers(0, 15).map(lambda n: f"{n:x}" * 32),
    "bytea": st.binary(max_size=2).map(lambda data: "\\x" + data.hex()),
    "date": formatted("2024-{}-{}", st.integers(1, 3), st.integers(1, 3)),
    "timestamptz": formatted("2024-03-04 0{}:00:00.00000{}+0{}", *[st.integers(0, 2)] * 3),
    "interval": formatted("{} days {} hours", st.integers(-1, 1), st.sampled_from([0, 12, -12, 24, -24])),
    "int[]": st.text("12", max_size=3).map(lambda digits: "{" + ",".join(digits) + "}"),
}
CONSTANTS = {kind: formatted(f"$${{}}$$::{kind}", values) for kind, values in VALUES.items()}

COMPARISONS = [
    "{column} {sign} {a}",
    "{a} {sign} t.{column}",
    "{column} BETWEEN SYMMETRIC {a} AND {b}",
    "{column} IN ({a}, {b}, {c})",
    "{column} NOT IN ({a}, {b})",
    "v % 3 {sign} 1",
]
COMBINATIONS = ["{} AND {}", "{} OR {}", "({} OR {})", "NOT ({} AND {})"]
STATEMENTS = [
    "UPDATE t SET n = n + 1 WHERE {}",
    "UPDATE t SET n = n + 1 WHERE :batch AND ({}) RETURNING v",
    "WITH gone AS (DELETE FROM t WHERE {} RETURNING *) INSERT INTO moved TABLE gone",
]


@dataclass(frozen=True)
class Case:
    setup: str
    where: str
    statement: str
    options: tuple[object, ...]


@st.composite
def conditions(draw: st.DrawFn, kinds: list[str], depth: int = 2) -> str:
    if depth and draw(st.booleans()):
        operands = conditions(kinds, depth - 1)
        return draw(st.sampled_from(COMBINATIONS)).format(draw(operands), draw(operands))
    # A filter on the first column can narrow the walk, so that column is chosen most often.
    place = draw(st.sampled_from([0] * len(kinds) + list(range(len(kinds)))))
    a, b, c = (draw(CONSTANTS[kinds[place]]) for _ in range(3))
    sign = draw(st.sampled_from(["<=", "<", "=", ">", ">=", "<>"]))
    return draw(st.sampled_from(COMPARISONS)).format(column=f"k{place}", sign=sign, a=a, b=b, c=c)


@st.composite
def cases(draw: st.DrawFn, first_kind: str) -> Case:
    kinds = [first_kind, *draw(st.lists(st.sampled_from(list(VALUES)), max_size=2))]
    names = [f"k{place}" for place in range(len(kinds))]
    columns = ", ".join(f"{name} {kind} NOT NULL" for name, kind in zip(names, kinds, strict=True))
    order = ", ".join(name + draw(st.sampled_from(["", " DESC"])) for name in names)
    keys = draw(st.lists(st.tuples(*(CONSTANTS[kind] for kind in kinds)), min_size=15, max_size=50))
    # Hypothesis likes to repeat one value, and a table with a single key has no boundary between batches.
    assume(len({key[0] for key in keys}) > 3)
    rows = ", ".join(f"({', '.join(key)}, {v})" for v, key in enumerate(keys))
    setup = f"""
        CREATE TABLE t ({columns}, v int, n int DEFAULT 0);
        CREATE TABLE moved (LIKE t);
        CREATE {draw(st.sampled_from(["UNIQUE", ""]))} INDEX ON t ({order});
        INSERT INTO t VALUES {rows} ON CONFLICT DO NOTHING"""
    where = draw(conditions(kinds))
    options = {
        "--key": ",".join(names[: len(names) - draw(st.integers(0, len(names) - 1))]),
        "--batch-size": draw(st.sampled_from([2, 1, 3, 7, "adaptive"])),
        "--parallel": draw(st.sampled_from([1, 3])),
    }
    statement = draw(st.sampled_from(STATEMENTS)).format(where)
    return Case(setup, where, statement, tuple(word for pair in options.items() for word in pair))


# So few examples could miss a type, so each one leads the key in a test of its own.
@pytest.mark.parametrize("first_kind", VALUES)
def test_batches_leave_what_the_single_statement_leaves(shared: Database, first_kind: str) -> None:
    # With one seed for all types, they would all get the same shapes of index, filter and statement.
    @seed(first_kind)
    @settings(SETTINGS)
    @given(cases(first_kind))
    def check(case: Case) -> None:
        start_over(shared, case.setup)
        matches = shared.value(f"SELECT count(*) FROM t WHERE {case.where}")
        assume(matches > 1)
        assert run_and_compare(shared, case.statement, *case.options)["rows_changed"] == matches

    check()
