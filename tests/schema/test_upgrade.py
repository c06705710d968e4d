"""Upgrading from the first release while its programs keep running."""

import json
import subprocess

import psycopg
import pytest

from tests.support import counters, schema_file, wait_until
from tests.support.counters import SLOW, await_batch, await_status, counts, field, ok
from tests.support.fixtures.environment import missing
from tests.support.released import Release

APPLICATION = """
import bgops

files = bgops.Registry("files")
totals = bgops.Reconciler("totals", key="id", expected="SELECT id FROM sources")

@files.sync
def copy(key):
    pass

@bgops.handler(table="handled")
def bump(batch, *, by: int):
    return batch.execute("UPDATE handled SET n = n + %s WHERE :batch", [by])
"""

# A kind of work that the first release does not know, added the way that a new version would.
NEWER_VERSION = """
from dataclasses import dataclass

from bgops.planning import kinds, ranges
from bgops.work.statement import StatementWork

@dataclass(kw_only=True)
class Newer(StatementWork):
    kind = "newer"

kinds.WORKS.append(Newer)
ranges.StatementWork = Newer
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    try:
        return Release.extract(tmp_path_factory.mktemp("release"))
    except (OSError, subprocess.CalledProcessError):
        missing("git, and a clone with the project's history")


@pytest.fixture(scope="module")
def old_install(old, server):
    with server.database(installed=False) as database:
        old.ok(database, "install", "--grant", "other")
        assert database.value("SELECT to_regclass('bgops.schema_version')") is None
        yield database


@pytest.fixture
def old_db(old_install):
    with old_install.clone() as database:
        yield database


def test_operations_in_every_state_survive_an_upgrade_under_a_working_runner(old, old_db):
    db, tables = old_db, ["done", "broken", "paused", "cancelled", "held", "active", "late", "new", "handled"]
    work = {name: counters.create(db, name, rows=5000 if name == "active" else 300) for name in tables}
    (db.folder / "application.py").write_text(APPLICATION)
    db.execute("""
        ALTER TABLE broken ADD CONSTRAINT refuses CHECK (id <> 200 OR n = 0);
        CREATE TABLE sources AS SELECT 7 AS id; CREATE TABLE totals (id int PRIMARY KEY)""")
    old.python(
        db,
        f"""
import application, psycopg
work = {work!r}
with psycopg.connect(URL) as conn:
    application.files.create(conn)
    bgops.enqueue(conn, work["done"], name="done")
    bgops.enqueue(conn, work["broken"], batch_size=50)
    bgops.enqueue(conn, work["paused"], canary=100)
    conn.execute("SELECT bgops.cancel(%s)", [bgops.enqueue(conn, work["cancelled"]).id])
    bgops.enqueue(conn, work["held"], hold_while="true")
    active = bgops.enqueue(conn, work["active"], batch_size=10, sleep="50ms")
    bgops.enqueue(conn, application.bump, args={{"by": 1}}, after=active)
    conn.execute("GRANT ALL ON ALL TABLES IN SCHEMA public TO other")""",
    )
    runner = old.start(db, "schedule", "--loop", "--import", "application", "--url", db.url_for("other"))
    every_state = ["finished", "failed", "paused", "cancelled", "held", "active", "queued"]
    wait_until(lambda: counters.statuses(db) == every_state, "an operation in every state")

    assert "run: bgops install" in db.cli("list").stderr
    assert ok(db, "install") == "main: upgraded from 0001 to 0002"

    listed = json.loads(ok(db, "list", "--json", "--url", db.url_for("other")))
    assert [each["status"] for each in listed] == every_state
    kinds = [None, "failed", "paused", None, "hold_while", None, "predecessor"]
    assert [each["waiting_kind"] for each in listed] == kinds
    await_batch(db, 6)
    old.python(
        db,
        f"""
import application, psycopg
with psycopg.connect(URL) as conn:
    assert bgops.enqueue(conn, {work["late"]!r}).id == 8
    application.files.mark(conn, 5)
    application.totals.mark(conn, {{"id": 7}})""",
    )
    assert "is paused" in old.ok(db, "pause", 6)
    assert counters.enqueue(db, work["done"], "--name", "done") == 1
    assert counters.enqueue(db, work["new"]) == 9
    await_status(db, 8, "finished")
    await_status(db, 9, "finished")
    wait_until(lambda: db.rows("SELECT id FROM files WHERE state = 2") == [(5,)], "the item to be synced")
    wait_until(lambda: db.rows("TABLE totals") == [(7,)], "the scope to be refreshed")

    # A runner of each version shares the rest.
    db.start("schedule", "--loop", "--import", "application", "--url", db.url_for("other"))
    db.execute("ALTER TABLE broken DROP CONSTRAINT refuses")
    ok(db, "tune", 6, "--batch-size", 100, "--sleep", "off", "--parallel", 4)
    for command in (["retry", 2], ["resume", 3], ["tune", 5, "--hold-while", "off"], ["resume", 6]):
        ok(db, *command)
    wait_until(lambda: set(counters.statuses(db)) == {"finished", "cancelled"}, "every operation to end")
    assert {name: set(counts(db, name)) for name in tables} == {name: {1} for name in tables} | {
        "cancelled": {0}
    }
    assert "no rows still matching" in ok(db, "verify", "done", "--where", "n <> 1")
    runner.terminate()
    assert runner.wait(30) == 0
    assert "ERROR" not in runner.stderr_text.replace("ERROR main:2 failed", "")


def test_a_repeat_of_work_that_the_first_release_queued_is_recognised(old, old_db):
    work = [counters.create(old_db), "--set", "app.tenant=7"]
    old.ok(old_db, "run", *work)
    ok(old_db, "install")
    assert "has already finished as operation 1" in old_db.cli("run", *work).stderr
    assert set(counts(old_db)) == {1}


def test_an_upgrade_gives_the_same_schema_as_a_first_install_whoever_runs_it(old_db, bare_db):
    ok(bare_db, "install", "--grant", "other")
    printed = old_db.clone()
    script = ok(printed, "install", "--sql", "--from", "0001")
    printed.execute(script, role="postgres")
    ok(old_db, "install")
    assert schema_file.dump(printed) == schema_file.dump(old_db) == schema_file.dump(bare_db)
    assert ok(printed, "install") == "main: up to date"
    with pytest.raises(psycopg.errors.RaiseException, match="the database is at 0002"):
        printed.execute(script)


@pytest.mark.parametrize(
    ("options", "message"), [(["--sql", "--from", "7"], "0001, 0002"), (["--from", "0001"], "only for --sql")]
)
def test_a_wrong_use_of_from_is_refused(db, options, message):
    result = db.cli("install", *options)
    assert (result.returncode, result.stdout, message in result.stderr) == (2, "", True)


def test_an_upgrade_waits_for_an_open_transaction_without_blocking_others(old_db):
    application = old_db.connect(autocommit=False)
    application.execute("SELECT FROM bgops.operations")
    upgrade = old_db.start("install")
    wait_until(lambda: str(application.info.backend_pid) in upgrade.stderr_text, "it to name the holder")
    with old_db.connect() as reader:
        reader.execute("SET statement_timeout = '20s'")
        assert reader.execute("SELECT count(*) FROM bgops.operations").fetchone() == (0,)
    application.rollback()
    assert (upgrade.wait(30), upgrade.stdout_text) == (0, "main: upgraded from 0001 to 0002\n")


def test_an_upgrade_warns_of_a_publication_that_includes_its_tables(old_db):
    old_db.execute("CREATE PUBLICATION everything FOR ALL TABLES", role="postgres")
    assert "the publication everything" in old_db.cli("install").stderr


def test_a_new_kind_of_work_is_hidden_from_the_first_release(old, db):
    (db.folder / "newer.py").write_text(NEWER_VERSION)
    assert db.bgops("run", counters.create(db), "--canary", 100, "--import", "newer").returncode == 1
    ok(db, "resume", 1)
    before = counts(db)

    old.ok(db, "schedule")
    assert old.bgops(db, "finalize", 1).returncode == 1
    assert (field(db, 1, "status"), counts(db)) == ("queued", before)

    db.ok("schedule")
    assert "too old for the work 'newer'" in db.show(1)["waiting_for"]
    assert (db.show(1)["waiting_kind"], counts(db)) == ("no_runner", before)
    db.ok("schedule", "--import", "newer")
    assert set(counts(db)) == {1}


def test_tuning_a_new_limit_takes_the_operation_from_a_runner_of_the_first_release(old, db, monkeypatch):
    counters.enqueue(db, counters.create(db), *SLOW)
    runner = old.start(db, "schedule", "--loop")
    await_batch(db, 1)
    monkeypatch.setattr("bgops.store.layout._LIMITS", {"batch_size", "sleep"})
    ok(db, "tune", 1, "--rate", "1m")
    wait_until(lambda: "has not imported bgops>=0.2" in runner.stderr_text, "the old runner to leave it")
    assert field(db, 1, "status") == "queued"
    counters.hurry(db, 1)
    db.ok("schedule")
    assert set(counts(db)) == {1}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("""definition = definition || '{"version": 2}'""", "the work 'statement', version 2"),
        ("""definition = jsonb_set(definition, '{walker, kind}', '"heap"')""", "the walker 'heap'"),
        ("""options = '{"max_iops": "500"}'""", "the option --max-iops"),
    ],
)
def test_work_that_a_later_version_stored_is_left_queued_with_the_reason(db, change, reason):
    counters.enqueue(db, counters.create(db))
    db.execute(f"UPDATE bgops.background_operation_workers SET {change}")
    ok(db, "schedule")
    assert db.cli("finalize", 1).returncode == 1
    shown = db.show(1)
    assert (shown["status"], reason in shown["waiting_for"], set(counts(db))) == ("queued", True, {0})


def test_a_limit_that_a_later_version_tunes_stops_a_runner_that_cannot_obey_it(db):
    counters.enqueue(db, counters.create(db), *SLOW)
    db.start("schedule", "--loop")
    await_batch(db, 1)
    db.execute("""UPDATE bgops.background_operation_workers SET options = options || '{"max_iops": "500"}'""")
    wait_until(lambda: "--max-iops" in (field(db, 1, "waiting_for") or ""), "the runner to hand it back")


def test_fields_and_revisions_that_a_later_version_adds_are_ignored(db):
    counters.enqueue(db, counters.create(db))
    db.execute("""
        CREATE OR REPLACE VIEW bgops.schema_version AS SELECT '0003'::text AS revision;
        ALTER TABLE bgops.background_operation_workers ADD later int;
        UPDATE bgops.background_operation_workers
        SET definition = definition || '{"later": 1}',
            walk = jsonb_set(walk, '{columns, 0, later}', '1') || '{"later": 1}',
            options = '{"max_iops": "off"}', defaults = '{"max_iops": "500"}'""")
    assert ok(db, "install") == "main: up to date"
    ok(db, "schedule")
    assert set(counts(db)) == {1}
