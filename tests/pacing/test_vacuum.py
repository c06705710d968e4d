"""--vacuum-every."""

import pytest

from tests.support import local_cluster, wait_until

WORK = "UPDATE t SET n = n + 1"


@pytest.fixture(scope="module")
def server():
    """A transaction in any database of a shared server could keep vacuum from reclaiming."""
    with local_cluster({"autovacuum": "off"}) as cluster:
        yield cluster


def fill(db, rows):
    db.execute(f"""
        CREATE TABLE t (id int PRIMARY KEY, n int, padding text);
        INSERT INTO t SELECT id, 0, repeat('x', 100) FROM generate_series(1, {rows}) id;
        CREATE INDEX ON t (n);
        ANALYZE t""")


def growth(db, *options):
    size = "SELECT pg_relation_size('t')"
    before = db.value(size)
    result = db.cli("run", WORK, *options)
    assert result.returncode == 0, result.stderr
    assert db.rows("SELECT DISTINCT n FROM t") == [(1,)]
    return db.value(size) / before


def test_a_rewrite_that_vacuums_reuses_its_own_space(db):
    fill(db, 20_000)
    unvacuumed, parallel = db.clone(), db.clone()
    assert growth(unvacuumed) > 1.8
    assert growth(db, "--vacuum-every", "10%") <= 1.2
    assert growth(parallel, "--vacuum-every", "10%", "--parallel", 3) <= 1.2

    for database in (db, parallel):
        assert wait_until(lambda d=database: vacuums(d, "t"), "the statistics") <= 10
        assert "warning" not in [event["event"] for event in database.show(1)["history"]]


def test_an_old_snapshot_that_stops_vacuum_holds_the_operation_and_is_named(db):
    fill(db, 2000)
    reader = db.connect("other")
    reader.execute("SET application_name = nightly_report")
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    runner = db.start("run", WORK, "--vacuum-every", "25%")
    wait_until(lambda: db.value("SELECT waiting_kind FROM bgops.operations WHERE status = 'held'"), "a hold")
    shown = db.show(1)
    assert (
        f"backend {reader.info.backend_pid} (other, nightly_report) holds an old snapshot"
        in shown["waiting_for"]
    )
    assert (shown["waiting_kind"], shown["rows_changed"] < 1000) == ("vacuum", True)
    reader.execute("COMMIT")
    assert runner.wait(30) == 0, runner.stderr_text
    assert db.rows("SELECT DISTINCT n FROM t") == [(1,)]


def test_a_long_vacuum_of_another_table_is_no_old_snapshot(db):
    fill(db, 2000)
    db.execute("CREATE TABLE big AS SELECT generate_series(1, 200000)")
    slow = db.connect()
    slow.execute("SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1")
    slow.pgconn.send_query(b"VACUUM big")
    try:
        wait_until(lambda: db.rows("SELECT FROM pg_stat_progress_vacuum"), "the vacuum to begin")
        assert db.start("run", WORK, "--vacuum-every", "25%").wait(20) == 0
        assert db.rows("SELECT FROM pg_stat_progress_vacuum")
    finally:
        db.execute("SELECT pg_terminate_backend(%s)", [slow.info.backend_pid])


def test_a_role_that_cannot_vacuum_is_refused_at_enqueue_and_warned_as_a_runner(db):
    fill(db, 2000)
    db.execute("GRANT SELECT, UPDATE ON t TO other")
    db.cli("install", "--grant", "other")
    as_other = ("--url", db.url_for("other"))
    result = db.cli("enqueue", WORK, "--vacuum-every", "25%", *as_other)
    assert (result.returncode, "needs a role that owns t" in result.stderr) == (2, True)

    assert db.cli("enqueue", WORK, "--vacuum-every", "25%").stdout == "1\n"
    assert "cannot vacuum" in db.cli("schedule", *as_other).stderr
    assert db.show(1)["status"] == "finished"


def vacuums(db, table):
    return db.value("SELECT pg_stat_get_vacuum_count(%s::regclass)", [table])


def make_vacuum_outlast(db, server, timeout):
    if timeout == "transaction_timeout" and server.version < 17:
        pytest.skip("transaction_timeout is new in PostgreSQL 17")
    fill(db, 1000)
    # The cost settings make a vacuum sleep at every page.
    db.execute(f"""
        ALTER ROLE app IN DATABASE {db.name} SET {timeout} = '700ms';
        ALTER ROLE app IN DATABASE {db.name} SET vacuum_cost_delay = '20ms';
        ALTER ROLE app IN DATABASE {db.name} SET vacuum_cost_limit = 1""")


TIMEOUTS = ["statement_timeout", "transaction_timeout"]
ONE_VACUUM = ["--vacuum-every", "60%", "--batch-size", 100]


@pytest.mark.parametrize("timeout", TIMEOUTS)
def test_a_roles_timeout_is_lifted_for_the_vacuum_alone(db, server, timeout):
    make_vacuum_outlast(db, server, timeout)
    work = f"UPDATE t SET n = n + 1, padding = current_setting('{timeout}')"
    result = db.bgops("run", work, *ONE_VACUUM, timeout=30)
    assert (result.returncode, "did not finish" in result.stderr) == (0, False), result.stderr
    assert wait_until(lambda: vacuums(db, "t"), "the statistics") == 1
    assert db.value("SELECT count(*) FROM t WHERE padding = '0'") == 0


@pytest.mark.parametrize("timeout", TIMEOUTS)
def test_behind_a_pooler_a_timeout_is_named_and_the_work_goes_on(db, server, pgbouncer, timeout):
    make_vacuum_outlast(db, server, timeout)
    pooled, fix = (
        pgbouncer(db, 1 if timeout == "statement_timeout" else 4),
        f"ALTER ROLE app SET {timeout} = 0",
    )
    (db.folder / "bgops.toml").write_text('[databases.main]\nvacuum_every = "60%"')
    checked = pooled.bgops("check")
    assert (checked.returncode, fix in checked.stdout) == (0, True)
    result = pooled.bgops("run", WORK, *ONE_VACUUM, timeout=30)
    assert (result.returncode, result.stderr.count(fix)) == (0, 1), result.stderr
    assert (db.rows("SELECT DISTINCT n FROM t"), vacuums(db, "t")) == ([(1,)], 0)
    assert pooled.value(f"SHOW {timeout}") == "700ms"


def test_inheritance_children_are_vacuumed(db):
    fill(db, 500)
    db.execute("""
        CREATE TABLE "A child" (PRIMARY KEY (id)) INHERITS (t);
        INSERT INTO "A child" SELECT generate_series(501, 1000), 0""")
    assert db.cli("run", WORK, *ONE_VACUUM).returncode == 0
    assert wait_until(lambda: vacuums(db, '"A child"'), "the child's vacuum", timeout=5) == 1


def test_a_partition_that_the_role_cannot_vacuum_is_named(db, server):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
        CREATE TABLE t_all PARTITION OF t DEFAULT;
        INSERT INTO t SELECT generate_series(1, 1000), 0;
        GRANT ALL ON t TO other""")
    if server.version < 17:
        db.execute("ALTER TABLE t OWNER TO other", role="postgres")
    db.cli("install", "--grant", "other")
    as_other = ("--url", db.url_for("other"))
    assert "cannot vacuum t_all" in db.cli("enqueue", WORK, *ONE_VACUUM, *as_other).stderr
    assert "cannot vacuum t_all" in db.cli("schedule", *as_other).stderr
    assert (db.show(1)["status"], vacuums(db, "t_all")) == ("finished", 0)
