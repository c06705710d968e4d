"""Which database a command means, and what it says of a config or a schema that it cannot use."""

import json
from pathlib import Path

import pytest

from bgops import config
from tests.support import Database
from tests.support.oracle import refusal

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO t SELECT generate_series(1, 6)"
BUMP = "UPDATE t SET n = n + 1"
SAMPLE = '''
imports = ["shop.operations"]

[databases.main]
url = "dbname=café"
capacity = "1_000"
max_lag = "2 min"

[recurring.purge]
cron = "@daily"
sql = """DELETE FROM t
WHERE n > 0"""
key = ["id"]
'''
PURGE = "[recurring.purge]\nsql = 'DELETE FROM t WHERE n > 0'\n"


@pytest.fixture(scope="module")
def shared(shared: Database) -> Database:
    shared.execute(TABLE)
    return shared


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_config_is_read_however_it_was_saved(tmp_path: Path, encoding: str, line_end: str) -> None:
    (tmp_path / "bgops.toml").write_text(SAMPLE + "\n\n", encoding, newline=line_end)
    loaded = config.load(str(tmp_path / "bgops.toml"))
    (main,) = loaded.databases
    assert (loaded.imports, main.url) == (("shop.operations",), "dbname=café")
    assert (main.stored, main.pacing) == ({"capacity": 1000}, {"max_lag": "2 min"})
    assert [(entry.cron, entry.subject) for entry in main.recurring] == [
        ("0 0 * * *", "DELETE FROM t\nWHERE n > 0")
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[database.main]", "unknown key 'database'; did you mean 'databases'?"),
        (
            "[databases.main]\nmax-lag = '1s'",
            "[databases.main]: unknown key 'max-lag'; did you mean 'max_lag'?",
        ),
        ("[databases.main]\nmax_lag = 30", "with its unit"),
        ("[databases.main]\ncapacity = 0", "capacity cannot be 0"),
        ("[databases.main]\ncapacity = [1]", "capacity cannot be [1]"),
        ("[databases.main]\nurl = 5", "url must be text"),
        ("[databases.main]\nurl = '${UNSET_URL}'", "environment variable UNSET_URL"),
        ("[databases.main]\nurl = postgresql://app:s3cr3t@127.0.0.1/shop", "not valid TOML"),
        ("[databases]\nmain = 'postgresql://app:s3cr3t@127.0.0.1/shop'", "main must be a table"),
        ("[[databases]]", "databases must be a table"),
        ("[databases.'a:b']", "only letters"),
        ("[databases.a]\n[databases.b]", "url is missing"),
        ("imports = [1]", "imports must be a list of names"),
        (PURGE, "cron is missing"),
        (f"{PURGE}cron = '0 0 31 2 *'", "cron cannot be '0 0 31 2 *'"),
        (f"{PURGE}cron = '@daily'\ntimezone = 'Berlin'", "'Berlin' is not a time zone"),
        (f"{PURGE}cron = '@daily'\nresync = 't'", "give exactly one of"),
        (f"{PURGE}cron = '@daily'\ndatabase = 'mian'", "did you mean 'main'?"),
        (f"{PURGE}cron = '@daily'\nbatchsize = 5", "[recurring.purge]: unknown key 'batchsize'"),
    ],
)
def test_a_wrong_config_is_refused_with_its_place_and_cause(shared: Database, text: str, cause: str) -> None:
    (shared.folder / "wrong.toml").write_text(text)
    message = refusal(shared, "enqueue", BUMP, "--config", "wrong.toml")
    assert cause in message
    assert "s3cr3t" not in message


def test_a_config_that_is_named_must_exist(shared: Database) -> None:
    assert "cannot read the config file absent.toml" in refusal(shared, "list", "--config", "absent.toml")


def test_each_source_of_a_url_overrides_those_after_it(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def url(given: str | None = None) -> str | None:
        return config.load().select(url=given)[0].url

    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text("[project]\nname = 'shop'")
    assert url() == ""
    for variable in ("DATABASE_URL", "BGOPS_DATABASE_URL"):
        monkeypatch.setenv(variable, f"dbname={variable}")
        assert url() == f"dbname={variable}"
    Path("pyproject.toml").write_text("[tool.bgops.databases.main]\nurl = 'dbname=project'")
    assert url() == "dbname=project"
    Path("bgops.toml").write_text("[databases.main]\nurl = '${DATABASE_URL} port=1'")
    assert (url(), url("dbname=given")) == ("dbname=DATABASE_URL port=1", "dbname=given")


def test_with_no_url_the_variables_of_libpq_apply(shared: Database) -> None:
    libpq = {"PGHOST": "127.0.0.1", "PGPORT": str(shared.port), "PGUSER": "app", "PGDATABASE": shared.name}
    assert "t_pkey" in shared.ok("plan", BUMP, env={"BGOPS_DATABASE_URL": None, **libpq})


def test_several_databases_are_told_apart(db: Database) -> None:
    db.execute(TABLE)
    ci = db.clone()
    (db.folder / "two.toml").write_text(
        f"[databases.main]\nurl = '{db.url}'\n[databases.ci]\nurl = '{ci.url}'\nbatch_size = 2"
    )
    two = ("--config", "two.toml")
    assert "say which with --database: main, ci" in refusal(db, "enqueue", BUMP, *two)
    assert "use one of main, ci" in refusal(db, "enqueue", BUMP, "--database", "sec", *two)
    assert db.cli("enqueue", BUMP, "--database", "main", *two).stdout == "1\n"
    assert db.cli("enqueue", f"{BUMP}0", "--database", "ci", "--name", "tens", *two).stdout == "1\n"
    assert "write main:1 or ci:1" in refusal(db, "show", 1, *two)
    assert db.cli("schedule", *two).returncode == 0
    assert [each.value("SELECT sum(n) FROM t") for each in (db, ci)] == [6, 60]
    for reference in ("ci:1", "tens"):
        report = json.loads(db.cli("show", reference, "--json", *two).stdout)
        assert (report["database"], report["batches"]) == ("ci", 3)


COMMANDS = [
    ("run", BUMP),
    ("enqueue", BUMP),
    ("schedule",),
    ("list",),
    ("show", 1),
    ("registry", "resync", "t"),
]


def test_a_missing_schema_is_refused_by_all_but_plan(bare_db: Database) -> None:
    bare_db.execute(TABLE)
    for command in COMMANDS:
        result = bare_db.cli(*command)
        assert (result.returncode, "run: bgops install" in result.stderr) == (2, True), command
    assert bare_db.cli("plan", BUMP).returncode == 0


def test_a_schema_newer_than_the_program_is_refused(db: Database) -> None:
    db.execute(f"{TABLE}; CREATE OR REPLACE VIEW bgops.schema_version AS SELECT '9999'::text AS revision")
    for command in [*COMMANDS, ("install",)]:
        assert "upgrade bgops" in refusal(db, *command), command
