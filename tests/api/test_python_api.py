"""Running, steering and waiting from Python and from psql, and uninstalling."""

import asyncio
import subprocess
import sys

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import bgops
from bgops.adapters import callers
from bgops.api import migrating
from bgops.planning.imported import Imported
from tests.support import counters


def test_importing_bgops_loads_neither_django_nor_sqlalchemy():
    code = "import sys; from bgops import *; assert not {'django', 'sqlalchemy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_steering_is_part_of_the_callers_transaction(db):
    conn = db.connect(autocommit=False)
    queued = bgops.enqueue(conn, counters.create(db, rows=5), name="op")
    conn.commit()
    assert bgops.cancel(conn, queued).status == "cancelled"
    conn.rollback()
    assert bgops.pause(conn, "op").status == "paused"
    with pytest.raises(bgops.Conflict, match="resume"):
        bgops.retry(conn, queued.id)
    with pytest.raises(bgops.UnknownOperation):
        bgops.get(conn, "other")
    conn.commit()
    with pytest.raises(bgops.NotFinished, match="paused"):
        bgops.wait(db.url, "op")
    assert bgops.resume(conn, "op").status == "queued"
    conn.commit()
    with pytest.raises(bgops.NotFinished, match="queued"):
        bgops.wait(db.url, "op", timeout="10ms")
    with pytest.raises(bgops.InvalidOption, match="timeout"):
        bgops.wait(db.url, "op", timeout="soon")


def test_run_continues_after_a_failure(db):
    counters.create(db, rows=20)
    broken = [15]

    @bgops.handler(table="t")
    def bump(batch):
        assert not [row for row in batch.rows() if row["id"] in broken], "a bad row"
        return batch.execute("UPDATE t SET n = n + 1 WHERE :batch")

    with pytest.raises(bgops.NotFinished, match="a bad row"):
        bgops.run(db.url, bump, batch_size=10)
    broken.clear()
    assert bgops.run(db.url, bump).rows_changed == 20
    assert counters.counts(db) == {1: 20}


def test_run_uses_the_search_path_that_an_engine_sets_on_connecting(db):
    statement = counters.create(db, rows=5)
    db.execute(
        "CREATE SCHEMA tenant; CREATE TABLE tenant.t (LIKE t INCLUDING ALL); INSERT INTO tenant.t TABLE t"
    )
    engine = sa.create_engine(db.url.replace("://", "+psycopg://"), poolclass=sa.NullPool)

    @sa.event.listens_for(engine, "connect")
    def choose_tenant(connection, _):
        connection.execute("SET search_path = tenant")
        connection.commit()

    bgops.run(engine, statement)
    assert db.rows("SELECT (SELECT sum(n) FROM tenant.t), (SELECT sum(n) FROM public.t)") == [(5, 0)]


def test_an_undone_operation_is_not_finished(db):
    engine = sa.create_engine(db.url.replace("://", "+psycopg://"), poolclass=sa.NullPool)
    bgops.run(engine, counters.create(db, rows=5), name="op", keep_undo="1h")
    assert bgops.wait(engine, "op").status == "finished"
    assert db.cli("undo", "op").returncode == 0
    with pytest.raises(bgops.NotFinished, match="undone"):
        bgops.wait(engine, "op")
    conn = db.connect()
    with pytest.raises(bgops.NotFinished, match="undone"):
        migrating.ensure_finished(
            callers.adapt(conn), "op", verify=False, inline_rows=9, commit=conn.commit, handlers=Imported
        )


def test_asyncpg_works_through_run_sync(db):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int, s text); INSERT INTO t SELECT generate_series(1, 5), 0"
    )
    t = sa.table("t", sa.column("id", sa.Integer), sa.column("n", sa.Integer), sa.column("s", sa.Text))
    statement = sa.update(t).where(t.c.id.in_([1, 2]), t.c.id % 9 > 0).values(n=t.c.n + 1, s="$1; '%s\\")

    async def main():
        engine = create_async_engine(db.url.replace("://", "+asyncpg://"), poolclass=sa.NullPool)
        async with engine.connect() as conn:
            await conn.run_sync(bgops.enqueue, "UPDATE t SET n = 9")
            await conn.rollback()
            with pytest.raises(bgops.InvalidStatement, match="nope"):
                await conn.run_sync(bgops.enqueue, "UPDATE t SET nope = 1")
            await conn.run_sync(bgops.enqueue, statement, name="op")
            await conn.run_sync(
                bgops.enqueue, "DELETE FROM t /* /* ; */ ; */ WHERE id = 5 OR s = $$;$$", cascade=True
            )
            await conn.commit()
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
            assert (await conn.run_sync(bgops.pause, "op")).status == "paused"
            assert (await conn.run_sync(bgops.resume, "op")).status == "queued"

    asyncio.run(main())
    assert db.cli("schedule").returncode == 0
    assert db.rows("SELECT n, s FROM t ORDER BY id") == [(1, "$1; '%s\\")] * 2 + [(0, None)] * 2


def test_the_sql_functions_take_a_name_or_an_id(db):
    queued = bgops.enqueue(db.connect(), counters.create(db, rows=5), name="op")
    calls = ["pause('op')", f"resume('{queued.id}')", f"retry({queued.id})", "retry('op')", "cancel('op')"]
    assert [db.value(f"SELECT bgops.{call}") for call in calls] == ["paused", *["queued"] * 3, "cancelled"]
    with pytest.raises(psycopg.Error, match="no operation other"):
        db.value("SELECT bgops.pause('other')")


def test_uninstall_keeps_unfinished_work_and_the_users_own_objects(server):
    with server.database() as db:
        bgops.enqueue(db.connect(), counters.create(db, rows=5))
        assert "--force" in db.cli("uninstall").stderr
        db.execute("CREATE VIEW mine AS SELECT id FROM bgops.operations")
        assert "view public.mine" in db.cli("uninstall", "--force").stderr
        db.execute("DROP VIEW mine")
        assert db.cli("uninstall", "--force").stdout == "main: uninstalled\n"
        assert db.value("SELECT to_regnamespace('bgops')") is None
        assert db.cli("uninstall").stdout == "main: not installed\n"
