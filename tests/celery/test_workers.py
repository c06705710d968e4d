"""Real Celery workers, a real beat and a real Redis."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
import redis

from bgops.embedded.host import LOOPBACK, free_port
from tests.support import counters, wait_until
from tests.support.commands import environment
from tests.support.fixtures.environment import missing

APP = """
import os, pathlib, time
import bgops, bgops.celery, celery

app = celery.Celery(broker=os.environ["BROKER"])
bgops.celery.register(app)

@bgops.handler(table="t")
def count(batch):
    changed = batch.execute("UPDATE t SET n = n + 1 WHERE :batch")
    trap = pathlib.Path("trap")
    if trap.exists() and any(row["id"] == 55 for row in batch.rows()):
        trap.unlink()
        pathlib.Path("caught.tmp").write_text(str(os.getpgrp()))
        pathlib.Path("caught.tmp").rename("caught")
        time.sleep(60)
    return changed
"""


class Fleet:
    def __init__(self, db, port, cleanup):
        self.db, self.cleanup = db, cleanup
        self.redis = cleanup.enter_context(redis.Redis(LOOPBACK, port))
        broker = f"redis://{LOOPBACK}:{port}/0"
        self.env = environment({"BGOPS_DATABASE_URL": db.url, "BROKER": broker, "C_FORCE_ROOT": "1"})
        # A worker that is killed leaves its temporary files behind.
        self.env["TMPDIR"] = str(db.folder)

    def start(self, *command):
        """In a group of its own, so that a worker's children end with it."""
        process = subprocess.Popen(command, cwd=self.db.folder, env=self.env, start_new_session=True)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(kill_group, process.pid)

    def celery(self, *arguments):
        self.start(sys.executable, "-m", "celery", "--quiet", "--app", "fleet", *arguments)

    def worker(self, name, *options):
        self.celery("worker", "--hostname", name, "--without-mingle", "--without-gossip", *options)

    def send(self, *messages):
        script = f"import fleet\nfor name, *args in {messages!r}: fleet.app.send_task(name, args)"
        subprocess.run([sys.executable, "-c", script], cwd=self.db.folder, env=self.env, check=True)

    def answers(self):
        with suppress(redis.ConnectionError):
            return self.redis.ping()


def kill_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


@pytest.fixture
def fleet(db):
    program = shutil.which("redis-server") or missing("Redis")
    (db.folder / "fleet.py").write_text(APP)
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO t SELECT generate_series(1, 200)"
    )
    with ExitStack() as cleanup:
        port = free_port()
        started = Fleet(db, port, cleanup)
        started.start(program, "--bind", LOOPBACK, "--port", str(port), "--save", "", "--loglevel", "warning")
        wait_until(started.answers, "Redis")
        yield started


def test_a_worker_killed_in_mid_batch_and_a_lost_queue_leave_every_row_at_one(db, fleet):
    (db.folder / "bgops.toml").write_text('imports = ["fleet"]')
    (db.folder / "trap").touch()
    db.ok("enqueue", "--handler", "count", "--batch-size", 10, env=fleet.env)
    db.execute("UPDATE bgops.control SET lease = '3s'")
    for name in ("one", "two"):
        fleet.worker(name, "--concurrency", "1")
    fleet.celery("beat")

    wait_until((db.folder / "caught").exists, "a worker to be in mid-batch", timeout=60)
    kill_group(int((db.folder / "caught").read_text()))
    fleet.redis.delete("celery", "unacked", "unacked_index")
    assert db.show(1)["rows_changed"] == 50

    wait_until(lambda: counters.statuses(db) == ["finished"], "the other worker to take over", timeout=60)
    assert db.rows("SELECT n, count(*) FROM t GROUP BY n") == [(1, 200)]


def test_doubled_and_late_messages_neither_repeat_work_nor_exceed_the_capacity(db, fleet):
    (db.folder / "bgops.toml").write_text('[databases.main]\ncapacity = 1\ntime_slice = "300ms"')
    db.ok("install")
    db.execute("""
        CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t;
        CREATE FUNCTION alone() RETURNS int LANGUAGE sql AS
        'SELECT CASE WHEN pg_try_advisory_xact_lock(1) THEN 1 ELSE 100 END FROM pg_sleep(0.005)'""")
    for table in "tu":
        db.ok("enqueue", f"UPDATE {table} SET n = n + alone()", "--batch-size", 10)
    picks = [("bgops.orchestrate", "main", operation) for operation in (1, 2, 99)]

    # With no beat, each slice that ends has to send the next.
    fleet.send(*picks * 4)
    fleet.worker("one", "--concurrency", "3")
    wait_until(lambda: counters.statuses(db) == ["finished"] * 2, "both to finish", timeout=60)
    fleet.send(*picks, ("bgops.schedule",))
    wait_until(lambda: not fleet.redis.exists("celery", "unacked"), "the late messages to be taken")

    assert db.rows("SELECT n, count(*) FROM (TABLE t UNION ALL TABLE u) rows GROUP BY n") == [(1, 400)]
    assert db.value("SELECT count(*) FROM bgops.events WHERE event = 'active'") > 2
