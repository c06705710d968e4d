"""bgops.django, in real projects. Django stays out of this process, where other tests run handlers."""

import signal
import subprocess
import sys

import pytest

from tests.support import commands, counters
from tests.support.pages import EXAMPLES, ROOT, blocks, output_of

MIGRATE = """
import django
from django.core.management import call_command

django.setup()
for alias in ("default", "logs", "lite"):
    call_command("migrate", database=alias, run_syncdb=alias != "lite")
"""


@pytest.fixture(scope="module")
def project(server):
    with server.database(installed=False) as db, server.database(installed=False) as logs:

        def python(*arguments, code=0, **variables):
            known = {"DATABASE_URL": db.url, "LOGS_URL": logs.url, "DJANGO_SETTINGS_MODULE": "settings"}
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=ROOT / "tests" / "django_project",
                env=commands.environment(known | variables),
                capture_output=True,
                text=True,
                timeout=300,
                check=False,
            )
            assert done.returncode == code, done.stdout + done.stderr

        python("-c", MIGRATE)
        yield db, python


def test_querysets_handlers_and_migrations(project):
    """Set EXAMPLES for a longer run of the property test."""
    _, python = project
    python("-m", "pytest", "-qx", "--tb=short", "--noconftest", "checks.py")


def test_the_command_assumes_its_role_through_pgbouncer(project, pgbouncer):
    db, python = project
    python("-m", "django", "bgops", "list", "--database=default", DATABASE_URL=pgbouncer(db).url, ROLE="app")


def test_a_killed_handler_is_continued_with_every_row_changed_once(project):
    db, python = project
    db.execute(
        "TRUNCATE club_team CASCADE; INSERT INTO club_team (id, n, text) SELECT generate_series(1, 50), 0, ''"
    )
    run = [
        "-m",
        "django",
        "bgops",
        "run",
        "--database=default",
        "--handler=bump",
        "--batch-size=10",
        "--name=k",
    ]
    python(*run, KILL_AT="35", code=-signal.SIGKILL)
    assert counters.counts(db, "club_team") == {0: 20, 1: 30}
    counters.expire_leases(db)
    python(*run)
    assert counters.counts(db, "club_team") == {1: 50}


def test_the_example_project_runs(bare_db):
    folder = EXAMPLES / "django_shop"
    assert output_of(bare_db, blocks(folder / "README.md", "sh")[0], folder).count("finished") >= 4
    assert bare_db.rows(
        "SELECT slug, count(*), max(total), bool_and(cents = total * 100) "
        "FROM shop_order JOIN shop_team t ON t.id = team_id GROUP BY 1 ORDER BY 1"
    ) == [("team-1", 1000, 6000, True), ("team-2", 1000, 2998, True)]
