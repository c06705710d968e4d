"""Random keys, rows, filters and batch sizes, against the single statement."""

import random
from collections.abc import Callable

import pytest

from tests.support import Database
from tests.support.oracle import run_and_compare, start_over

SEEDS = range(40)

VALUES: dict[str, Callable[[random.Random], object]] = {
    "int": lambda rng: rng.randint(-6, 6),
    "bigint": lambda rng: rng.randint(-9, 9) * 10 ** rng.choice([0, 15]),
    "numeric": lambda rng: f"{rng.randint(-4, 4) / 2:.{rng.randint(1, 3)}f}",
    "float8": lambda rng: rng.randint(0, 9) * 0.1,
    "text": lambda rng: "".join(rng.choices("aB '\\%é", k=rng.randint(0, 2))),
    "char(2)": lambda rng: "".join(rng.choices("ab ", k=rng.randint(1, 2))),
    "uuid": lambda rng: f"{rng.getrandbits(4):x}" * 32,
    "bytea": lambda rng: "\\x" + rng.randbytes(rng.randint(0, 2)).hex(),
    "date": lambda rng: f"2024-{rng.randint(1, 3)}-{rng.randint(1, 3)}",
    "timestamptz": lambda rng: (
        f"2024-03-04 0{rng.randint(0, 2)}:00:00.00000{rng.randint(0, 2)}+0{rng.randint(0, 2)}"
    ),
    "interval": lambda rng: f"{rng.randint(-1, 1)} days {rng.randint(-2, 2) * 12} hours",
    "int[]": lambda rng: "{" + ",".join(rng.choices("12", k=rng.randint(0, 3))) + "}",
}


def constant(rng: random.Random, kind: str) -> str:
    return f"$${VALUES[kind](rng)}$$::{kind}"


def condition(rng: random.Random, kinds: list[str], depth: int = 2) -> str:
    if depth and rng.random() < 0.5:
        form = rng.choice(["{} AND {}", "{} AND {}", "{} OR {}", "({} OR {})", "NOT ({} AND {})"])
        return form.format(condition(rng, kinds, depth - 1), condition(rng, kinds, depth - 1))
    place = rng.choice([0, rng.randrange(len(kinds))])
    column, sign = f"k{place}", rng.choice(["=", "<", "<=", ">", ">=", "<>"])
    a, b, c = (constant(rng, kinds[place]) for _ in range(3))
    return rng.choice(
        [
            f"{column} {sign} {a}",
            f"{a} {sign} t.{column}",
            f"{column} BETWEEN SYMMETRIC {a} AND {b}",
            f"{column} IN ({a}, {b}, {c})",
            f"{column} NOT IN ({a}, {b})",
            f"v % 3 {sign} 1",
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_batches_leave_what_the_single_statement_leaves(shared: Database, seed: int) -> None:
    rng = random.Random(seed)
    kinds = rng.choices(list(VALUES), k=rng.randint(1, 3))
    names = [f"k{place}" for place in range(len(kinds))]
    columns = ", ".join(f"{name} {kind} NOT NULL" for name, kind in zip(names, kinds, strict=True))
    order = ", ".join(name + rng.choice(["", "", " DESC"]) for name in names)
    rows = ", ".join(
        f"({', '.join(constant(rng, kind) for kind in kinds)}, {v})" for v in range(rng.randint(15, 50))
    )
    start_over(
        shared,
        f"""CREATE TABLE t ({columns}, v int, n int DEFAULT 0);
            CREATE TABLE moved (LIKE t);
            CREATE {rng.choice(["UNIQUE", ""])} INDEX ON t ({order});
            INSERT INTO t VALUES {rows} ON CONFLICT DO NOTHING""",
    )
    where = condition(rng, kinds)
    while not shared.value(f"SELECT count(*) > 1 FROM t WHERE {where}"):
        where = condition(rng, kinds)
    matches = shared.value(f"SELECT count(*) FROM t WHERE {where}")
    statement = rng.choice(
        [
            f"UPDATE t SET n = n + 1 WHERE {where}",
            f"UPDATE t SET n = n + 1 WHERE :batch AND ({where}) RETURNING v",
            f"WITH gone AS (DELETE FROM t WHERE {where} RETURNING *) INSERT INTO moved TABLE gone",
        ]
    )
    options = {
        "--key": ",".join(names[: rng.choice([len(names), rng.randint(1, len(names))])]),
        "--batch-size": rng.choice([1, 2, 3, 7, "adaptive"]),
        "--parallel": rng.choice([1, 1, 3]),
    }
    report = run_and_compare(shared, statement, *(word for pair in options.items() for word in pair))
    assert report["rows_changed"] == matches
