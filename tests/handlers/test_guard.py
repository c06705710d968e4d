"""Whatever a handler does to its transaction, its writes and the cursor commit together or not at all."""

import textwrap

import pytest

MODULE = """
from contextlib import suppress
import bgops, psycopg, sqlalchemy as sa
from sqlalchemy import orm

class Base(orm.DeclarativeBase):
    pass

class Row(Base):
    __tablename__ = "t"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    n: orm.Mapped[int]

BUMP = "UPDATE t SET n = n + 1 WHERE id = 3"

@bgops.handler(table="t")
def work(batch):
    conn = batch.connection
    ids = [row["id"] for row in batch.rows()]
    changed = batch.execute("UPDATE t SET n = n + 1 WHERE :batch")
    if 3 in ids:
{}
    return changed
"""
SWALLOWED = "with suppress(Exception):\n    "


def run(db, body, *options):
    """Runs a handler that adds one to four rows, and does `body` in the batch of the third."""
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0 CHECK (n >= 0))")
    db.execute("INSERT INTO t SELECT generate_series(1, 4)")
    (db.folder / "work.py").write_text(MODULE.format(textwrap.indent(body, " " * 8)))
    db.cli("enqueue", "--import", "work", "--handler", "work", "--batch-size", 2, *options)
    db.cli("schedule", "--import", "work")
    return db.show(1), db.value("SELECT array_agg(n ORDER BY id) FROM t")


@pytest.mark.parametrize(
    "body",
    [
        "conn.commit()",
        "conn.rollback()",
        "conn.close()",
        "with conn: pass",
        "conn.execute('COMMIT')",
        "conn.execute('SELECT 1; END; BEGIN')",
        "conn.execute('COMMIT AND CHAIN')",
        "conn.execute('ROLLBACK'); conn.execute(BUMP)",
        "conn.execute('ROLLBACK AND CHAIN'); conn.execute(BUMP)",
        "conn.execute('ROLLBACK')\nwith conn.transaction(): conn.execute(BUMP)",
        "psycopg.Connection.commit(conn)",
        "psycopg.ClientCursor(conn).execute('COMMIT')",
        "batch.session().execute(sa.text('COMMIT'))",
        "batch.session().get(Row, 3); batch.session().rollback()",
        SWALLOWED + "conn.commit()",
        SWALLOWED + "conn.execute('COMMIT')\nwith conn.transaction(): conn.execute(BUMP)",
    ],
)
def test_ending_the_transaction_fails_the_operation_and_commits_nothing(db, body):
    shown, values = run(db, body)
    assert (shown["status"], shown["bad_keys"], values) == ("failed", [], [1, 1, 0, 0])
    assert "cannot commit" in shown["error"]


@pytest.mark.parametrize(
    "commit", ["session.commit()", "session.close()", "session.flush(); session.connection().commit()"]
)
def test_a_sessions_commit_commits_nothing_early(db, commit):
    shown, values = run(db, f"session = batch.session(); session.get(Row, 3).n = 9; {commit}; 1 / 0")
    assert (shown["bad_keys"], values) == ([["3"]], [1, 1, 0, 0])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (SWALLOWED + "conn.execute('SELECT 1 / 0')", "division by zero"),
        (SWALLOWED + "psycopg.ClientCursor(conn).execute('SELECT 1 / 0')", "caught an error"),
        (SWALLOWED + "batch.session().get(Row, 3).n = -1; batch.session().flush()", "t_n_check"),
        ("batch.session().get(Row, 3).n = -1", "t_n_check"),
        (
            "row = batch.session().get(Row, 3); row.n = 5; conn.execute('DELETE FROM t WHERE id = 3')",
            "StaleDataError",
        ),
        ("with conn.cursor().copy('COPY t FROM STDIN') as copy: copy.write_row([1, 1])", "t_pkey"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_an_error_is_narrowed_to_its_key_even_if_it_was_swallowed(db, body, words):
    shown, values = run(db, body, "--skip-errors", 1)
    assert (shown["bad_keys"], values) == ([["3"]], [1, 1, 0, 1])
    assert words in shown["error"]


@pytest.mark.parametrize(
    "body",
    [
        "with suppress(psycopg.DataError), conn.transaction(): conn.execute(BUMP); conn.execute('SELECT 1 / 0')",
        "with suppress(sa.exc.IntegrityError), batch.session().begin_nested(): batch.session().get(Row, 3).n = -1",
        "conn.row_factory = psycopg.rows.dict_row; assert batch.session().get(Row, 3).n == 1",
        "with conn.pipeline(): conn.execute('SELECT 1'); conn.cursor().executemany('SELECT %s', [[1], [2]])",
    ],
)
def test_savepoints_pipelines_and_row_factories_are_the_handlers_to_use(db, body):
    shown, values = run(db, body)
    assert (shown["status"], values) == ("finished", [1, 1, 1, 1])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return ids", "not list"),
        ("return -1", "not -1"),
        ("batch.execute('UPDATE t SET n = 5')", "needs :batch"),
        ("batch.execute('UPDATE t SET n = 5 WHERE :batch OR true')", "ANDed"),
        ("conn.execute('SELECT nothing')", "nothing"),
        ("with conn.transaction(): conn.execute('SELECT nothing')", "nothing"),
    ],
)
def test_a_mistake_that_is_no_rows_fault_fails_the_operation(db, body, words):
    shown, values = run(db, body, "--skip-errors", 1)
    assert (shown["status"], shown["bad_keys"], values) == ("failed", [], [1, 1, 0, 0])
    assert words in shown["error"]


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(100): conn.execute('SELECT pg_sleep(0.05)')",
        "conn.cursor().executemany('SELECT pg_sleep(%s)', [[0.05]] * 100)",
        "with suppress(Exception), conn.transaction(): conn.execute('SELECT pg_sleep(5)')",
    ],
)
def test_all_of_a_batchs_sql_shares_one_deadline(db, body):
    shown, values = run(db, body, "--batch-timeout", "200ms")
    assert (shown["status"], values) == ("held", [1, 1, 0, 1])
    assert "deadline" in shown["waiting_for"]


def test_time_in_python_does_not_count_against_the_deadline(db):
    shown, values = run(db, "import time; time.sleep(0.6); conn.execute(BUMP)", "--batch-timeout", "500ms")
    assert (shown["status"], values) == ("finished", [1, 1, 2, 1])
