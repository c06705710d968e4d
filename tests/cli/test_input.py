"""Files, numbers and URLs as people save and type them, and output that is safe to show."""

import codecs
import json

import pytest

from bgops import units
from bgops.db import urls
from tests.support import Database
from tests.support.oracle import refusal

TABLE = "CREATE TABLE t (id int PRIMARY KEY, note text); INSERT INTO t VALUES (1), (2)"
SQL = "-- naïve\nUPDATE t\nSET note = E'é\\n書' -- why\nWHERE id = 2;\n"
SAVED = {
    "UTF-8 with a mark": codecs.BOM_UTF8 + SQL.encode(),
    "PowerShell": codecs.BOM_UTF16_LE + SQL.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + SQL.encode("utf-16-be"),
    "UTF-16 with no mark": SQL.encode("utf-16-le"),
    "UTF-32": SQL.encode("utf-32"),
    "CR alone": SQL.replace("\n", "\r").encode(),
    "blank lines and Ctrl-Z": f"\n\n{SQL} \t\r\n\r\n\x1a".encode(),
}
SECRET = "s3cr3t"


@pytest.fixture(scope="module")
def shared(shared: Database) -> Database:
    shared.execute(TABLE)
    return shared


@pytest.mark.parametrize("form", SAVED)
def test_a_file_means_the_same_however_it_was_saved(shared: Database, form: str) -> None:
    shared.execute("UPDATE t SET note = NULL")
    (shared.folder / "fix.sql").write_bytes(SAVED[form])
    queued = shared.cli("enqueue", "-f", "-", "--again", input=SAVED[form])
    result = shared.cli("run", "-f", "fix.sql", "--json")
    assert json.loads(result.stdout)["id"] == int(queued.stdout)
    assert shared.rows("SELECT note FROM t ORDER BY id") == [(None,), ("é\n書",)]


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["-f", "-"], "\nUPDATE t SET note = 'é'".encode("cp1252"), "(line 2); save it as UTF-8"),
        (["-f", "-"], b"UPDATE t SET note = 'a' \0 WHERE id = 1", "NUL character"),
        (["-f", "-"], b"", "empty"),
        (["-f", "absent.sql"], None, "cannot read absent.sql"),
        (["-f", "."], None, "cannot read ."),
        ([], None, "or -f FILE"),
        (["DELETE FROM t", "-f", "-"], None, "or -f FILE"),
        (["UPDATE t SET note = '\udce9'"], None, "not valid text"),
        (["UPDATE t SET note = ''", "--table", "\udce9"], None, "not valid text"),
        (
            ["UPDATE t SET note = ''", "--sleep", "100"],
            None,
            "--sleep cannot be '100': give a duration with its",
        ),
        (["UPDATE t SET note = ''", "--batch-size", "0"], None, "above zero"),
        (["UPDATE t SET note = ''", "--lock-timeout", "90 days"], None, "1ms to 24 days"),
        (["UPDATE t SET note = ''", "--window", "22:00-06:00 Mars/Base"], None, "not a time zone"),
    ],
)
def test_bad_input_is_refused_with_its_cause(
    shared: Database, arguments: list[str], stdin: bytes | None, cause: str
) -> None:
    assert cause in refusal(shared, "enqueue", *arguments, input=stdin)


@pytest.mark.parametrize("option", ["--batch-size", "--parallel", "--rate", "--skip-errors", "--canary"])
@pytest.mark.parametrize("value", ["1e15", "off"])
def test_a_limit_can_be_huge_or_lifted(shared: Database, option: str, value: str) -> None:
    result = shared.cli("run", "UPDATE t SET note = 'x'", "--again", option, value, "--json")
    assert (result.returncode, json.loads(result.stdout)["rows_changed"]) == (0, 2), result.stderr


def test_durations_numbers_and_sizes_are_read_as_typed() -> None:
    durations = {
        "100ms": 0.1,
        "2 min": 120,
        " 1.5S ": 1.5,
        "1h30m": 5400,
        "1 day 2 hours": 93600,
        ".5s": 0.5,
        "0": 0,
    }
    assert {text: units.parse_duration(text) for text in durations} == durations
    counts = [
        "10000",
        "10_000",
        "10,000",
        "10 000",
        "10\u202f000",
        "10'000",
        "10k",
        "1e4",
        "+10000",
        "10000.0",
    ]
    assert {text: units.parse_count(text) for text in counts} == dict.fromkeys(counts, 10_000)
    sizes = {"512kB": 2**19, "20 MB": 20 * 2**20, "1.5GiB": 3 * 2**29}
    assert {text: units.parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("text", ["", "30", "-1s", "1,5s", "1h 30", "1:30", "2 months", "nan", "1e99s"])
def test_a_doubtful_duration_is_not_guessed_at(text: str) -> None:
    with pytest.raises(ValueError, match="give a duration"):
        units.parse_duration(text)


@pytest.mark.parametrize("text", ["", "10.000", "1,5", "2.5", "-1", "1 2", "inf", "1e99", "ten"])
def test_a_doubtful_count_is_not_guessed_at(text: str) -> None:
    with pytest.raises(ValueError, match="10_000"):
        units.parse_count(text)


@pytest.mark.parametrize(
    "form",
    [
        "postgres://app@127.0.0.1:{port}/{name}",
        "postgresql+psycopg2://app:p%40ss@127.0.0.1:{port}/{name}?sslmode=disable",
        " postgresql:///{name}?host=127.0.0.1&port={port}&user=app\r\n",
        "host=127.0.0.1 port={port} user=app dbname='{name}'",
    ],
)
def test_each_kind_of_connection_string_connects(shared: Database, form: str) -> None:
    result = shared.cli(
        "plan", "UPDATE t SET note = ''", "--url", form.format(port=shared.port, name=shared.name)
    )
    assert "t_pkey" in result.stdout, result.stderr


def test_a_password_keeps_its_special_characters() -> None:
    assert urls.parameters("postgres://app:a%2Fb%40c#?:@127.0.0.1/shop")["password"] == "a/b@c#?:"


@pytest.mark.parametrize(
    ("code", "form"),
    [
        (1, "postgresql://app:{secret}@127.0.0.1:{port}/absent"),
        (1, "host=127.0.0.1 port={port} user=nobody password={secret}"),
        (2, "postgresql://app:a@{secret}@127.0.0.1:{port}/shop"),
        (2, "postgresql://app:1/{secret}@127.0.0.1:{port}/shop"),
        (2, "postgresql://app:%zz{secret}@127.0.0.1:{port}/shop"),
        (2, "postgresql://app:{secret}/shop"),
        (2, "postgresql://app:{secret}@127.0.0.1:99999/shop"),
        (2, "postgresql://app:{secret}@127.0.0.1:{port}/shop?schema=public"),
        (2, "mysql://app:{secret}@127.0.0.1:{port}/shop"),
        (2, "'postgresql://app:{secret}@127.0.0.1:{port}/shop'"),
        (2, "host=127.0.0.1 port={port} password=a {secret}"),
    ],
)
def test_a_bad_connection_string_is_reported_without_its_password(
    shared: Database, code: int, form: str
) -> None:
    result = shared.cli("list", "--url", form.format(secret=SECRET, port=shared.port))
    assert result.returncode == code
    assert ("cannot connect" if code == 1 else "URL is malformed") in result.stderr
    assert SECRET not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "before", [["list"], ["show"], ["list", "--config"], ["enqueue", "-f"], ["registry", "resync"]]
)
@pytest.mark.parametrize(
    "form",
    [
        "postgresql://app:{secret}@127.0.0.1:{port}/shop",
        "postgresql://me@corp:{secret}@127.0.0.1:{port}/shop",
        "host=127.0.0.1 port={port} password = '{secret}'",
    ],
)
def test_a_connection_string_in_the_wrong_place_is_not_repeated(
    shared: Database, before: list[str], form: str
) -> None:
    message = refusal(shared, *before, form.format(secret=SECRET, port=shared.port))
    assert SECRET not in message


def test_with_no_url_and_no_server_it_says_how_to_name_one(shared: Database) -> None:
    result = shared.bgops("list", env={"BGOPS_DATABASE_URL": None, "PGHOST": str(shared.folder)})
    assert result.returncode == 1
    assert "set DATABASE_URL or give --url" in result.stderr


def test_a_files_name_in_place_of_the_statement_is_recognised(shared: Database) -> None:
    assert "write -f fix.sql" in refusal(shared, "run", "fix.sql")


def test_stored_text_cannot_steer_a_terminal(db: Database) -> None:
    db.execute("""
        CREATE TABLE "t\x1b[2J" (id text PRIMARY KEY, n int);
        INSERT INTO "t\x1b[2J" VALUES ('\x1b]0;title\x07\u202e', 0)""")
    statement = 'UPDATE "t\x1b[2J" SET n = id::int /* \x9b31m */'
    results = [db.cli(*words) for words in (["plan", statement], ["run", statement], ["list"], ["show", 1])]
    assert [result.returncode for result in results] == [0, 1, 0, 0]
    for result in results:
        assert "\\x1b" in result.stdout + result.stderr
        assert not set(result.stdout + result.stderr) & set("\x1b\x07\x9b\u202e")
    assert db.show(1)["bad_keys"] == [["\x1b]0;title\x07\u202e"]]


def test_a_line_end_inside_a_string_is_kept_and_a_bare_return_is_refused(shared: Database) -> None:
    assert (
        shared.cli(
            "run", "-f", "-", "--again", input=b"UPDATE t SET note = 'a\r\nb'\r\nWHERE id = 1"
        ).returncode
        == 0
    )
    assert shared.value("SELECT note FROM t WHERE id = 1") == "a\r\nb"
    refused = shared.cli("run", "-f", "-", input=b"UPDATE t\rSET note = 'a\rb'")
    assert (refused.returncode, "line 2" in refused.stderr, "E'\\r'" in refused.stderr) == (2, True, True)
