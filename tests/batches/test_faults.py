import psycopg
import pytest

from tests.support import counters, wait_until
from tests.support.counters import (
    PATIENT,
    ROWS,
    SLOW,
    await_batch,
    await_blocked_batch,
    await_status,
    counts,
    enqueue,
    expire_leases,
    hurry,
    ok,
    row_locked,
    slots,
)


def assert_done_once(db, operation=1):
    await_status(db, operation, "finished")
    assert counts(db) == {1: ROWS}
    assert db.show(operation)["rows_changed"] == ROWS


def test_a_runner_frozen_in_mid_batch_repeats_nothing_when_it_wakes_after_a_takeover(db):
    enqueue(db, counters.create(db), *PATIENT)
    with row_locked(db):
        frozen = db.start("schedule")
        await_blocked_batch(db)
        frozen.freeze()
    expire_leases(db)
    ok(db, "finalize", 1)

    frozen.thaw()

    assert frozen.wait(30) == 0
    assert_done_once(db)


def test_a_runner_frozen_between_batches_gives_way_to_the_one_that_took_over(db):
    enqueue(db, counters.create(db), *SLOW)
    frozen = db.start("schedule")
    await_batch(db, 1)
    counters.freeze_between_transactions(db, frozen)
    expire_leases(db)
    successor = db.start("finalize", 1)
    wait_until(lambda: db.value("SELECT runner FROM bgops.slots WHERE expires_at > now()"), "the takeover")
    await_batch(db, 1)

    frozen.thaw()

    assert frozen.wait(30) == 0
    hurry(db, 1)
    assert successor.wait(30) == 0
    assert_done_once(db)


def test_a_frozen_runner_lets_go_of_the_applications_rows_with_no_takeover(db):
    enqueue(db, counters.create(db), *PATIENT)
    with row_locked(db):
        frozen = db.start("schedule")
        await_blocked_batch(db)
        frozen.freeze()

    application = db.connect()
    application.execute("SET lock_timeout = '20s'")
    assert application.execute("SELECT n FROM t WHERE id = 2001 FOR UPDATE").fetchone() == (0,)

    frozen.thaw()
    assert_done_once(db)


def test_run_goes_on_after_all_its_backends_are_terminated(db):
    statement = counters.create(db)
    with row_locked(db):
        runner = db.start("run", statement, *PATIENT)
        await_blocked_batch(db)
        terminated = db.rows(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE datname = current_database() AND application_name LIKE 'bgops%'"
        )
    assert len(terminated) >= 2

    assert runner.wait(30) == 0
    assert_done_once(db)


@pytest.mark.parametrize("rows", [1000, ROWS], ids=["the first batch", "the only batch"])
def test_a_batch_whose_commit_goes_unanswered_is_not_repeated(db, proxy, rows):
    enqueue(db, counters.create(db), "--batch-size", rows)
    line = proxy(db)
    dropped = line.drop_commit_reply(after="SET n = n + 1")

    runner = db.via(line.port).bgops("finalize", 1)

    assert (runner.returncode, dropped.is_set()) == (0, True)
    assert_done_once(db)


def test_a_split_whose_commit_goes_unanswered_loses_no_range(db, proxy):
    enqueue(db, counters.create(db), "--batch-size", 200, "--parallel", 3)
    line = proxy(db)
    dropped = line.drop_commit_reply(after="INSERT INTO bgops.background_operation_jobs")

    runner = db.via(line.port).bgops("finalize", 1)

    assert (runner.returncode, dropped.is_set()) == (0, True)
    assert_done_once(db)


def test_run_rides_out_a_crash_of_the_server(own_server):
    server = own_server()
    db = server.database()
    runner = db.start("run", counters.create(db), *SLOW, "--parallel", 2)
    await_batch(db, 1)

    server.crash()
    wait_until(lambda: "unreachable" in runner.stderr_text, "the runner to notice")
    server.start()

    await_batch(db, 1)
    hurry(db, 1)
    assert runner.wait(30) == 0
    assert_done_once(db)


def test_batches_that_a_promoted_standby_never_received_are_done_again(own_server, proxy):
    primary = own_server()
    db = primary.database()
    enqueue(db, counters.create(db), *SLOW, "--parallel", 2)
    standby = primary.standby()
    copy, line = db.via(standby.port), proxy(db)
    runner = db.via(line.port).start("finalize", 1)
    await_batch(copy, 1)
    standby.stop()
    await_batch(db, 1)
    await_batch(db, 1)
    done_on_primary = counts(db)[1]

    primary.crash()
    standby.start()
    standby.promote()
    assert counts(copy)[1] < done_on_primary
    line.retarget(standby.port)

    hurry(copy, 1)
    assert runner.wait(40) == 0
    assert_done_once(copy)


def test_a_runner_leaves_a_primary_that_turned_read_only(own_server, proxy):
    primary = own_server()
    db = primary.database()
    enqueue(db, counters.create(db), *SLOW)
    standby = primary.standby()
    copy, line = db.via(standby.port), proxy(db)
    runner = db.via(line.port).start("finalize", 1)
    await_batch(copy, 1)

    primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
    primary.execute("SELECT pg_reload_conf()")
    wait_until(lambda: "read-only" in runner.stderr_text, "the runner to notice")
    standby.promote()
    line.retarget(standby.port)

    hurry(copy, 1)
    assert runner.wait(40) == 0
    assert_done_once(copy)


def test_dropping_the_table_fails_its_operation_and_no_other(db):
    enqueue(db, counters.create(db, "doomed"), *SLOW)
    enqueue(db, counters.create(db), *SLOW)
    runner = db.start("schedule")
    await_batch(db, 1)

    db.execute("DROP TABLE doomed")

    await_status(db, 1, "failed")
    assert "doomed" in db.show(1)["error"]
    hurry(db, 2)
    assert runner.wait(30) == 0
    assert_done_once(db, 2)


@pytest.mark.parametrize("parallel", [1, 3])
def test_a_table_that_replaces_the_target_is_left_untouched(db, parallel):
    runner = db.start("run", counters.create(db), *SLOW, "--parallel", parallel)
    await_batch(db, 1)
    counters.create(db, "replacement")

    db.execute("ALTER TABLE t RENAME TO former; ALTER TABLE replacement RENAME TO t")

    assert runner.wait(30) == 1
    shown = db.show(1)
    assert (shown["status"], slots(db)) == ("failed", 0)
    assert "and replaced" in shown["error"]
    assert counts(db) == {0: ROWS}
    assert counts(db, "former") == {1: shown["rows_changed"], 0: ROWS - shown["rows_changed"]}


@pytest.mark.parametrize("pool_size", [1, 3])
def test_through_pgbouncer_the_work_is_done_once_and_nothing_is_left_behind(db, pgbouncer, pool_size):
    statement = counters.create(db)
    pooled = pgbouncer(db, pool_size)

    def on_every_server_connection():
        # Transactions that are open together each get a connection of their own.
        clients = [psycopg.connect(pooled.url, application_name="shop") for _ in range(pool_size)]
        query = "SELECT pg_backend_pid(), name, setting FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'"
        found = {row for client in clients for row in client.execute(query)}
        for client in clients:
            assert client.execute("SELECT name FROM pg_prepared_statements").fetchall() == []
            assert client.execute("SELECT pg_listening_channels()").fetchall() == []
            client.rollback()
            client.close()
        return found

    before = on_every_server_connection()
    pooled.ok("run", statement, "--batch-size", 100, "--parallel", 3, "--set", "work_mem=7MB")

    assert_done_once(db)
    # PgBouncer lends a client that gives no name the last one's. A slot's would get it terminated.
    assert pooled.value("SHOW application_name") in ("", "shop")
    assert on_every_server_connection() - before == set()
    assert (
        db.rows("SELECT locktype FROM pg_locks WHERE pid = ANY (%s)", [list({pid for pid, _, _ in before})])
        == []
    )
