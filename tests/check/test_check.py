"""`bgops check` finds what would fail, names the fix, and writes nothing."""

import json

import pytest

from bgops.embedded.host import LOOPBACK, free_port

WORK = "UPDATE t SET n = 1 WHERE n = 0"
CODE = """
import bgops

print("a module may print")

@bgops.handler(table="t")
def touch(batch):
    return 0

files = bgops.Registry("files", source="t.id")
files.sync(lambda key: None)
files.follow("events", key="item")
totals = bgops.Reconciler("totals", key=["id"], expected="SELECT id, n FROM t")
"""


@pytest.fixture
def db(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO t VALUES (1)")
    return db


@pytest.fixture
def application(db):
    """Has every kind of work, and `other` has every right that it needs."""
    (db.folder / "code_to_check.py").write_text(CODE)
    scope = {}
    exec(CODE, scope)
    scope["files"].create(db.connect())
    db.execute("""
        CREATE TABLE totals (LIKE t INCLUDING ALL);
        CREATE TABLE events (id bigserial PRIMARY KEY, item int);
        GRANT ALL ON t, totals, files, events TO other""")
    entries = {"sql": WORK, "handler": "touch", "reconcile": "totals", "resync": "files"}
    configure(db, 'imports = ["code_to_check"]', *(entry(kind, subject) for kind, subject in entries.items()))
    db.cli("install", "--grant", "other")
    db.cli("enqueue", WORK)
    db.ok("enqueue", "--handler", "touch")
    return db


def configure(db, *lines):
    (db.folder / "bgops.toml").write_text("\n".join(lines))


def entry(kind, subject):
    return f'[recurring.{kind}]\ncron = "@daily"\n{kind} = "{subject}"'


def check(db, *options, role="app", level="failure"):
    """The messages of that level, by subject."""
    result = db.bgops("check", "--json", *options, env={"BGOPS_DATABASE_URL": db.url_for(role)})
    report = json.loads(result.stdout)
    has_failed = any(finding["level"] == "failure" for finding in report["findings"])
    assert (result.returncode, report["ok"]) == (int(has_failed), not has_failed)
    return {each["subject"]: each["message"] for each in report["findings"] if each["level"] == level}


def test_a_sound_setup_passes_and_nothing_is_written(application):
    state = """SELECT (SELECT array_agg(w.xmin::text) FROM bgops.background_operation_workers w),
                      (SELECT count(*) FROM bgops.recurring), (SELECT count(*) FROM bgops.registries),
                      (SELECT last_value FROM bgops.operation_ids), (SELECT sum(n) FROM t)"""
    before = application.rows(state)
    assert check(application, role="other") == {}
    lines = application.ok("check").splitlines()
    for subject in ("grants", "recurring handler", "registry files", "reconciler totals", "operation 2"):
        assert f"ok       main: {subject}" in lines
    assert application.rows(state) == before


@pytest.mark.parametrize("text", ["not toml", "[databases.main]\nmax_lagg = 1"])
def test_a_config_that_does_not_load_is_a_finding(db, text):
    configure(db, text)
    assert "bgops.toml" in check(db)["config"]


def test_an_unknown_database_is_bad_usage(db):
    assert db.bgops("check", "--database", "elsewhere").returncode == 2


@pytest.mark.parametrize("source", ["1 / 0", "raise SystemExit(0)", "def ("])
def test_a_broken_import_does_not_hide_the_others(application, source):
    (application.folder / "broken.py").write_text(source)
    assert list(check(application, "--import", "broken")) == ["import broken"]


def test_databases_that_cannot_be_reached_do_not_hide_the_others(db):
    down = f"postgresql://app:hunter2@{LOOPBACK}:{free_port()}/app"
    configure(
        db,
        f'[databases.down]\nurl = "{down}"',
        '[databases.unset]\nurl = "${NOT_SET_ANYWHERE}"',
        f'[databases.up]\nurl = "{db.url}"\nreplica_url = "{down}"',
    )
    result = db.bgops("check")
    failed = [line.split()[1:3] for line in result.stdout.splitlines() if line.startswith("failure")]
    assert failed == [["down:", "connection:"], ["unset:", "connection:"], ["up:", "replica_url:"]]
    assert (result.returncode, "ok       up: schema" in result.stdout) == (1, True)
    assert "hunter2" not in result.stdout + result.stderr
    assert list(check(db, "--database", "up")) == ["replica_url"]


def test_a_standby_or_a_read_only_server_is_no_primary(own_server):
    primary = own_server()
    with primary.database() as db:
        assert "is a standby" in check(db.via(primary.standby().port))["primary"]
        db.execute(f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
        assert "default_transaction_read_only" in check(db)["primary"]


def test_a_missing_schema_names_install(bare_db):
    assert "bgops install" in check(bare_db)["schema"]


@pytest.mark.parametrize(
    ("change", "level", "fix"),
    [
        ("DROP VIEW bgops.schema_version", "failure", "bgops install"),
        (
            "CREATE OR REPLACE VIEW bgops.schema_version AS SELECT '9999'::text AS revision",
            "failure",
            "upgrade bgops",
        ),
    ],
)
def test_a_schema_of_another_version_is_found(db, change, level, fix):
    db.execute(change)
    assert fix in check(db, level=level)["schema"]


@pytest.mark.parametrize(
    ("right", "subject"),
    [
        ("USAGE ON SCHEMA bgops", "schema"),
        ("DELETE ON bgops.slots", "grants"),
        ("SELECT ON bgops.operations", "grants"),
        ("USAGE ON SEQUENCE bgops.job_ids", "grants"),
        ("EXECUTE ON FUNCTION bgops.move_cursor", "grants"),
    ],
)
def test_a_missing_grant_on_the_schema_has_a_fix_that_works(db, right, subject):
    db.cli("install", "--grant", "other")
    db.execute(f"REVOKE {right} FROM other, PUBLIC")
    assert "bgops install --grant other" in check(db, role="other")[subject]
    db.cli("install", "--grant", "other")
    assert check(db, role="other") == {}


@pytest.mark.parametrize(
    ("right", "subjects"),
    [
        ("UPDATE ON t", {"recurring sql", "recurring handler", "operation 1", "operation 2"}),
        ("DELETE ON files", {"registry files"}),
        ("SELECT ON events", {"registry files"}),
        ("DELETE ON totals", {"recurring reconcile", "reconciler totals"}),
    ],
)
def test_a_missing_grant_on_a_table_is_found_for_all_that_needs_it(application, right, subjects):
    application.execute(f"REVOKE {right} FROM other")
    failures = check(application, role="other")
    assert set(failures) == subjects
    assert all(right.split()[-1] in message for message in failures.values())


def test_each_recurring_entry_that_would_be_refused_is_found(db):
    configure(
        db, entry("sql", "DELETE FROM gone WHERE id = 1"), entry("handler", "absent"), entry("resync", "t")
    )
    failures = check(db)
    assert "gone" in failures["recurring sql"]
    assert "absent" in failures["recurring handler"]
    assert "no column state" in failures["recurring resync"]


def test_an_operation_whose_code_is_not_imported_is_found(application):
    configure(application)
    failures = check(application)
    assert (list(failures), "touch, which is not imported" in failures["operation 2"]) == (
        ["operation 2"],
        True,
    )


def test_an_operation_whose_table_was_replaced_is_found(db):
    db.cli("enqueue", WORK)
    db.execute("ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)")
    assert "replaced" in check(db)["operation 1"]


def test_a_publication_of_all_tables_is_only_a_warning(db):
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES", role="postgres")
    assert "everything" in check(db, level="warning")["publications"]
    assert check(db) == {}


def test_an_after_that_each_recurring_run_would_refuse_is_found(db):
    configure(db, entry("sql", "DELETE FROM t WHERE id = 1") + '\nafter = ["absent"]')
    assert "absent" in check(db)["recurring sql"]
