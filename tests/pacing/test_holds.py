"""Each hold names its reason, gives up its slot, keeps no transaction open and ends by itself."""

import json
from contextlib import ExitStack, contextmanager, nullcontext

import psutil
import pytest

from tests.support import local_cluster, wait_until
from tests.support.counters import counts
from tests.support.wrong_clock import WrongClock

WORK = "UPDATE t SET n = n + 1"
IS_AT_REST = """
    SELECT count(*) > 0 AND count(xact_start) = 0 AND NOT EXISTS (SELECT FROM bgops.slots)
    FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'bgops%'"""


def fill(db, rows=300):
    db.execute(
        f"CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO t SELECT generate_series(1, {rows})"
    )
    return db


@contextmanager
def held(db, *options, kind, reason):
    """The body runs during the hold, and removes its cause."""
    runner = db.start("run", WORK, *options)
    waiting_for = "SELECT waiting_for FROM bgops.operations WHERE status = 'held'"
    wait_until(lambda: reason in (db.value(waiting_for) or ""), f"a hold for {reason}")
    assert db.value(waiting_for.replace("waiting_for", "waiting_kind")) == kind
    wait_until(lambda: db.value(IS_AT_REST), "the live runner to have no slot and no transaction")
    assert counts(db).get(0)
    yield runner
    assert runner.wait(30) == 0, runner.stderr_text
    assert list(counts(db)) == [1]


def attempt(db, *options):
    """How the work stands after one `schedule`."""
    assert db.cli("enqueue", WORK, *options).returncode == 0
    assert db.cli("schedule").returncode == 0
    return db.show(1)


@pytest.fixture(scope="module")
def pair():
    with local_cluster() as primary:
        primary.execute("GRANT pg_monitor TO app")
        yield primary, primary.standby(name="reports")


@pytest.fixture
def replicated(pair):
    """A database whose standby has caught up."""
    primary, standby = pair
    with primary.database() as db:
        fill(db)
        standby.execute("SELECT pg_wal_replay_resume()")
        caught_up = "SELECT bool_and(replay_lsn >= %s::pg_lsn) FROM pg_stat_replication"
        position = db.value("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: db.value(caught_up, [position]), "the standby to catch up")
        yield db


@pytest.fixture
def standby(pair):
    return pair[1]


def fall_behind(db):
    db.execute("CREATE TABLE unreplayed ()")
    written = db.value("SELECT clock_timestamp()")
    wait_until(lambda: db.value("SELECT now() > %s + interval '300ms'", [written]), "the write to age")


def pause_replay(db, standby):
    standby.execute("SELECT pg_wal_replay_pause()")
    wait_until(lambda: standby.value("SELECT pg_get_wal_replay_pause_state()") == "paused", "replay to pause")
    fall_behind(db)


def test_a_standby_with_replay_paused_holds(replicated, standby):
    pause_replay(replicated, standby)
    with held(
        replicated,
        "--max-lag",
        "200ms",
        kind="replica_lag",
        reason="the standby reports is more than 200ms behind",
    ) as runner:
        wait_until(lambda: "replica lag: the standby reports" in runner.stderr_text, "run to say why")
        assert counts(replicated) == {0: 300}
        standby.execute("SELECT pg_wal_replay_resume()")


def test_a_standby_with_its_receiver_frozen_holds(replicated, standby):
    with ExitStack() as freezing:
        freezing.enter_context(frozen(standby))
        fall_behind(replicated)
        reason = "the standby reports is more than 200ms behind"
        with held(replicated, "--max-lag", "200ms", kind="replica_lag", reason=reason):
            freezing.close()


@contextmanager
def clock_ahead(db, standby, hours):
    def connect(conninfo, hours):
        standby.execute(f"ALTER SYSTEM SET primary_conninfo = $${conninfo}$$")
        standby.execute("SELECT pg_reload_conf()")
        seen = """SELECT round(extract(epoch FROM reply_time - now()) / 3600) FROM pg_stat_replication
                  WHERE state = 'streaming'"""
        wait_until(lambda: db.rows(seen) == [(hours,)], "the primary to see the standby's clock")

    direct = standby.value("SHOW primary_conninfo")
    with WrongClock(db.port, hours * 3600) as proxy:
        try:
            connect(f"{direct} port={proxy.port}", hours)
            yield
        finally:
            standby.execute("SELECT pg_wal_replay_resume()")
            connect(direct, 0)


@contextmanager
def frozen(standby):
    receiver = psutil.Process(standby.value("SELECT pid FROM pg_stat_wal_receiver"))
    receiver.suspend()
    try:
        wait_until(lambda: receiver.status() == psutil.STATUS_STOPPED, "the receiver to stop")
        yield
    finally:
        receiver.resume()


@pytest.mark.parametrize("trouble", ["paused", "frozen"])
def test_a_standby_whose_clock_is_ahead_still_holds(replicated, standby, trouble):
    with clock_ahead(replicated, standby, 1), frozen(standby) if trouble == "frozen" else nullcontext():
        if trouble == "paused":
            pause_replay(replicated, standby)
        else:
            fall_behind(replicated)
        shown = attempt(replicated, "--max-lag", "200ms")
    assert (shown["waiting_kind"], shown["rows_changed"]) == ("replica_lag", 0)


def test_a_standby_whose_clock_is_behind_does_not_hold(replicated, standby):
    with clock_ahead(replicated, standby, -1):
        pause_replay(replicated, standby)
        assert attempt(replicated, "--max-lag", "10min")["status"] == "finished"


def test_a_standby_that_was_silent_before_the_runner_began_holds(replicated, standby):
    with frozen(standby):
        fall_behind(replicated)
        shown = attempt(replicated, "--max-lag", "10min")
    assert (shown["rows_changed"], "reports is behind, and is not replying" in shown["waiting_for"]) == (
        0,
        True,
    )


@pytest.mark.parametrize(("ignored", "status"), [("reports", "finished"), ("another", "held")])
def test_only_the_standbys_in_ignore_replicas_may_lag(replicated, standby, ignored, status):
    pause_replay(replicated, standby)
    (replicated.folder / "bgops.toml").write_text(
        f'[databases.main]\nmax_lag = "200ms"\nignore_replicas = ["{ignored}"]'
    )
    assert attempt(replicated)["status"] == status


def test_unreadable_lag_warns_by_default_and_holds_if_a_limit_was_given(replicated):
    db, unreadable = replicated, "the lag of the standby reports cannot be read"
    db.cluster.execute("REVOKE pg_monitor FROM app")
    try:
        assert unreadable in db.cli("plan", WORK).stdout
        result = db.cli("run", "DELETE FROM t WHERE id = 1")
        assert (result.returncode, unreadable in result.stderr) == (0, True)
        with held(db, "--max-lag", "10s", kind="replica_lag", reason=unreadable):
            db.cluster.execute("GRANT pg_monitor TO app")
    finally:
        db.cluster.execute("GRANT pg_monitor TO app")


def test_a_lagging_standby_that_disconnects_holds_until_its_slot_is_dropped(own_server):
    primary = own_server({})
    primary.execute("GRANT pg_monitor TO app")
    primary.execute("SELECT pg_create_physical_replication_slot('reports', true)")
    standby = primary.standby({"primary_slot_name": "reports"}, name="reports")
    with primary.database() as db:
        wait_until(lambda: db.value("SELECT active FROM pg_replication_slots"), "the standby to use its slot")
        pause_replay(fill(db), standby)
        with held(db, "--max-lag", "200ms", kind="replica_lag", reason="the standby reports"):
            standby.stop()
            wait_until(
                lambda: "disconnected" in (db.show(1)["waiting_for"] or ""), "the hold to outlast the standby"
            )
            assert counts(db) == {0: 300}
            primary.execute("SELECT pg_drop_replication_slot('reports')")


def test_a_lagging_standby_holds_nothing_once_it_is_ignored(own_server):
    primary = own_server({})
    primary.execute("GRANT pg_monitor TO app")
    primary.execute("SELECT pg_create_physical_replication_slot('reports', true)")
    standby = primary.standby({"primary_slot_name": "reports"}, name="reports")
    with primary.database() as db:
        wait_until(lambda: db.value("SELECT active FROM pg_replication_slots"), "the standby to use its slot")
        pause_replay(fill(db), standby)
        db.ok("enqueue", WORK, "--max-lag", "200ms")
        wait_until(
            lambda: (
                db.ok("schedule") is not None
                and db.value("SELECT lagging_slots FROM bgops.background_operation_workers")
            ),
            "the slot to be remembered",
        )
        (db.folder / "bgops.toml").write_text(
            f'[databases.main]\nurl = "{db.url}"\nignore_replicas = ["reports"]\n'
        )
        db.start("schedule", "--loop")
        wait_until(lambda: counts(db) == {1: 300}, "the work")


@contextmanager
def logical_slot(own_server, settings):
    """A database with a slot that nobody reads, and a function that reads all of it."""
    cluster = own_server({"wal_level": "logical", **settings})
    with cluster.database() as db:
        fill(db).execute("SELECT pg_create_logical_replication_slot('cdc', 'pgoutput')", role="postgres")

        def consume():
            # The second checkpoint lets the slot give up the WAL before the first.
            for _ in range(2):
                db.execute("CHECKPOINT", role="postgres")
                db.execute("SELECT pg_replication_slot_advance('cdc', pg_current_wal_lsn())", role="postgres")

        yield db, consume
        db.execute("SELECT pg_drop_replication_slot('cdc')", role="postgres")


def test_a_logical_slot_holds_only_while_it_lags_by_more_than_the_limit_that_was_given(own_server):
    with logical_slot(own_server, {}) as (db, consume):
        finish_segments(db.cluster, 2)
        assert db.cli("run", "DELETE FROM t WHERE id = 1").returncode == 0
        with held(db, "--max-slot-lag", "8MB", kind="logical_slot", reason="the slot cdc has more than 8"):
            consume()


def test_a_logical_slot_that_is_about_to_be_invalidated_holds_unless_that_is_turned_off(own_server):
    with logical_slot(own_server, {"max_slot_wal_keep_size": "96MB", "wal_keep_size": "0"}) as (db, consume):
        finish_segments(db.cluster, 5)
        assert db.cli("run", "DELETE FROM t WHERE id = 1", "--max-slot-lag", "off").returncode == 0
        with held(db, kind="logical_slot", reason="would soon invalidate the slot cdc"):
            consume()
        assert db.value("SELECT wal_status FROM pg_replication_slots") == "reserved"


def test_an_idle_physical_slot_that_is_about_to_be_invalidated_holds(own_server):
    server = own_server({"max_slot_wal_keep_size": "96MB", "wal_keep_size": "0"})
    server.execute("SELECT pg_create_physical_replication_slot('away', true)")
    with server.database() as db:
        fill(db)
        finish_segments(server, 5)
        with held(db, kind="logical_slot", reason="would soon invalidate the slot away"):
            server.execute("SELECT pg_drop_replication_slot('away')")


def test_a_plan_can_be_made_on_a_standby(replicated, standby):
    result = replicated.via(standby.port).cli("plan", WORK, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["bounds"] == {"first": ["1"], "last": ["300"]}


@pytest.fixture(scope="module")
def archiving():
    with local_cluster({"archive_mode": "on", "archive_command": "true"}) as cluster:
        yield cluster


def set_archive_command(cluster, command):
    cluster.execute(f"ALTER SYSTEM SET archive_command = '{command}'")
    cluster.execute("SELECT pg_reload_conf()")
    wait_until(lambda: cluster.value("SHOW archive_command") == command, "the setting to be read")


def finish_segments(cluster, count):
    for _ in range(count):
        cluster.execute("SELECT pg_logical_emit_message(true, 'test', ''); SELECT pg_switch_wal()")


def test_a_failing_archive_command_holds(archiving):
    with archiving.database() as db:
        set_archive_command(archiving, "false")
        finish_segments(archiving, 3)
        wait_until(lambda: db.value("SELECT failed_count FROM pg_stat_archiver"), "archiving to fail")
        with held(fill(db), kind="wal_archive", reason="archive_command is failing"):
            set_archive_command(archiving, "true")
            finish_segments(archiving, 1)


@pytest.mark.parametrize("may_monitor", [True, False], ids=["with pg_monitor", "without"])
def test_an_archive_command_that_is_not_found_holds(own_server, may_monitor):
    cluster = own_server({"archive_mode": "on", "archive_command": "no-such-archiver %p"})
    if may_monitor:
        cluster.execute("GRANT pg_monitor TO app")
    with cluster.database() as db:
        finish_segments(cluster, 3)
        if may_monitor:
            cluster.execute("CHECKPOINT")
        shown = attempt(fill(db))
        assert (shown["waiting_kind"], shown["rows_changed"]) == ("wal_archive", 0)
        assert db.value("SELECT failed_count FROM pg_stat_archiver") == 0
        checked = db.cli("check")
        assert (checked.returncode, "archive_command is failing" in checked.stdout) == (1, True)
        # The server waits ten seconds before it starts an archiver again, unless it restarts itself.
        set_archive_command(cluster, "true")
        cluster.crash()
        cluster.start()
        assert db.bgops("run", WORK).returncode == 0


def test_an_archived_backup_label_is_no_backlog(archiving):
    """The label is named after the segment in which its backup began, however long ago that was."""
    label, wal = "000000010000000000000001.00000028.backup", archiving.server.folder / "data" / "pg_wal"
    set_archive_command(archiving, "true")
    with archiving.database() as db:
        fill(db)
        finish_segments(archiving, 2)
        wait_until(lambda: not list(wal.glob("archive_status/*.ready")), "the segments to be archived")
        # A real backup's label races with its last segment, so this one is put there.
        (wal / label).touch()
        (wal / "archive_status" / f"{label}.ready").touch()
        archiving.execute("SELECT pg_reload_conf()")
        wait_until(lambda: db.value("SELECT last_archived_wal FROM pg_stat_archiver") == label, "the label")
        assert attempt(db, "--max-archive-backlog", "16MB")["status"] == "finished"


def test_a_flood_of_wal_holds_until_it_has_passed(archiving):
    """On a private server, as WAL is counted for the whole of it."""
    with archiving.database() as db:
        fill(db)
        options = ["--max-wal-rate", "1MB", "--batch-size", 100]
        row = db.connect(autocommit=False)
        row.execute("SELECT FROM t WHERE id = 300 FOR UPDATE")
        assert attempt(db, *options)["rows_changed"] == 299
        row.rollback()
        db.execute("CREATE TABLE flood AS SELECT generate_series(1, 100000)")
        with held(db, *options, kind="wal_rate", reason="over 1MB a second"):
            pass


def test_a_wal_position_from_an_older_cluster_does_not_lift_the_limit(archiving):
    with archiving.database() as db:
        options = ["--max-wal-rate", "10kB", "--batch-size", 100]
        assert fill(db, 1000).cli("enqueue", WORK, *options).returncode == 0
        db.execute("UPDATE bgops.background_operation_workers SET wal_position = 'FFFF/0'")
        assert db.cli("schedule").returncode == 0
        assert db.show(1)["waiting_kind"] == "wal_rate"


def test_hold_while_holds_between_batches_while_its_query_is_true(db):
    fill(db).execute("CREATE TABLE busy AS SELECT true AS is_busy")
    query = "SELECT is_busy AND EXISTS (SELECT FROM t WHERE n = 1) FROM busy"
    with held(
        db,
        "--hold-while",
        query,
        "--batch-size",
        100,
        kind="hold_while",
        reason="--hold-while query: it returns true",
    ):
        assert counts(db) == {0: 200, 1: 100}
        db.execute("UPDATE busy SET is_busy = false")


def test_an_error_in_hold_while_holds(db):
    with held(
        fill(db),
        "--hold-while",
        "SELECT count(*) > 0 FROM alarms",
        kind="hold_while",
        reason='"alarms" does not exist',
    ):
        db.execute("CREATE TABLE alarms ()")


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("DELETE FROM t RETURNING false", "read-only transaction"),
        ("SELECT false; COMMIT; DELETE FROM t", "multiple commands"),
    ],
)
def test_hold_while_cannot_write(db, query, reason):
    shown = attempt(fill(db), "--hold-while", query)
    assert (shown["status"], reason in shown["waiting_for"]) == ("held", True)
    assert counts(db) == {0: 300}


def window(db, opens_in, closes_in):
    clock = "SELECT to_char(now() AT TIME ZONE 'Asia/Tokyo' + %s * interval '1 hour', 'HH24:MI')"
    return f"{db.value(clock, [opens_in])}-{db.value(clock, [closes_in])} Asia/Tokyo"


def test_a_closed_window_holds_until_the_minute_that_it_opens(db):
    closed = window(db, 2, 3)
    with held(fill(db), "--window", closed, kind="window", reason=f"its window: {closed}"):
        ends = """SELECT to_char(on_hold_until AT TIME ZONE 'Asia/Tokyo', 'HH24:MI')
                  FROM bgops.background_operation_workers"""
        assert db.value(ends) == closed[:5]
        assert db.cli("tune", 1, "--window", window(db, -1, 1)).returncode == 0


def test_the_configs_pacing_is_a_default_that_follows_the_operation(db):
    config = fill(db).folder / "bgops.toml"
    config.write_text('[databases.main]\nhold_while = "true"\nbatch_size = 50')
    assert db.cli("enqueue", WORK).returncode == 0
    config.unlink()
    db.cli("schedule")
    assert "--hold-while" in db.show(1)["waiting_for"]
    assert db.cli("run", WORK, "--hold-while", "off").returncode == 0
    assert (db.show(1)["batches"], counts(db)) == (6, {1: 300})


@pytest.mark.parametrize("parallel", [1, 3])
@pytest.mark.parametrize("limit", [("--rate", 200), ("--sleep", "50ms")], ids=["rate", "sleep"])
def test_a_limit_is_for_the_operation_as_a_whole(db, limit, parallel):
    fill(db).execute("ALTER TABLE t ADD at timestamptz, ADD backend int")
    work = "UPDATE t SET n = n + 1, at = clock_timestamp(), backend = pg_backend_pid()"
    assert db.cli("run", work, *limit, "--batch-size", 10, "--parallel", parallel).returncode == 0
    # The limit counts from the start of the first batch, which is some time before its first row is written.
    ((seconds, backends),) = db.rows("""
        SELECT extract(epoch FROM max(at) - (SELECT started_at FROM bgops.background_operation_workers)),
               count(DISTINCT backend) FROM t""")
    # Thirty batches at 50 ms each, less each slot's last, and a fifth of a second that a rate may spend at once.
    assert seconds >= (30 - parallel) * 0.05 - 0.2
    assert (counts(db), backends > 1) == ({1: 300}, parallel > 1)
