"""What the rig reuses must behave as if it were new, or one test could decide the result of another."""

import json
import os
import signal
from contextlib import closing

import psutil
import pytest

from tests.support import counters, wait_until
from tests.support.connections import connect
from tests.support.oracle import contents

BGOPS_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'bgops' ORDER BY 1"

REPORTER = """
import atexit, json, os, sys, threading

def report():
    facts = [os.getppid(), os.getcwd(), os.environ.get("MINE"), os.environ.get("HOME"), sys.stdin.read()]
    print(json.dumps([*facts, sys.argv[1:], "pytest" in sys.modules]))

atexit.register(report)
threading.Thread(target=lambda: (threading.main_thread().join(), print("late", file=sys.stderr))).start()
"""


def bgops_rows(db):
    return {table: db.rows(f"TABLE bgops.{table}") for (table,) in db.rows(BGOPS_TABLES)}


@pytest.fixture
def recycling(own_server, monkeypatch):
    """Autovacuum may analyze bgops's tables at any time, and then the database is rightly not reused."""
    monkeypatch.delenv("BGOPS_TEST_FRESH", raising=False)
    return own_server({"autovacuum": "off"})


def test_a_recycled_database_has_its_first_rows_and_no_sessions(recycling):
    with recycling.database() as new:
        first_rows = bgops_rows(new)
    with recycling.recycled_database() as used:
        counters.ok(used, "run", counters.create(used))
        used.execute("UPDATE bgops.control SET paused_at = now(); CREATE TYPE mood AS ENUM ('sad')")
        used.execute("CREATE SCHEMA extra; CREATE TABLE extra.t AS SELECT 1 AS id; ANALYZE extra.t")
        recycling.execute("ANALYZE pg_class", used.name)
        stray = connect(used.url)
        stray.execute("SELECT pg_advisory_lock(1)")
    with closing(stray), recycling.recycled_database() as db, db.session() as session:
        assert db.name == used.name
        assert (bgops_rows(db), contents(session)) == (first_rows, {})
        assert db.rows("SELECT to_regtype('mood'), pg_try_advisory_lock(1)") == [(None, True)]
        assert db.value("SELECT to_regnamespace('extra')") is None
        assert counters.enqueue(db, counters.create(db)) == 1


@pytest.mark.parametrize(
    "change",
    [
        "COMMENT ON SCHEMA bgops IS 'changed'",
        "ALTER TABLE bgops.slots ADD extra int",
        "ALTER TABLE bgops.slots SET (fillfactor = 50)",
        "ALTER FUNCTION bgops.pause(bigint) STRICT",
        "DROP VIEW bgops.operations CASCADE",
        "DROP SCHEMA bgops CASCADE",
        "GRANT SELECT ON bgops.control TO other",
        "GRANT CREATE ON SCHEMA public TO other",
        "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO other",
        "ANALYZE bgops.slots",
        "ALTER DATABASE {name} SET work_mem = '7MB'",
        "REVOKE TEMPORARY ON DATABASE {name} FROM PUBLIC",
    ],
)
def test_a_database_with_a_change_that_cannot_be_undone_is_dropped(server, change):
    with server.recycled_database() as db:
        db.execute(change.format(name=db.name))
    assert server.value(f"SELECT count(*) FROM pg_database WHERE datname = '{db.name}'") == 0


def test_a_query_inherits_nothing_from_the_one_before_but_sees_new_defaults(db):
    db.execute("SET work_mem = '7MB'; CREATE TEMPORARY TABLE t (); SELECT pg_advisory_lock(1)")
    assert db.rows("SELECT current_setting('work_mem'), to_regclass('t')") == [("4MB", None)]
    assert db.connect().execute("SELECT pg_try_advisory_lock(1)").fetchone() == (True,)
    db.connect().execute(f"ALTER DATABASE {db.name} SET work_mem = '9MB'")
    assert db.value("SHOW work_mem") == "9MB"


def test_a_session_that_left_autocommit_is_not_lent_again(db):
    with db.session() as session:
        session.autocommit = False
    with db.session() as session:
        assert session.autocommit


def test_a_query_is_not_sent_on_a_connection_that_has_ended(db):
    backend = db.value("SELECT pg_backend_pid()")
    db.connect().execute("SELECT pg_terminate_backend(%s, 30000)", [backend])
    assert db.value("SELECT pg_backend_pid()") != backend


@pytest.mark.parametrize("fork", [True, False], ids=["forked", "new interpreter"])
def test_a_command_has_its_own_surroundings_and_ends_in_the_usual_order(db, fork):
    (db.folder / "reporter.py").write_text(REPORTER)
    arguments = ["schedule", "--import", "reporter"]

    result = db.bgops(*arguments, input="typed", env={"MINE": "é", "HOME": None}, fork=fork)

    assert (result.returncode, result.stderr) == (0, "late\n")
    assert json.loads(result.stdout) == [
        os.getpid(),
        str(db.folder.resolve()),
        "é",
        None,
        "typed",
        arguments,
        False,
    ]
    assert db.bgops("no-such-command", fork=fork).returncode == 2


@pytest.mark.parametrize("fork", [True, False], ids=["forked", "new interpreter"])
@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_a_command_freezes_thaws_and_takes_signals(db, fork, number, code):
    runner = db.start("schedule", "--loop", fork=fork)
    wait_until(lambda: db.value("SELECT count(*) FROM bgops.runners"), "the runner to start")

    runner.freeze()
    threads = psutil.Process(runner.pid).threads()
    assert {psutil.Process(thread.id).status() for thread in threads} == {psutil.STATUS_STOPPED}
    runner.thaw()
    runner.send_signal(number)

    assert runner.wait(30) == code
