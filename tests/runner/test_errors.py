"""An error in one database, entry or handler does not stop a runner's other work."""

import pytest

import bgops
from bgops import config
from bgops.log import Log
from bgops.planning.imported import Imported
from bgops.runner import celery_tasks
from bgops.runner.connections import Connections
from bgops.runner.problems import Problems
from bgops.runner.upkeep import Upkeep
from tests.support import counters, wait_until
from tests.support.counters import await_status, configure, counts, enqueue, field, ok

YEARLY = 'cron = "0 0 1 1 *"'
MISS_TICKS = "UPDATE bgops.recurring SET ticked_at = now() - interval '2 years'"
BUMP = """
import bgops

@bgops.handler(table="t")
def bump(batch):
    return batch.execute("UPDATE t SET n = n + 1 WHERE :batch")
"""
# The runner gives up on it after a second, instead of after 15.
SECOND_CONNECTION = """
import os, bgops, psycopg
from bgops.handlers import step

step._STUCK_AFTER = 1

@bgops.handler(table="t")
def bump(batch):
    with psycopg.connect(os.environ["BGOPS_DATABASE_URL"], autocommit=True) as second:
        second.execute("UPDATE t SET n = n + 1 WHERE id = ANY (%s)", [[row["id"] for row in batch.rows()]])
"""


def two_databases(db, other):
    (db.folder / "bgops.toml").write_text(
        f'[databases.main]\nurl = "{db.url}"\n[databases.second]\nurl = "{other.url}"'
    )
    return db.start("schedule", "--loop", env={"BGOPS_DATABASE_URL": None})


def test_a_loop_serves_a_database_that_is_installed_after_it_has_started(db, bare_db):
    runner = two_databases(db, bare_db)
    wait_until(lambda: "not installed" in runner.stderr_text, "the error to be logged")
    await_status(db, enqueue(db, counters.create(db, rows=5)), "finished")
    ok(bare_db, "install")
    await_status(bare_db, enqueue(bare_db, counters.create(bare_db, rows=5)), "finished")
    runner.terminate()
    assert runner.wait(30) == 0


def test_a_loop_outlives_an_error_that_is_not_the_databases(db):
    db.execute("UPDATE bgops.control SET lease = '1s'; CREATE TABLE kept AS TABLE bgops.pools")
    runner = db.start("schedule", "--loop")
    wait_until(lambda: db.value("SELECT count(*) FROM bgops.runners"), "the runner to start")
    db.execute("DELETE FROM bgops.pools")
    wait_until(lambda: "unreachable" in runner.stderr_text, "the error to be logged")
    db.execute("INSERT INTO bgops.pools TABLE kept")
    await_status(db, enqueue(db, counters.create(db, rows=5)), "finished")
    runner.terminate()
    assert runner.wait(30) == 0


def test_a_loop_exits_if_it_can_serve_no_database_from_the_start(bare_db):
    result = bare_db.bgops("schedule", "--loop", timeout=30)
    assert result.returncode == 2
    assert "bgops install" in result.stderr


def test_a_runner_without_the_handler_leaves_the_tick_to_one_that_has_it(db):
    counters.create(db, rows=5)
    (db.folder / "handlers.py").write_text(BUMP)
    configure(db, f'[recurring.bump]\n{YEARLY}\nhandler = "bump"')
    ok(db, "schedule")
    db.execute(MISS_TICKS)
    assert "tick refused" in db.cli("schedule").stderr
    ok(db, "schedule", "--import", "handlers")
    assert counts(db) == {1: 5}
    assert db.value("SELECT error FROM bgops.recurring") is None


def test_one_entrys_error_stops_neither_later_entries_nor_upkeep(db):
    statement = counters.create(db, rows=5)
    ok(db, "run", statement)
    configure(db, "".join(f'[recurring.{name}]\n{YEARLY}\nsql = "{statement}"\n' for name in "ab"))
    ok(db, "schedule")
    db.execute(f"""
        {MISS_TICKS}; UPDATE bgops.partitions SET opened_at = now() - interval '1 year';
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
        CREATE TRIGGER fail BEFORE UPDATE ON bgops.recurring FOR EACH ROW WHEN (NEW.name = 'a')
        EXECUTE FUNCTION fail()""")
    assert "upkeep postponed" in db.cli("schedule").stderr
    assert counts(db) == {2: 5}
    assert db.value("SELECT count(*) FROM bgops.partitions") == 2


def test_a_problem_of_upkeep_is_logged_once_for_as_long_as_it_lasts(db, caplog):
    def task(connection, log, now):
        connection.run("SELECT 1 / n FROM divisor")
        return now

    db.execute("CREATE TABLE divisor AS SELECT 0 AS n")
    connections = Connections(db.url)
    upkeep = Upkeep([task, task], connections, Log("main"), Problems(Log("main")), lambda: None)
    logged = []
    for round_number, divisor in enumerate([0, 0, 1, 0]):
        db.execute(f"UPDATE divisor SET n = {divisor}")
        assert upkeep.start_if_due(60.0 * round_number)
        wait_until(lambda: not upkeep.is_running, "the round to end")
        logged.append(caplog.text.count("upkeep postponed"))
    connections.close_idle(0)
    assert logged == [1, 1, 1, 2]


def test_celerys_pick_raises_one_databases_error_after_serving_the_others(db, bare_db):
    enqueue(db, counters.create(db, rows=5))
    databases, sent = [config.Database("bare", url=bare_db.url), config.Database("main", url=db.url)], []
    with pytest.raises(bgops.NotInstalled):
        celery_tasks.pick(databases, Imported(), lambda *pick: sent.append(pick))
    assert sent == [("main", 1)]


def test_a_handler_that_waits_for_itself_on_a_second_connection_fails_at_once_and_is_told_why(db):
    counters.create(db, rows=5)
    (db.folder / "handlers.py").write_text(SECOND_CONNECTION)
    result = db.bgops("run", "--import", "handlers", "--handler", "bump")
    assert (result.returncode, field(db, 1, "status")) == (1, "failed")
    assert "second connection" in result.stderr
    assert "--batch-timeout" not in result.stderr
    assert max(counts(db)) <= 1
