"""Input that is far too large, or is not ordinary text, is refused in one line."""

import subprocess

import pytest

from tests.support.commands import BGOPS, environment

ENTRY = '[recurring.r]\ncron = "@daily"\nhandler = "h"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[databases.main]\ncapacity = {'9' * 5000}", "has a number with too many digits"),
        (f"[databases.main]\nrate = 0x{'f' * 5000}", "has a number with too many digits"),
        (f"{ENTRY}args = {{ n = 0x{'f' * 5000} }}", "has a number with too many digits"),
        (f"imports = {'[' * 5000}{']' * 5000}", "is nested too deeply"),
        (f"[databases.main.rate{'.a' * 20_000}]", "is nested too deeply"),
        ("#" * 20_000_000, "is over 16 MB"),
    ],
    ids=["decimal", "hexadecimal", "argument", "lists", "tables", "file"],
)
def test_an_oversized_config_is_refused(shared, text, cause):
    (shared.folder / "big.toml").write_text(text)
    result = shared.bgops("list", "--config", "big.toml")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"big.toml {cause}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "a\nb"], r"no operation a\nb"),
        (["install", "--sql", "--grant", "\udcff"], "not valid text"),
        (["enqueue", "--import", "h", "--handler", "h", "--arg", f"n={'[' * 900}{']' * 900}"], "argument"),
        (["list", "--config", "no-cron.toml"], "cron is missing"),
    ],
    ids=["line break", "not UTF-8", "nested argument", "no cron"],
)
def test_a_strange_argument_is_refused(shared, arguments, cause):
    shared.execute("CREATE TABLE IF NOT EXISTS t (id int PRIMARY KEY)")
    (shared.folder / "h.py").write_text("import bgops\n@bgops.handler(table='t')\ndef h(batch, *, n): ...")
    (shared.folder / "no-cron.toml").write_text('[recurring.r]\nhandler = "h"')
    result = shared.bgops(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_an_import_from_a_deleted_working_folder_is_refused(shared, tmp_path):
    command = ["sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && "$0" schedule --import h', BGOPS]
    variables = environment({"BGOPS_DATABASE_URL": shared.url, "PYTHONPATH": None})
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "cannot import h" in result.stderr
