"""A health query that raises stops nothing. Only a limit that the user gave holds."""

import pytest

import bgops
from tests.support import local_cluster
from tests.support.counters import counts

WORK = "UPDATE t SET n = n + 1"
POSITIONS = "FUNCTION pg_current_wal_lsn, pg_current_wal_flush_lsn, pg_current_wal_insert_lsn"


@pytest.fixture(scope="module")
def server():
    with local_cluster({"archive_mode": "on", "archive_command": "true"}) as cluster:
        cluster.execute("GRANT pg_monitor TO app")
        cluster.standby()
        yield cluster


@pytest.fixture
def db(server):
    with server.database() as database:
        database.execute(
            "CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO t SELECT generate_series(1, 300)"
        )
        yield database


def revoke(db, what):
    db.execute(f"REVOKE ALL ON {what} FROM PUBLIC", role="postgres")


def test_default_limits_warn_once_and_go_on(db):
    revoke(db, POSITIONS)
    warnings = ["replica lag cannot be read", "archive backlog cannot be read"]
    planned = db.cli("plan", WORK)
    assert [planned.stdout.count(warning) for warning in warnings] == [1, 1]
    ran = db.bgops("run", WORK, "--batch-size", 100, "--sleep", "150ms")
    assert (ran.returncode, [ran.stderr.count(warning) for warning in warnings]) == (0, [1, 1])
    assert counts(db) == {1: 300}

    db.cli("enqueue", WORK, "--again")
    assert db.cli("tune", 2, "--batch-size", 100, "--sleep", "150ms").returncode == 0
    log = db.bgops("schedule").stderr
    assert ([log.count(warning) for warning in warnings], counts(db)) == ([1, 1], {2: 300})


def test_the_callers_transaction_survives(db):
    revoke(db, "pg_stat_replication, pg_stat_archiver")
    connection = db.connect(autocommit=False)
    connection.execute("INSERT INTO t VALUES (301)")
    bgops.enqueue(connection, WORK)
    connection.commit()
    db.cli("schedule")
    assert counts(db) == {1: 301}


@pytest.mark.parametrize(
    ("option", "value", "kind", "revoked"),
    [
        ("--max-lag", "10s", "replica_lag", "pg_stat_replication"),
        ("--max-archive-backlog", "512MB", "wal_archive", "pg_stat_archiver"),
        ("--max-wal-rate", "1GB", "wal_rate", POSITIONS),
    ],
)
def test_a_limit_that_was_given_holds_until_it_is_lifted(db, option, value, kind, revoked):
    revoke(db, revoked)
    queued = db.cli("enqueue", WORK, option, value)
    assert (queued.returncode, "will be held" in queued.stderr) == (0, True)
    assert db.cli("schedule").returncode == 0
    shown = db.show(1)
    assert (shown["waiting_kind"], shown["rows_changed"]) == (kind, 0)
    assert "cannot be read" in shown["waiting_for"]
    assert db.cli("check").returncode == 1
    assert db.cli("run", WORK, option, "off").returncode == 0


@pytest.mark.parametrize("limit", ['max_lag = "5s"', 'max_archive_backlog = "1GB"', 'max_wal_rate = "1GB"'])
def test_check_warns_under_default_limits_and_fails_under_a_configured_one(db, limit):
    revoke(db, POSITIONS)
    checked = db.cli("check")
    assert (checked.returncode, checked.stdout.count("cannot be read")) == (0, 2)
    (db.folder / "bgops.toml").write_text(f"[databases.main]\n{limit}")
    checked = db.cli("check")
    assert (checked.returncode, checked.stdout.count("failure")) == (1, 1)


@pytest.mark.parametrize(
    "revoked", ["pg_stat_activity", "pg_replication_slots, pg_prepared_xacts", "FUNCTION pg_current_snapshot"]
)
def test_vacuum_goes_on(db, revoked):
    revoke(db, revoked)
    ran = db.cli("run", WORK, "--vacuum-every", "25%")
    assert (ran.returncode, "did not finish" in ran.stderr) == (0, False), ran.stderr
    assert db.value("SELECT relallvisible + reltuples > 0 FROM pg_class WHERE relname = 't'")
