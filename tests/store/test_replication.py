"""Synchronous standbys and logical replication."""

import pytest

from tests.store.test_partitions import partitions, upkeep_after
from tests.support import counters, local_cluster, wait_until
from tests.support.counters import await_batch, counts, enqueue, field, ok
from tests.support.oracle import refusal

WAITING_COMMIT = """
    SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name LIKE 'bgops operation%'"""
RENEWED = "SELECT count(*) FROM bgops.runners WHERE expires_at > %s"
# A runner that imports this gives up on a reply after 2 seconds, instead of after 20.
IMPATIENT = "from bgops.executor import orchestrator; orchestrator._REPLY_GRACE = 2"


@pytest.fixture(scope="module")
def primary():
    with local_cluster({"wal_level": "logical"}) as cluster:
        cluster.execute("GRANT pg_monitor TO app")
        yield cluster


@pytest.fixture
def db(primary):
    with primary.database() as database:
        yield database


def require_standby(cluster, names):
    cluster.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
    cluster.execute("SELECT pg_reload_conf()")


def await_renewals(db, count):
    for _ in range(count):
        seen = db.value("SELECT max(expires_at) FROM bgops.runners")
        wait_until(lambda seen=seen: db.value(RENEWED, [seen]), "the runner to renew its lease")


@pytest.fixture
def stalled(db, primary):
    """Returns a runner whose COMMIT waits for a standby that never answers."""
    db.execute("UPDATE bgops.control SET lease = '1s'")
    (db.folder / "impatient.py").write_text(IMPATIENT)
    enqueue(db, counters.create(db), *counters.SLOW)
    runner = db.start("schedule", "--loop", "--import", "impatient")
    await_batch(db, 1)
    require_standby(primary, "london")
    try:
        wait_until(lambda: field(db, 1, "waiting_kind") == "sync_standby", "the wait to be reported")
        yield runner
    finally:
        require_standby(primary, "")


def finish(db):
    require_standby(db.cluster, "")
    counters.hurry(db, 1)
    ok(db, "resume", 1)
    ok(db, "finalize", 1)
    assert counts(db) == {1: counters.ROWS}


def test_a_silent_standby_is_named_and_its_commit_outlasts_a_pause_and_sigterm(db, stalled):
    backend, visible = db.value(WAITING_COMMIT), counts(db)
    is_overdue = f"SELECT query_start < now() - interval '3s' FROM pg_stat_activity WHERE pid = {backend}"
    wait_until(lambda: db.value(is_overdue), "the reply timeout to pass")
    assert "london" in db.show(1)["waiting_for"]
    assert "london" in stalled.stderr_text
    assert (field(db, 1, "status"), counters.slots(db)) == ("active", 1)

    db.ok("pause", 1, timeout=20)
    assert field(db, 1, "status") == "paused"
    stalled.terminate()
    assert stalled.wait(30) == 0
    assert (db.value(WAITING_COMMIT), counts(db)) == (backend, visible)
    finish(db)


def test_a_runner_that_takes_over_leaves_the_waiting_commit_alone(db, stalled):
    backend, visible = db.value(WAITING_COMMIT), counts(db)
    stalled.kill()
    successor = db.start("schedule", "--loop")
    wait_until(lambda: "lease expired" in successor.stderr_text, "the takeover")
    await_renewals(db, 2)
    assert field(db, 1, "waiting_kind") == "sync_standby"
    db.ok("pause", 1, timeout=20)
    successor.terminate()
    assert successor.wait(30) == 0
    assert (db.value(WAITING_COMMIT), counts(db)) == (backend, visible)
    finish(db)


def test_a_subscriber_to_all_tables_keeps_up_through_retention(db, primary):
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES", role="postgres")
    with primary.database() as subscriber:
        statement = counters.create(db, rows=10)
        counters.create(subscriber, rows=10)
        db.execute("SELECT pg_create_logical_replication_slot('copy', 'pgoutput')", role="postgres")
        subscriber.execute(
            f"CREATE SUBSCRIPTION copy CONNECTION '{db.url_for('postgres')}' PUBLICATION everything"
            " WITH (create_slot = false, copy_data = false)",
            role="postgres",
        )
        try:
            ok(db, "run", statement)
            ok(db, "pause", enqueue(db, "UPDATE t SET n = 7", "--unordered"))
            assert upkeep_after(db, 13) == [1]
            assert counters.statuses(db) == ["finished", "paused"]
            assert upkeep_after(db, 2) == [1]
            assert counters.statuses(db) == ["paused"]
            for table in ("background_operation_jobs", "events", "samples"):
                assert db.value(f"SELECT count(*) FROM bgops.{table} WHERE operation_id = 1") == 0
            assert (db.show(1)["rows_changed"], db.show(1)["statement"]) == (10, "")
            assert db.value("SELECT rows_changed FROM bgops.dropped_totals") == 10
            assert "has already finished" in refusal(db, "run", statement)
            ok(db, "run", statement, "--again", "--unordered")
            wait_until(lambda: counts(subscriber) == {2: 10}, "the subscriber to catch up")
        finally:
            subscriber.execute("DROP SUBSCRIPTION copy", role="postgres")
    db.execute("DROP PUBLICATION everything", role="postgres")
    ok(db, "schedule")
    assert partitions(db) == [1, 2]
