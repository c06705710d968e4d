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
    vacuums = "SELECT vacuum_count FROM pg_stat_user_tables WHERE relname = 't'"
    for database in (db, parallel):
        assert wait_until(lambda d=database: d.value(vacuums), "the statistics") <= 10
        assert "warning" not in [event["event"] for event in database.show(1)["history"]]


def test_the_backend_whose_snapshot_stops_vacuum_is_named_once(db):
    fill(db, 2000)
    reader = db.connect("other")
    reader.execute("SET application_name = nightly_report")
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    result = db.cli("run", WORK, "--vacuum-every", "25%")
    holder = f"while backend {reader.info.backend_pid} (other, nightly_report) holds an old snapshot"
    assert (result.returncode, result.stderr.count(holder)) == (0, 1)
    assert holder in db.cli("show", 1).stdout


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
