"""`bgops metrics`, read by Prometheus's own parser, and the samples and totals behind it."""

import math
import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import bgops
from bgops.db.session import Connection
from bgops.registry import census
from tests.support import wait_until
from tests.support.dashboard import TABLE, enqueue

ROOT = Path(__file__).parents[2]
COUNTERS = ("rows_examined_total", "rows_changed_total", "batches_total")
OPERATIONS = """
import bgops
files = bgops.Registry("files", name='a "b"\\\\', capacity=3)
files.sync(lambda key: 1 / key)
copy = bgops.Reconciler("copy", key=["id"], sweep={"id": "t.id"}, expected="SELECT id FROM t WHERE id <= 7")
"""


@pytest.fixture
def db(db):
    db.execute(TABLE)
    return db


def parse(text):
    """Values by name and labels, as `operations main failed`."""
    return {
        " ".join([sample.name.removeprefix("bgops_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(db, *options):
    result = db.cli("metrics", *options)
    assert result.returncode == 0, result.stderr
    return {name.replace(" main", "", 1): value for name, value in parse(result.stdout).items()}


def age_by_an_hour(db):
    db.execute("""
        UPDATE bgops.background_operation_workers
        SET started_at = started_at - interval '1h',
            due_at = CASE status WHEN 0 THEN due_at - interval '1h' ELSE due_at END;
        UPDATE bgops.events SET happened_at = happened_at - interval '1h';
        UPDATE bgops.samples SET taken_at = taken_at - interval '1h'""")


def test_they_count_the_work_and_gain_no_series_from_it(db):
    before = scrape(db)
    assert (before["up"], before["slots_capacity operations"]) == (1, 4)
    assert before["runner_seen_age_seconds"] == math.inf
    db.cli("run", "UPDATE t SET n = 1 WHERE n = 0 AND id % 2 = 0", "--batch-size", 20)
    assert [scrape(db)[name] for name in COUNTERS] == [50, 25, 3]
    db.cli("run", "UPDATE t SET n = 1 / n")
    enqueue(db, "waiting")
    age_by_an_hour(db)
    db.cli("pause", "--all")
    after = scrape(db)
    assert [after[f"operations {status}"] for status in ("finished", "failed", "queued", "held")] == [
        1,
        1,
        1,
        0,
    ]
    assert 3600 <= after["oldest_due_age_seconds"] < 3900
    assert after["runner_seen_age_seconds"] < 300
    assert (before["paused"], after["paused"]) == (0, 1)
    assert after.keys() == before.keys()


def test_counters_outlive_a_dropped_partition_and_samples_do_not(db):
    db.cli("run", "UPDATE t SET n = 1 WHERE id % 2 = 0", "--batch-size", 20)
    assert db.rows("SELECT batches, rows_examined, rows_changed FROM bgops.samples")[-1] == (3, 50, 25)
    db.execute("UPDATE bgops.control SET partition_age = '0', retention = '0'; SELECT bgops.open_partition()")
    assert db.value("SELECT bgops.drop_partition()") == 1
    assert [scrape(db)[name] for name in COUNTERS] == [50, 25, 3]
    assert db.value("SELECT count(*) FROM bgops.samples") == 0


def test_samples_stay_few_and_spread_over_an_operations_whole_life(db):
    enqueue(db, "long")
    db.execute("""
        DO $$ BEGIN FOR n IN 1..600 LOOP
            UPDATE bgops.background_operation_jobs SET batches = n;
            PERFORM bgops.sample(1, 1);
            UPDATE bgops.samples SET taken_at = now() - (601 - n) * interval '1 minute' WHERE batches = n;
        END LOOP; END $$""")
    kept = [batches for (batches,) in db.rows("SELECT batches FROM bgops.samples ORDER BY 1")]
    assert (len(kept), kept[0], kept[-1]) == (120, 1, 600)
    assert max(b - a for a, b in pairwise(kept)) <= 10


def test_a_running_operation_shows_its_slot_and_its_progress(db):
    db.execute("INSERT INTO t SELECT generate_series(51, 2000), 0; GRANT ALL ON t TO other")
    db.cli("install", "--grant", "other")
    as_other = ("--url", db.url_for("other"))
    enqueue(db, "slow", "--batch-size", 1, "--sleep", "50ms")
    db.start("schedule", *as_other)
    wait_until(lambda: db.show("slow")["batches"], "a batch")
    age_by_an_hour(db)
    wait_until(lambda: scrape(db, *as_other)["progress_age_seconds"] < 300, "a sample")
    now = scrape(db)
    assert (now["operations active"], now["slots_used operations"], now["runners"]) == (1, 1, 1)


def test_holds_are_counted_by_reason_and_only_unplanned_ones_count_as_no_progress(db):
    opens = datetime.now(UTC) + timedelta(hours=3)
    enqueue(db, "nightly", "--window", f"{opens:%H}:00-{opens:%H}:30 UTC")
    db.cli("schedule")
    age_by_an_hour(db)
    assert scrape(db)["progress_age_seconds"] == 0

    enqueue(db, "asked", "--hold-while", "true")
    for name in ("locked", "busy"):
        db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, n int); INSERT INTO {name} VALUES (1, 0)")
        enqueue(db, name, sql=f"UPDATE {name} SET n = 1")
    db.connect(autocommit=False).execute("LOCK locked; SELECT FROM busy FOR UPDATE")
    runner = db.start("schedule", "--loop")
    wait_until(lambda: scrape(db)["operations held"] == 4, "four holds")
    runner.close()
    age_by_an_hour(db)
    now = scrape(db)
    held = {name.split()[1]: count for name, count in now.items() if name.startswith("held_") and count}
    assert held == {"window": 1, "hold_while": 1, "table_lock": 1, "row_lock": 1}
    assert 3600 <= now["progress_age_seconds"] < 3900

    for name in ("asked", "locked", "busy"):
        db.cli("pause", name)
    db.cli("resume", "asked")
    assert scrape(db)["progress_age_seconds"] < 300


def test_backlog_and_drift_are_reported_and_every_metric_is_documented(db):
    name = 'a "b"\\'
    (db.folder / "ops.py").write_text(OPERATIONS)
    (db.folder / "bgops.toml").write_text(
        'imports = ["ops"]\n[recurring.tidy]\ncron = "* * * * *"\nsql = "DELETE FROM gone WHERE true"'
    )
    db.execute("CREATE TABLE copy (id int PRIMARY KEY)")
    files, connection = bgops.Registry("files", name=name), db.connect()
    files.create(connection)
    files.mark(connection, [0, 1, 2])
    db.execute("UPDATE bgops.marks SET created_at = now() - interval '1h'")
    before = scrape(db)
    assert before[f"marks registry:{name}"] == 3
    assert 3600 <= before[f"oldest_mark_age_seconds registry:{name}"] < 3900
    assert db.cli("reconcile", "copy").returncode == 0
    db.start("schedule", "--loop")
    expected = {
        f"marks registry:{name}": 0,
        f"registry_items {name} synced": 2,
        f"registry_items {name} failed": 1,
        f"slots_capacity registry:{name}": 3,
        "reconciler_drift_rows copy": 7,
        "reconciler_rows_written_total copy": 7,
        "recurring_refused tidy": 1,
    }
    wait_until(lambda: expected.items() <= scrape(db).items(), str(expected))

    names = {series.split()[0] for series in scrape(db)}
    assert set(re.findall(r"bgops_(\w+)", (ROOT / "docs/how-to/monitoring.md").read_text())) == names
    assert {"up"} < set(re.findall(r"bgops_(\w+)", (ROOT / "deploy/alerts.yml").read_text())) < names


def test_a_large_registry_is_not_scanned_and_its_few_failures_are_still_exact(db):
    bgops.Registry("files").create(db.connect())
    # Thinly filled pages make it large cheaply. The statistics are from when every item was pending.
    db.execute("""
        ALTER TABLE files SET (fillfactor = 20, autovacuum_enabled = false);
        INSERT INTO files (id) SELECT generate_series(1, 1000); ANALYZE files; DELETE FROM files;
        INSERT INTO files (id, state, verification_state)
        SELECT id, CASE WHEN id % 20000 = 0 THEN 3 ELSE 2 END, 2 FROM generate_series(1, 70000) id""")
    with Connection(db.url) as connection, connection.transaction():
        found = census.take(connection, db.value("SELECT 'files'::regclass::oid"))
        read = connection.first_row(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'files'"
        )
    assert (found.state["failed"], found.state["pending"]) == (
        census.ItemCount(3, True),
        census.ItemCount(0, True),
    )
    assert found.state["synced"] == census.ItemCount(pytest.approx(70000, rel=0.02), False)
    assert 0 < read[0] < 20000


def test_a_database_that_is_down_is_reported_and_the_rest_are_still_printed(db):
    (db.folder / "two.toml").write_text(
        f'[databases.main]\nurl = "{db.url}"\n[databases.ci]\nurl = "{db.url}_gone"'
    )
    result = db.cli("metrics", "--config", "two.toml")
    found = parse(result.stdout)
    assert (result.returncode, found["up main"], found["slots_capacity main operations"]) == (1, 1, 4)
    assert {name: value for name, value in found.items() if " ci" in name} == {"up ci": 0}
    assert result.stderr.startswith("error: ci: cannot connect")
