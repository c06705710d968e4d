"""Installing and upgrading from offline SQL, under a role's limits, and with unusual grants."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.alembic.test_migrations import Project
from tests.support import counters, wait_until
from tests.support.counters import counts, ok

UNGRANTED = """
    SELECT oid::regproc::text FROM pg_proc
    WHERE pronamespace = 'bgops'::regnamespace AND NOT has_function_privilege('other', oid, 'EXECUTE')"""


def test_offline_sql_installs_and_can_be_repeated(bare_db):
    run_offline_sql(bare_db)


def test_offline_sql_upgrades_and_can_be_repeated(old_db):
    run_offline_sql(old_db)


def test_offline_sql_leaves_an_installed_schema_alone(db):
    run_offline_sql(db)


def run_offline_sql(db):
    script = Project(db, ("install()", "pass"), ("install(grant='other')", "pass"))(
        "upgrade", "head", sql=True
    )
    db.execute(script)
    assert db.value("SELECT revision FROM bgops.schema_version", role="other") == "0003"
    ok(db, "run", counters.create(db, rows=5))
    assert counts(db) == {1: 5}


@pytest.mark.parametrize("how", ["install", "offline SQL", "printed SQL"])
def test_an_upgrade_waits_for_its_locks_for_longer_than_the_roles_statement_timeout(old, old_db, how):
    db = old_db
    script = None
    if how == "offline SQL":
        script = Project(db, ("install()", "pass"))("upgrade", "head", sql=True)
    elif how == "printed SQL":
        script = ok(db, "install", "--sql", "--from", old.revision)
    db.execute(f"ALTER ROLE app IN DATABASE {db.name} SET statement_timeout = '700ms'")
    has_waited = """
        SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
        AND wait_event IN ('relation', 'PgSleep') AND query_start < now() - interval '800ms'"""
    with ThreadPoolExecutor() as pool, db.connect(autocommit=False) as reader:
        reader.execute("TABLE bgops.operations")
        upgrade = pool.submit(db.connect().execute, script) if script else pool.submit(db.ok, "install")
        wait_until(lambda: upgrade.done() or db.value(has_waited), "the timeout to pass")
    upgrade.result()
    assert db.value("SELECT revision FROM bgops.schema_version") == "0003"


def test_grants_to_public_are_carried_over_to_the_new_objects(old_db):
    db = old_db
    db.execute("GRANT USAGE ON SCHEMA bgops TO PUBLIC")
    for kind in ("TABLES", "SEQUENCES", "FUNCTIONS"):
        db.execute(f"GRANT ALL ON ALL {kind} IN SCHEMA bgops TO PUBLIC")
    ok(db, "install")
    assert db.rows(UNGRANTED) == []
    statement = counters.create(db, rows=5)
    db.execute("GRANT ALL ON t TO other")
    ok(db, "run", statement, "--url", db.url_for("other"))
    assert counts(db) == {1: 5}


def test_an_upgrade_grants_nothing_to_public_that_it_did_not_have(old_db):
    ok(old_db, "install")
    functions = old_db.value("SELECT count(*) FROM pg_proc WHERE pronamespace = 'bgops'::regnamespace")
    assert len(old_db.rows(UNGRANTED)) == functions
