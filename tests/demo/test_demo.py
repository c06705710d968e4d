"""The demo brings its own server, so these tests use none of the rig's."""

import os
import shlex
import signal
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest

from bgops import config
from bgops.demo.play import play
from bgops.demo.scenes import BACKFILL
from bgops.errors import Error
from tests.support import Process, commands, wait_until


def test_the_demo_ignores_the_users_settings_and_can_be_kept_and_stopped(tmp_path):
    (tmp_path / "bgops.toml").write_text("this is not TOML")
    mine = {
        "BGOPS_DATABASE_URL": "not a URL",
        "DATABASE_URL": "not a URL",
        "PGSSLMODE": "require",
        "PGOPTIONS": "-c default_transaction_read_only=on",
    }
    result = commands.run(["demo", "--keep"], tmp_path, commands.environment(mine), None, timeout=180)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    look, psql, stop = map(shlex.split, result.stdout.splitlines()[-3:])
    try:
        urls = {database.name: database.url for database in config.load(look[-1]).databases}
        changed = {}
        for name, url in urls.items():
            with psycopg.connect(url) as connection:
                assert (connection.info.password, connection.info.parameter_status("is_superuser")) == (
                    "",
                    "off",
                )
                changed[name] = connection.execute(
                    "SELECT status, rows_changed FROM bgops.operations ORDER BY id"
                ).fetchall()
        assert changed == {
            "main": [("finished", 1000), ("finished", 1000), ("finished", 200_000)],
            "ci": [("finished", 60_000)],
            "sec": [("finished", 200), ("finished", 200), ("finished", 90_000)],
        }
        assert result.stdout.count("\nok  ") == 5
        assert commands.run(look[1:], tmp_path, os.environ, None, timeout=60).stdout.count("finished") == 7
        assert subprocess.check_output([*psql, "-XAtc", "SELECT count(cents) FROM orders"]) == b"200000\n"
        sandbox = result.stdout.splitlines()[-5]
        first_steps = (
            """bgops install; psql -XAt "$DATABASE_URL" -c "SELECT to_regclass('orders') IS NULL" """
        )
        shell = {"PATH": str(commands.BGOPS.parent), "BGOPS_DATABASE_URL": "not a URL"}
        script = ["/bin/sh", "-ec", f"{sandbox}; {first_steps}"]
        assert subprocess.check_output(script, cwd=tmp_path.parent, env=shell) == b"main: installed\nt\n"
    finally:
        subprocess.run(stop, check=True, timeout=60)
    assert not Path(look[-1]).parent.exists()
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(urls["main"])


def test_a_wrong_outcome_is_an_error():
    scene = replace(BACKFILL, setup=BACKFILL.setup.replace("200000", "10"))
    lines = []
    with pytest.raises(Error, match="outcome is wrong"):
        play(lines.append, keep=True, scenes=[scene])
    assert lines[-1] == "WRONG  main: all 200,000 orders have the right cents, and an index on them"


def test_ctrl_c_stops_the_server_and_removes_its_folder(tmp_path):
    # As root the server runs under another account, which cannot enter pytest's folders.
    with TemporaryDirectory() as name:
        scratch = Path(name)
        scratch.chmod(0o755)
        environment = commands.environment({"TMPDIR": name})
        with closing(Process(["demo", "--keep"], tmp_path, environment)) as demo:
            wait_until(lambda: "$ bgops install" in demo.stdout_text, "the first command", timeout=120)
            (file,) = scratch.glob("*/bgops.toml")
            url = config.load(str(file)).databases[0].url
            demo.send_signal(signal.SIGINT)
            assert (demo.wait(60), demo.stderr_text.strip()) == (130, "")
        assert list(scratch.iterdir()) == []
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(url)
