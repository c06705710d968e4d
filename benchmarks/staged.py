"""Statements whose rows are staged, on a table with a key and on one without, beside the plain statement."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Figure, interleaved, require, seasoned_cluster, seconds
from tests.support import Database

ROWS = 500_000
_TABLES = """
CREATE TABLE people WITH (autovacuum_enabled = false) AS
SELECT g::bigint AS id, md5((g % {distinct})::text) AS email, g % 5000 AS team, 0::bigint AS n
FROM generate_series(1, {rows}) g;
CREATE TABLE scores AS SELECT md5(g::text) AS email, g % 977 AS score FROM generate_series(0, {distinct}) g"""
_CONTENTS = "SELECT sum(hashtextextended(p::text, 0)) FROM people p"
DUPLICATES = "DELETE FROM people a USING people b WHERE a.email = b.email AND a.id > b.id"
UPDATES = {
    "a join with no index": "UPDATE people p SET n = s.score FROM scores s WHERE s.email = p.email",
    "numbering rows": """
        UPDATE people p SET n = r.n
        FROM (SELECT id, row_number() OVER (PARTITION BY team ORDER BY id) AS n FROM people) r WHERE r.id = p.id""",
    "a total for each group": """
        UPDATE people p SET n = g.n FROM (SELECT team, count(*) AS n FROM people GROUP BY team) g
        WHERE g.team = p.team""",
}


def _against_statement(
    name: str, template: Database, sql: str, factors: dict[int, float]
) -> Iterator[Figure]:
    """`factors` has the goal for each number of slots."""
    results = set()

    def on_a_copy(action: Callable[[Database], object]) -> float:
        with template.clone() as copy:
            copy.execute("CHECKPOINT", role="postgres")
            took = seconds(lambda: action(copy))
            results.add(copy.value(_CONTENTS))
            require(len(results) == 1, f"every run to leave the same rows: {sql}")
            return took

    def by_bgops(slots: int) -> float:
        return on_a_copy(lambda copy: copy.ok("run", sql, "--parallel", slots, fork=False, timeout=600))

    ways = {str(slots): partial(by_bgops, slots) for slots in factors}
    took = interleaved({"statement": lambda: on_a_copy(lambda copy: copy.execute(sql)), **ways})
    for slots, factor in factors.items():
        plain, ours = took["statement"], took[str(slots)]
        yield Figure(
            name if slots == 1 else f"  with --parallel {slots}",
            ours / plain,
            "times",
            at_most=round(factor + 1 / plain, 2),
            note=f"{ours:.2f} s against {plain:.2f} s",
        )


def measure() -> Iterator[Figure]:
    """The environment variable SHAPE limits it to the shapes whose names contain that text."""
    with seasoned_cluster() as cluster:
        for has_key in (True, False):
            template = cluster.database()
            template.execute(_TABLES.format(rows=ROWS, distinct=ROWS * 4 // 5))
            if has_key:
                template.execute("ALTER TABLE people ADD PRIMARY KEY (id)")
            template.execute("VACUUM (FREEZE, ANALYZE) people, scores")
            for shape, sql in {"removing duplicates": DUPLICATES, **UPDATES}.items():
                name, factors = (shape, {1: 1.5}) if has_key else (f"{shape}, with no key", {1: 2.0})
                if has_key and shape in UPDATES:
                    factors[2] = 1.0
                if os.environ.get("SHAPE", "") in name:
                    yield from _against_statement(name, template, sql, factors)
