"""INSERT ... SELECT and MERGE as pasted, by every method that accepts them."""

from itertools import count

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

import bgops
from tests.support.methods import run_by_every_method
from tests.support.oracle import refusal, start_over

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, g int);
    INSERT INTO t SELECT i, i % 4 FROM generate_series(1, 12) i;
    CREATE TABLE plain AS SELECT * FROM t WHERE id < 4;
    CREATE TABLE d (id serial PRIMARY KEY, a int UNIQUE, b varchar(5), c date, j jsonb)"""
MERGE = """
    MERGE INTO plain USING t ON plain.id = t.id
    WHEN MATCHED THEN UPDATE SET g = plain.g + 1 WHEN NOT MATCHED THEN INSERT VALUES (t.id, 0)"""

STAGED = {
    "serial numbers and bare literals": "INSERT INTO d (a, b, c, j) SELECT id, 'x', NULL, '{}' FROM t ORDER BY id DESC",
    "a literal after a function's star": """
        INSERT INTO d (b, j, c) SELECT e.*, '2020-01-01' FROM jsonb_each('{"a": 1}') e""",
    "conflicts": "INSERT INTO d (a, b) SELECT g, id FROM t ORDER BY id DESC ON CONFLICT (a) DO NOTHING",
    "a union": "INSERT INTO plain SELECT g, 1 FROM t UNION SELECT 50, 2",
    "TABLE": "INSERT INTO plain TABLE t",
    "an aggregate of the outer query": "INSERT INTO plain SELECT (SELECT max(t.id)) FROM t",
    "its own table": "INSERT INTO t SELECT id + 100, g FROM t",
}


@pytest.mark.parametrize("statement", STAGED.values(), ids=STAGED)
def test_a_copy_that_is_not_row_by_row_is_staged(shared, statement):
    assert run_by_every_method(shared, TABLES, statement, "--batch-size", 5) in (
        ["snapshot"],
        ["list", "snapshot"],
    )


def test_a_merge_on_its_sources_key_runs_but_not_by_snapshot(shared):
    shared.cluster.skip_before(15, "MERGE")
    assert run_by_every_method(shared, TABLES, MERGE, "--batch-size", 5) == ["range", "list"]


def test_a_merge_of_groups_is_refused(shared):
    shared.cluster.skip_before(15, "MERGE")
    statement = MERGE.replace("USING t", "USING (SELECT g AS id FROM t GROUP BY g) t")
    assert "split it into an UPDATE and an INSERT" in refusal(start_over(shared, TABLES), "run", statement)


def test_a_function_in_returning_is_not_silently_dropped(shared):
    statement = "INSERT INTO plain SELECT DISTINCT g FROM t RETURNING pg_notify('new', id::text)"
    assert "RETURNING" in refusal(start_over(shared, TABLES), "run", statement)


def test_sqlalchemy_can_queue_an_insert_from_a_select(shared):
    start_over(shared, TABLES)
    source = sa.table("t", sa.column("id"))
    columns = sa.Column("id", sa.Integer), sa.Column("g", sa.Integer, default=count(70).__next__)
    insert = sa.insert(sa.Table("plain", sa.MetaData(), *columns))
    copy = insert.from_select(["id"], sa.select(source.c.id).where(source.c.id > 10))
    engine = sa.create_engine("postgresql+psycopg://", creator=lambda: shared.connect(autocommit=False))
    with orm.Session(engine) as session, session.begin():
        first = bgops.enqueue(session, copy, name="copy")
        assert bgops.enqueue(session, copy, name="copy").id == first.id
        with pytest.raises(bgops.InvalidStatement, match="from_select"):
            bgops.enqueue(session, insert.values(id=1))
    engine.dispose()
    assert shared.cli("schedule").returncode == 0
    assert shared.rows("SELECT * FROM plain WHERE id > 3 ORDER BY id") == [(11, 70), (12, 70)]
