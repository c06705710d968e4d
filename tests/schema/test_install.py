"""`bgops install`, as an ordinary role."""

import pytest
from alembic.script import ScriptDirectory

from bgops.db.queries import shipped
from bgops.schema.version import REVISION
from tests.support import wait_until

TABLE = (
    "CREATE TABLE t AS SELECT id, 0 AS n FROM generate_series(1, 50) id; ALTER TABLE t ADD PRIMARY KEY (id)"
)
WORK = "UPDATE t SET n = n + 1"

OBJECTS = """
    SELECT relname::text, oid, relowner, coalesce(relacl, acldefault('r', relowner)) AS acl
    FROM pg_class WHERE relnamespace = 'bgops'::regnamespace
    UNION ALL
    SELECT proname, oid, proowner, coalesce(proacl, acldefault('f', proowner))
    FROM pg_proc WHERE pronamespace = 'bgops'::regnamespace
    UNION ALL
    SELECT nspname, oid, nspowner, coalesce(nspacl, acldefault('n', nspowner))
    FROM pg_namespace WHERE nspname = 'bgops'"""
GRANTED_TO_PUBLIC = f"SELECT relname FROM ({OBJECTS}) objects, aclexplode(acl) WHERE grantee = 0"


def works(db, role="app"):
    result = db.cli("run", WORK, "--url", db.url_for(role))
    assert result.returncode == 0, result.stderr
    return db.rows("SELECT n, count(*) FROM t GROUP BY n") == [(1, 50)]


def refusal(result):
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def test_the_programs_revision_is_alembics_head():
    assert ScriptDirectory(str(shipped("migrations"))).get_heads() == [REVISION]


def test_an_ordinary_role_installs_and_a_repeat_changes_nothing(bare_db):
    bare_db.execute(TABLE)
    assert bare_db.cli("install").stdout == "main: installed\n"
    assert bare_db.rows(f"SELECT DISTINCT relowner::regrole::text FROM ({OBJECTS}) objects") == [("app",)]
    assert bare_db.rows(GRANTED_TO_PUBLIC) == []
    assert bare_db.rows(
        "SELECT partrelid::regclass::text, partstrat::text FROM pg_partitioned_table"
        " WHERE partrelid::regclass::text LIKE '%background%' ORDER BY 1"
    ) == [("bgops.background_operation_jobs", "l"), ("bgops.background_operation_workers", "l")]
    assert works(bare_db)

    before = sorted(bare_db.rows(OBJECTS))
    assert bare_db.cli("install").stdout == "main: up to date\n"
    assert sorted(bare_db.rows(OBJECTS)) == before
    assert bare_db.show(1)["rows_changed"] == 50


def test_default_privileges_give_public_nothing(bare_db):
    for kind in ("SCHEMAS", "TABLES", "SEQUENCES"):
        bare_db.execute(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO PUBLIC")
    assert bare_db.cli("install").returncode == 0
    assert bare_db.rows(GRANTED_TO_PUBLIC) == []


def test_installs_that_race_take_turns(bare_db):
    bare_db.execute(f"ALTER DATABASE {bare_db.name} SET default_transaction_isolation = serializable")
    # An uncommitted schema of the same name keeps the first install from ending before the second begins.
    gate = bare_db.connect(autocommit=False)
    gate.execute("CREATE SCHEMA bgops")
    racers = [bare_db.start("install") for _ in range(2)]
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    wait_until(lambda: bare_db.value(waiting) == 2, "both installs to begin", timeout=60)
    gate.rollback()
    assert [racer.wait(60) for racer in racers] == [0, 0], [racer.stderr_text for racer in racers]
    assert sorted(racer.stdout_text for racer in racers) == ["main: installed\n", "main: up to date\n"]


def test_the_printed_sql_gives_the_same_working_install(bare_db, db):
    script = bare_db.cli("install", "--sql", "--grant", "other").stdout
    assert bare_db.value("SELECT to_regnamespace('bgops')") is None
    bare_db.execute(script)
    names = f"SELECT relname FROM ({OBJECTS}) objects ORDER BY 1"
    assert bare_db.rows(names) == db.rows(names)
    assert bare_db.rows(GRANTED_TO_PUBLIC) == []
    bare_db.execute(f"{TABLE}; GRANT SELECT, UPDATE ON t TO other")
    assert works(bare_db, "other")
    assert bare_db.cli("install").stdout == "main: up to date\n"


def test_the_users_own_version_table_is_untouched(bare_db):
    bare_db.execute("CREATE TABLE alembic_version AS SELECT 'c0ffee' AS version_num")
    assert bare_db.cli("install").returncode == 0
    assert bare_db.rows("TABLE public.alembic_version") == [("c0ffee",)]
    assert bare_db.rows("TABLE bgops.alembic_version") == [(REVISION,)]
    assert bare_db.rows("TABLE bgops.schema_version") == [(REVISION,)]
    in_public = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace"
    assert bare_db.rows(in_public) == [("alembic_version",)]


def test_a_grant_lets_another_role_enqueue_and_run_but_not_grant(db):
    db.execute(f"{TABLE}; GRANT SELECT, UPDATE ON t TO other")
    as_other = ("--url", db.url_for("other"))
    assert "bgops install --grant other" in refusal(db.cli("enqueue", WORK, *as_other))
    assert db.cli("install", "--grant", "other").stdout == "main: up to date, granted to other\n"
    assert db.cli("enqueue", WORK, *as_other).stdout == "1\n"
    assert works(db, "other")
    assert db.rows(f"SELECT DISTINCT relowner::regrole::text FROM ({OBJECTS}) objects") == [("app",)]
    assert "only app" in refusal(db.cli("install", "--grant", "other", *as_other))


def test_a_role_that_was_given_an_empty_schema_installs_into_it(bare_db):
    bare_db.cluster.execute("CREATE SCHEMA bgops AUTHORIZATION other", bare_db.name)
    assert bare_db.cli("install", "--url", bare_db.url_for("other")).stdout == "main: installed\n"


@pytest.mark.parametrize(
    ("role", "options", "cause"),
    [
        ("other", [], "use a role that may create a schema"),
        ("app", ["--grant", "nobody_here"], '"nobody_here" does not exist'),
        ("app", ["--grant", "PUBLIC"], "not to PUBLIC"),
    ],
)
def test_a_refused_install_says_why_and_leaves_nothing(bare_db, role, options, cause):
    assert cause in refusal(bare_db.cli("install", *options, "--url", bare_db.url_for(role)))
    assert bare_db.value("SELECT to_regnamespace('bgops')") is None


def test_a_missing_schema_is_refused_with_the_command_to_run(bare_db):
    bare_db.execute(TABLE)
    for command in (["list"], ["run", WORK], ["schedule"]):
        assert "run: bgops install" in refusal(bare_db.cli(*command))


def test_a_schema_that_needs_a_newer_program_is_refused_and_left_alone(db):
    db.execute("CREATE OR REPLACE VIEW bgops.schema_version AS SELECT '9999'::text AS revision")
    for command in ("install", "list", "schedule"):
        assert "upgrade bgops" in refusal(db.cli(command))
    assert db.rows("TABLE bgops.schema_version") == [("9999",)]


def test_one_database_that_refuses_does_not_stop_the_others(bare_db, server):
    with server.database(installed=False) as second:
        (bare_db.folder / "bgops.toml").write_text(
            f'[databases.main]\nurl = "{bare_db.url_for("other")}"\n[databases.ci]\nurl = "{second.url}"\n'
        )
        result = bare_db.cli("install", "--config", "bgops.toml")
        assert (result.returncode, result.stdout) == (2, "ci: installed\n")
        assert result.stderr.startswith("error: main: cannot install")
