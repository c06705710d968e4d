"""Upgrading from each earlier release, whose programs then stop."""

import json

import psycopg
import pytest

from tests.support import counters, schema_file, wait_until
from tests.support.counters import await_status, counts, ok
from tests.support.fixtures.releases import only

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


def test_operations_in_every_state_survive_an_upgrade_under_a_working_runner(old, old_db):
    old.ok(old_db, "install", "--grant", "other")
    db, tables = old_db, ["done", "broken", "paused", "cancelled", "held", "active", "new", "handled"]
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
    old.python(
        db,
        """
import application, psycopg
with psycopg.connect(URL) as conn:
    application.files.mark(conn, 5)
    application.totals.mark(conn, {"id": 7})""",
    )
    assert ok(db, "install") == f"main: upgraded from {old.revision} to 0003"
    at_upgrade = counts(db, "active")

    listed = json.loads(ok(db, "list", "--json", "--url", db.url_for("other")))
    assert [each["status"] for each in listed] == every_state
    kinds = [None, "failed", "paused", None, "hold_while", "no_runner", "predecessor"]
    assert [each["waiting_kind"] for each in listed] == kinds
    # The old runner is still up. Neither it nor any other old program changes a row.
    wait_until(lambda: runner.poll() is not None or "unreachable" in runner.stderr_text, "it to give up")
    for command in (["run", work["new"]], ["finalize", 6], ["schedule", "--for", "1s"]):
        assert old.bgops(db, *command).returncode != 0
    assert (counts(db, "active"), counts(db, "new")) == (at_upgrade, {0: 300})

    assert counters.enqueue(db, work["done"], "--name", "done") == 1
    new = counters.enqueue(db, work["new"])
    db.start("schedule", "--loop", "--import", "application", "--url", db.url_for("other"))
    await_status(db, new, "finished")
    wait_until(lambda: db.rows("SELECT id FROM files WHERE state = 2") == [(5,)], "the item to be synced")
    wait_until(lambda: db.rows("TABLE totals") == [(7,)], "the scope to be refreshed")
    db.execute("ALTER TABLE broken DROP CONSTRAINT refuses")
    ok(db, "tune", 6, "--batch-size", 100, "--sleep", "off", "--parallel", 4)
    for command in (["retry", 2], ["resume", 3], ["tune", 5, "--hold-while", "off"], ["resume", 6]):
        ok(db, *command)
    wait_until(lambda: set(counters.statuses(db)) == {"finished", "cancelled"}, "every operation to end")
    assert {name: set(counts(db, name)) for name in tables} == {name: {1} for name in tables} | {
        "cancelled": {0}
    }
    assert "no rows still matching" in ok(db, "verify", "done", "--where", "n <> 1")


def test_a_repeat_of_work_that_an_earlier_release_queued_is_recognised(old, old_db):
    work = [counters.create(old_db), "--set", "app.tenant=7"]
    old.ok(old_db, "run", *work)
    ok(old_db, "install")
    assert "has already finished as operation 1" in old_db.cli("run", *work).stderr
    assert set(counts(old_db)) == {1}


def test_an_upgrade_gives_the_same_schema_as_a_first_install_whoever_runs_it(old, old_db, bare_db):
    old.ok(old_db, "install", "--grant", "other")
    ok(bare_db, "install", "--grant", "other")
    printed = old_db.clone()
    script = ok(printed, "install", "--sql", "--from", old.revision)
    printed.execute(script, role="postgres")
    ok(old_db, "install")
    assert schema_file.dump(printed) == schema_file.dump(old_db) == schema_file.dump(bare_db)
    assert ok(printed, "install") == "main: up to date"
    with pytest.raises(psycopg.errors.RaiseException, match="the database is at 0003"):
        printed.execute(script)


@pytest.mark.parametrize(
    ("options", "message"), [(["--sql", "--from", "7"], "0001, 0002"), (["--from", "0001"], "only for --sql")]
)
def test_a_wrong_use_of_from_is_refused(db, options, message):
    result = db.cli("install", *options)
    assert (result.returncode, result.stdout, message in result.stderr) == (2, "", True)


def test_an_upgrade_waits_for_an_open_transaction_without_blocking_others(old, old_db):
    application = old_db.connect(autocommit=False)
    application.execute("SELECT FROM bgops.operations")
    upgrade = old_db.start("install")
    wait_until(lambda: str(application.info.backend_pid) in upgrade.stderr_text, "it to name the holder")
    with old_db.connect() as reader:
        reader.execute("SET statement_timeout = '20s'")
        assert reader.execute("SELECT count(*) FROM bgops.operations").fetchone() == (0,)
    application.rollback()
    assert (upgrade.wait(30), upgrade.stdout_text) == (0, f"main: upgraded from {old.revision} to 0003\n")


@only("0002")
def test_an_upgrade_warns_of_a_publication_that_includes_its_tables(old_db):
    old_db.execute("CREATE PUBLICATION everything FOR ALL TABLES", role="postgres")
    assert "the publication everything" in old_db.cli("install").stderr


def test_a_later_revision_is_refused_by_commands_and_by_a_runner_that_is_up(db):
    counters.enqueue(db, counters.create(db), *counters.SLOW)
    runner = db.start("schedule", "--loop")
    counters.await_batch(db, 1)
    db.execute("CREATE OR REPLACE VIEW bgops.schema_version AS SELECT '0004'::text AS revision")
    wait_until(lambda: "upgrade bgops" in runner.stderr_text, "the runner to see that it is too old")
    for command in (["list"], ["install"], ["finalize", 1], ["enqueue", "UPDATE t SET n = 7"]):
        result = db.cli(*command)
        assert (result.returncode, "upgrade bgops" in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    "migration",
    [
        "ALTER TABLE s RENAME n TO other",
        "ALTER TABLE s RENAME TO old; CREATE TABLE s AS SELECT 0 AS n",
        "ALTER TABLE t RENAME n TO old; ALTER TABLE t ADD n int DEFAULT 7",
    ],
)
def test_a_migration_that_follows_the_upgrade_is_noticed(old, old_db, migration):
    db = old_db
    counters.create(db, rows=40)
    db.execute("CREATE TABLE s AS SELECT 7 AS n")
    old.bgops(
        db, "run", "DELETE FROM t WHERE id <= 15 OR n IN (SELECT n FROM s)", "--batch-size", 5, "--canary", 10
    )
    ok(db, "install")
    db.execute(migration)
    ok(db, "resume", 1)
    assert (db.cli("finalize", 1).returncode, db.value("SELECT count(*) FROM t")) == (1, 30)
