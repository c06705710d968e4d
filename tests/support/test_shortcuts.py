"""What the rig reuses must behave as if it were new, or one test could decide the result of another."""

import json
import os
import signal

import psutil
import pytest

from tests.support import wait_until

REPORTER = """
import atexit, json, os, sys, threading

def report():
    facts = [os.getppid(), os.getcwd(), os.environ.get("MINE"), os.environ.get("HOME"), sys.stdin.read()]
    print(json.dumps([*facts, sys.argv[1:], "pytest" in sys.modules]))

atexit.register(report)
threading.Thread(target=lambda: (threading.main_thread().join(), print("late", file=sys.stderr))).start()
"""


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
