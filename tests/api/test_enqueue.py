"""`bgops.enqueue` on each kind of connection that an application has."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import FrozenInstanceError, asdict
from datetime import timedelta

import psycopg
import pytest
import sqlalchemy as sa
from psycopg import rows
from psycopg.types.string import TextLoader
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import bgops
from bgops.api.enqueue import EnqueueOptions
from bgops.options import PACING, WHAT

BUMP = "UPDATE t SET n = n + 1 WHERE note LIKE '%:x?%'"
KINDS = ["psycopg", "psycopg Connection", "psycopg Session", "psycopg2 Connection", "psycopg2 Session"]
T = sa.table("t", sa.column("n"))


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0, note text DEFAULT 'a:x?')")
    db.execute("INSERT INTO t SELECT generate_series(1, 20)")
    return db


@contextmanager
def connected(db, kind, *, autocommit=False):
    driver, _, wrapper = kind.partition(" ")
    if not wrapper:
        yield db.connect(autocommit=autocommit)
        return
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    engine = sa.create_engine(db.url.replace("://", f"+{driver}://"), poolclass=sa.NullPool, **options)
    with engine.connect() if wrapper == "Connection" else orm.Session(engine) as conn:
        yield conn


def execute(conn, text):
    return conn.execute(text if isinstance(conn, psycopg.Connection) else sa.text(text))


def queued(db):
    return db.value("SELECT count(*) FROM bgops.operations")


def counts_after_running(db):
    assert db.cli("schedule").returncode == 0
    return db.rows("SELECT n, count(*) FROM t GROUP BY n")


@pytest.mark.parametrize("kind", KINDS)
def test_an_operation_is_queued_by_the_callers_commit_and_not_by_a_rollback(db, kind):
    with connected(db, kind) as conn:
        bgops.enqueue(conn, BUMP, name="bump")
        conn.rollback()
        execute(conn, "INSERT INTO t VALUES (21)")
        bgops.enqueue(conn, BUMP, name="bump")
        assert queued(db) == 0
        conn.commit()
    assert queued(db) == 1
    assert counts_after_running(db) == [(1, 21)]


@pytest.mark.parametrize("kind", ["psycopg", "psycopg Session", "psycopg2 Connection"])
def test_in_autocommit_it_is_queued_at_once_and_no_transaction_stays_open(db, kind):
    with connected(db, kind, autocommit=True) as conn:
        bgops.enqueue(conn, BUMP)
        assert queued(db) == 1
        with pytest.raises(bgops.InvalidStatement):
            bgops.enqueue(conn, "UPDATE t SET nothing = 1")
        execute(conn, "DELETE FROM t")
        assert db.value("SELECT count(*) FROM t") == 0


def test_a_transaction_block_on_an_autocommit_connection_is_joined(db):
    conn = db.connect()
    with conn.transaction(force_rollback=True):
        bgops.enqueue(conn, BUMP)
    assert queued(db) == 0


@pytest.mark.parametrize(
    ("row_factory", "cursor_factory"),
    [
        (rows.dict_row, psycopg.Cursor),
        (rows.namedtuple_row, psycopg.ClientCursor),
        (rows.scalar_row, psycopg.RawCursor),
    ],
)
def test_the_callers_factories_and_json_loader_do_not_matter(db, row_factory, cursor_factory):
    conn = db.connect()
    conn.row_factory, conn.cursor_factory = row_factory, cursor_factory
    # Django does this to its connections.
    conn.adapters.register_loader("jsonb", TextLoader)
    bgops.enqueue(conn, BUMP)
    bgops.enqueue(conn, sa.update(T).values(n=T.c.n * 5))
    assert (conn.row_factory, conn.cursor_factory) == (row_factory, cursor_factory)
    assert conn.cursor(row_factory=rows.scalar_row).execute("SELECT '[]'::jsonb").fetchone() == "[]"
    assert counts_after_running(db) == [(5, 20)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_leaves_the_transaction_usable_and_its_settings_as_they_were(db, kind):
    db.execute(f"ALTER DATABASE {db.name} SET client_encoding = LATIN1")
    refusals = [
        ("UPDATE t SET nothing = 1", {}, bgops.InvalidStatement, "nothing"),
        ("UPDATE nowhere SET n = 1", {}, bgops.Refused, "nowhere"),
        ("DELETE FROM t", {"set": {"work_mem": "9MB"}}, bgops.InvalidStatement, "no-where"),
        (sa.select(T), {}, bgops.InvalidStatement, "not Select"),
        (sa.update(T).values(n=sa.bindparam("later")), {}, bgops.InvalidStatement, "later"),
        (sa.update(T).values(n=object()), {}, bgops.InvalidStatement, "value of n"),
        (execute, {}, bgops.InvalidStatement, "@bgops.handler"),
        (BUMP, {"set": {"work_mem": "lots"}}, bgops.InvalidOption, "work_mem"),
        (BUMP, {"paralel": 2}, bgops.InvalidOption, "did you mean 'parallel'"),
        (BUMP, {"args": {"n": 1}}, bgops.InvalidOption, "for a handler"),
        (BUMP, {"after": 999}, bgops.UnknownOperation, "999"),
        ("UPDATE t SET note = '€'", {}, bgops.InvalidOption, "client_encoding"),
    ]
    with connected(db, kind) as conn:
        execute(conn, "SET LOCAL statement_timeout = '77s'")
        execute(conn, "INSERT INTO t VALUES (21)")
        settings = set(execute(conn, "SHOW ALL"))
        for work, options, error, words in refusals:
            with pytest.raises(error, match=words):
                bgops.enqueue(conn, work, **options)
        bgops.enqueue(conn, BUMP, set={"work_mem": "9MB", "timezone": "Asia/Tokyo"})
        assert set(execute(conn, "SHOW ALL")) >= settings
        conn.commit()
    assert (queued(db), db.value("SELECT count(*) FROM t")) == (1, 21)


def test_a_database_without_bgops_says_to_install_it(bare_db):
    conn = bare_db.connect(autocommit=False)
    with pytest.raises(bgops.NotInstalled, match="bgops install"):
        bgops.enqueue(conn, BUMP)
    assert conn.execute("SELECT 1").fetchone() == (1,)


def test_what_cannot_carry_an_enqueue_is_named(db):
    closed, failed, piped = db.connect(), db.connect(autocommit=False), db.connect()
    closed.close()
    with pytest.raises(psycopg.DataError):
        failed.execute("SELECT 1 / 0")
    with ExitStack() as stack:
        stack.enter_context(piped.pipeline())
        for conn, words in [
            (db.url, "not builtins.str"),
            (sa.create_engine("postgresql+psycopg://"), "engine.begin"),
            (stack.enter_context(sa.create_engine("sqlite://", poolclass=sa.NullPool).connect()), "psycopg"),
            (orm.Session(), "no single engine"),
            (closed, "closed"),
            (failed, "roll it back"),
            (piped, "pipeline"),
        ]:
            with pytest.raises(bgops.Error, match=words):
                bgops.enqueue(conn, BUMP)
    assert queued(db) == 0


def test_an_async_connection_is_shown_the_run_sync_form_which_works(db):
    class OwnSession(AsyncSession):
        pass

    async def application():
        async with await psycopg.AsyncConnection.connect(db.url) as conn:
            with pytest.raises(bgops.InvalidOption, match="run_sync"):
                bgops.enqueue(conn, BUMP)
        engine = create_async_engine(db.url.replace("://", "+psycopg://"), poolclass=sa.NullPool)
        for opened in (engine.connect(), OwnSession(engine)):
            async with opened as conn:
                with pytest.raises(bgops.InvalidOption, match="run_sync"):
                    bgops.enqueue(conn, BUMP)
                await conn.run_sync(lambda sync_conn: bgops.enqueue(sync_conn, BUMP))
                await conn.run_sync(bgops.enqueue, sa.update(T).values(n=T.c.n * 10))
                await conn.commit()

    asyncio.run(application())
    assert counts_after_running(db) == [(110, 20)]


def test_a_named_repeat_is_the_same_operation_and_an_unnamed_one_is_new(db):
    conn = db.connect()
    first = bgops.enqueue(conn, BUMP, name="bump")
    repeat = bgops.enqueue(conn, BUMP, name="bump", batch_size=7)
    assert (repeat.id, repeat.options) == (first.id, {"batch_size": "7"})
    with pytest.raises(bgops.Conflict, match="choose another name"):
        bgops.enqueue(conn, "UPDATE t SET n = 9", name="bump")
    assert len({first.id, bgops.enqueue(conn, BUMP).id, bgops.enqueue(conn, BUMP).id}) == 3
    assert counts_after_running(db) == [(3, 20)]

    assert bgops.enqueue(conn, BUMP, name="bump").status == "finished"
    assert bgops.enqueue(conn, BUMP, name="bump", again=True).status == "queued"
    assert counts_after_running(db) == [(4, 20)]


def test_an_operation_of_another_database_is_not_taken_for_the_one_with_its_id(db):
    with db.clone() as elsewhere:
        foreign = bgops.enqueue(elsewhere.connect(), BUMP)
    conn = db.connect()
    local = bgops.enqueue(conn, BUMP)
    assert local.id == foreign.id
    with pytest.raises(bgops.Error, match="of another database"):
        bgops.enqueue(conn, BUMP, after=[local, foreign])
    conn.execute("SET timezone = 'Asia/Kolkata'")
    assert bgops.enqueue(conn, BUMP, after=local).status == "queued"


def test_it_returns_a_frozen_operation_with_the_fields_of_show(db):
    conn = db.connect()
    first = bgops.enqueue(conn, BUMP, unordered=True)
    operation = bgops.enqueue(conn, BUMP, after=first, sleep=0.25, max_lag=timedelta(minutes=1))
    shown = db.show(operation.id)
    assert json.loads(json.dumps(asdict(operation))).items() <= shown.items()
    assert shown["options"] == {"sleep": "0.250000s", "max_lag": "60.000000s"}
    assert f"operation {first.id}" in operation.waiting_for
    with pytest.raises(FrozenInstanceError):
        operation.status = "finished"


def test_the_typed_options_are_exactly_the_declared_ones():
    assert EnqueueOptions.__annotations__.keys() == WHAT.keys() | PACING.keys()


def test_importing_bgops_and_queueing_text_loads_no_heavy_library(db):
    program = (
        "import sys, bgops, psycopg\n"
        "[getattr(bgops, name) for name in bgops.__all__]\n"
        f"bgops.enqueue(psycopg.connect({db.url!r}, autocommit=True), {BUMP!r})\n"
        "print(sorted({'sqlalchemy', 'alembic', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    assert queued(db) == 1
