"""Over random graphs of foreign keys and random rows, `--cascade` leaves what PostgreSQL's own DELETE leaves."""

import json
import os
from dataclasses import dataclass

import psycopg
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.oracle import contents, start_over

EXAMPLES = int(os.environ.get("CASCADE_EXAMPLES", "15"))
ROWS = 6
ACTIONS = ["CASCADE"] * 4 + ["SET NULL", "SET DEFAULT", "NO ACTION"]
FILTERS = ["id = 1", "id <= 2", "id % 2 = 0", "id IN (SELECT min(id) FROM t0)", "true"]
KEYS = {
    "plain": ", PRIMARY KEY (id, word), UNIQUE (id))",
    "composite": ", PRIMARY KEY (word, id))",
    "partitioned": ", PRIMARY KEY (id)) PARTITION BY HASH (id)",
    "none": ")",
}

# Notes the most rows that one transaction writes to one table, and each table's totals.
AUDIT = """
CREATE SCHEMA IF NOT EXISTS audit;
DROP TABLE IF EXISTS audit.writes;
CREATE TABLE audit.writes (xact xid8, name text, verb text, id int);
CREATE OR REPLACE FUNCTION audit.note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO audit.writes VALUES (pg_current_xact_id(), TG_ARGV[0], TG_OP, OLD.id); RETURN NULL; END $$;
"""


@dataclass
class Link:
    child: int
    parent: int
    action: str
    parents: list[int | None]  # of each of the child's rows


@dataclass
class Case:
    kinds: list[str]
    links: list[Link]
    filter: str
    batch_size: int
    is_audited: bool  # bgops stages more rows where there are triggers

    @property
    def setup(self):
        statements = []
        for n, kind in enumerate(self.kinds):
            statements.append(f"CREATE TABLE t{n} (id int NOT NULL, word text NOT NULL{KEYS[kind]}")
            if kind == "partitioned":
                statements += [
                    f"CREATE TABLE t{n}_{r} PARTITION OF t{n} FOR VALUES WITH (MODULUS 2, REMAINDER {r})"
                    for r in (0, 1)
                ]
            statements.append(f"""INSERT INTO t{n} SELECT g, 'a "' || g FROM generate_series(1, {ROWS}) g""")
        for n, link in enumerate(self.links):
            own, other = (
                (f"w{n}, r{n}", "word, id") if self.kinds[link.parent] == "composite" else (f"r{n}", "id")
            )
            values = f"(ARRAY[{', '.join(str(each or 'NULL') for each in link.parents)}]::int[])[id]"
            action = f"REFERENCES t{link.parent} ({other}) ON DELETE {link.action} DEFERRABLE"
            statements += [
                f"ALTER TABLE t{link.child} ADD r{n} int, ADD w{n} text",
                f"""UPDATE t{link.child} SET r{n} = {values}, w{n} = 'a "' || {values}""",
                f"CREATE INDEX ON t{link.child} ({own})",
                f"ALTER TABLE t{link.child} ADD CONSTRAINT link{n} FOREIGN KEY ({own}) {action}",
            ]
        return statements

    @property
    def has_cycle(self):
        """Among the rows, whether or not they are deleted."""
        edges = {
            ((link.child, row), (link.parent, parent))
            for link in self.links
            for row, parent in enumerate(link.parents, 1)
            if parent and (link.child, row) != (link.parent, parent)
        }
        while (fewer := {edge for edge in edges if any(edge[1] == other[0] for other in edges)}) != edges:
            edges = fewer
        return bool(edges)


@st.composite
def cases(draw):
    count = draw(st.integers(1, 4))
    keyed = ["plain", "plain", "composite", "partitioned"]
    kinds = [draw(st.sampled_from(keyed + ["none"] * (n > 0))) for n in range(count)]
    parents = [n for n, kind in enumerate(kinds) if kind != "none"]
    rows = st.lists(st.sampled_from([None, None, *range(1, ROWS + 1)]), min_size=ROWS, max_size=ROWS)
    links = [
        Link(child, draw(st.sampled_from([n for n in parents if n < child])), "CASCADE", draw(rows))
        for child in range(1, count)
    ]
    extra = st.builds(
        Link, st.integers(0, count - 1), st.sampled_from(parents), st.sampled_from(ACTIONS), rows
    )
    links += draw(st.lists(extra, min_size=count == 1, max_size=3))
    return Case(
        kinds,
        links,
        draw(st.sampled_from(FILTERS)),
        draw(st.sampled_from([1, 2, 3, 100])),
        draw(st.booleans()),
    )


def prepare(db, case):
    start_over(db, AUDIT)
    with db.session() as connection:
        for statement in case.setup:
            connection.execute(statement)
        for n in range(len(case.kinds) * case.is_audited):
            connection.execute(
                f"CREATE TRIGGER audit AFTER UPDATE OR DELETE ON t{n} FOR EACH ROW EXECUTE FUNCTION audit.note('t{n}')"
            )


def user_tables(connection):
    return {name: rows for name, rows in contents(connection).items() if name[0] == "public"}


def by_postgresql(connection, statement):
    """The tables after the statement and the count that it reports, or None if a foreign key forbids it."""
    try:
        with connection.transaction(force_rollback=True):
            # Otherwise the order in which the keys were made decides whether a row that is about to go blocks.
            connection.execute("SET CONSTRAINTS ALL DEFERRED")
            count = connection.execute(statement).rowcount
            connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
            return user_tables(connection), count
    except psycopg.errors.ForeignKeyViolation:
        return None


def test_a_cascade_equals_postgresqls_own_delete(db):
    outcomes = set()

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(cases())
    def check(case):
        prepare(db, case)
        statement = f"DELETE FROM t0 WHERE {case.filter}"
        with db.session() as connection:
            before, expected = user_tables(connection), by_postgresql(connection, statement)
            result = db.cli(
                "run", statement, "--cascade", "--batch-size", case.batch_size, "--again", "--json"
            )
            after, report = user_tables(connection), json.loads(result.stdout)
        if expected is None:
            db.cli("cancel", report["id"])
            assert (result.returncode, after) == (1, before), result.stderr
            assert "foreign key link" in report["error"]
            outcomes.add("blocked")
            return
        assert (result.returncode, after, report["rows_changed"]) == (0, *expected), result.stderr
        outcomes.add("cycle" if case.has_cycle else "no cycle")
        if not case.is_audited:
            gone = sum(map(len, before.values())) - sum(map(len, after.values()))
            assert sum(each["deleted"] for each in report["tables"]) == gone
            return
        written = db.rows(
            "SELECT name, count(*) FILTER (WHERE verb = 'UPDATE'), count(*) FILTER (WHERE verb = 'DELETE') "
            "FROM audit.writes GROUP BY 1 ORDER BY 1"
        )
        assert [(each["table"], each["updated"], each["deleted"]) for each in report["tables"]] == written
        assert not db.rows("SELECT FROM audit.writes GROUP BY name, id HAVING count(DISTINCT verb) > 1")
        if not case.has_cycle:
            largest = db.value(
                "SELECT count(*) FROM audit.writes GROUP BY xact, name ORDER BY 1 DESC LIMIT 1"
            )
            assert largest <= case.batch_size

    check()
    assert outcomes == {"blocked", "cycle", "no cycle"}
