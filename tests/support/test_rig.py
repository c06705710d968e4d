"""A fault that the rig failed to cause would let a test pass without proving anything."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest


def test_roles_are_ordinary_and_a_clone_is_independent(bare_db):
    assert not bare_db.value("SELECT bool_or(rolsuper) FROM pg_roles WHERE rolname IN ('app', 'other')")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        bare_db.execute("CREATE TABLE t ()", role="other")
    bare_db.execute("CREATE TABLE t AS SELECT 1 AS n")
    assert bare_db.clone().value("UPDATE t SET n = n + 1 RETURNING n") == 2
    assert bare_db.rows("SELECT n FROM t") == [(1,)]


def test_the_proxy_loses_only_the_reply_to_the_marked_commit(bare_db, proxy):
    bare_db.execute("CREATE TABLE t AS SELECT 0 AS n")
    link = proxy(bare_db)
    connection = bare_db.via(link.port).connect(autocommit=False)
    dropped = link.drop_commit_reply(after="UPDATE t")
    connection.execute("SELECT 1")
    connection.commit()
    connection.execute("UPDATE t SET n = n + 1")
    connection.execute("SELECT 'READ COMMITTED'")
    assert not dropped.is_set()
    with pytest.raises(psycopg.OperationalError):
        connection.commit()
    assert dropped.is_set()
    assert bare_db.via(link.port).value("SELECT n FROM t") == 1


def test_the_proxy_freezes_cuts_and_retargets(bare_db, proxy):
    link = proxy(bare_db)
    connection = bare_db.via(link.port).connect()
    link.freeze()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(connection.execute, "SELECT 1")
        try:
            with pytest.raises(TimeoutError):
                answer.result(timeout=0.2)
        finally:
            link.thaw()
        assert answer.result().fetchone() == (1,)
    link.cut()
    with pytest.raises(psycopg.OperationalError):
        connection.execute("SELECT 1")

    second = proxy(bare_db)
    link.retarget(second.port)
    connection = bare_db.via(link.port).connect()
    second.cut()
    with pytest.raises(psycopg.OperationalError):
        connection.execute("SELECT 1")


def test_pgbouncer_shares_one_backend_between_clients(bare_db, pgbouncer):
    pooled = pgbouncer(bare_db, pool_size=1)
    clients = [pooled.connect(), pooled.connect()]
    assert len({client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}) == 1


def test_the_icu_server_has_collations_and_extensions(icu_server):
    with icu_server.database(installed=False) as db:
        db.execute("CREATE EXTENSION citext")
        assert db.value("""SELECT 'a' < 'B' COLLATE "en-x-icu" AND 'a'::citext = 'A'""")
