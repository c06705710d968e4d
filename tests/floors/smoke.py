"""Installs the wheel into a new venv, with each dependency at its floor in pyproject.toml, and uses it."""

import json
import subprocess
import sys
import tomllib
from urllib.request import ProxyHandler, build_opener

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import counters
from tests.support.celery_apps import SETUPS, scheduled_tasks
from tests.support.commands import environment
from tests.support.pages import EXAMPLES, ROOT

EXTRAS = ("web", "celery", "demo", "django")

ENQUEUE = """
import os, bgops, psycopg, sqlalchemy as sa

url = os.environ["BGOPS_DATABASE_URL"]
with psycopg.connect(url) as connection:
    bgops.enqueue(connection, "UPDATE t SET n = n + 1")
t = sa.table("t", sa.column("n"))
with sa.create_engine(url.replace("://", "+psycopg://")).begin() as connection:
    bgops.enqueue(connection, sa.update(t).values(n=t.c.n + 10))
"""
ENV = """
import os, sqlalchemy as sa
from alembic import context

with sa.create_engine(os.environ["BGOPS_DATABASE_URL"].replace("://", "+psycopg://")).connect() as connection:
    context.configure(connection=connection, target_metadata=sa.MetaData(), include_schemas=True)
    with context.begin_transaction():
        context.run_migrations()
"""
REVISION = """
from bgops.alembic import enqueue, ensure_finished, install

revision, down_revision = "1", None

def upgrade():
    install()
    enqueue("UPDATE t SET n = 1 WHERE n = 0", name="fill")
    ensure_finished("fill", verify=True)
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def uv(*arguments):
    # Trust the system's certificates, as pip does.
    return call(sys.executable, "-m", "uv", *arguments, cwd=ROOT, env=environment({"UV_SYSTEM_CERTS": "1"}))


def variables(db):
    # Slim images have no time zone database, so only the tzdata package may answer.
    return environment({"BGOPS_DATABASE_URL": db.url, "PYTHONPATH": None, "PYTHONTZPATH": ""})


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The venv's folder of programs."""
    folder = tmp_path_factory.mktemp("floors")
    venv = folder / "venv"
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder)
    uv("venv", "--python", sys.executable, venv)
    extras = [f"--extra={extra}" for extra in EXTRAS]
    lowest = ["--resolution", "lowest-direct", "--requirements", "pyproject.toml", *extras]
    uv("pip", "install", "--python", venv, *lowest, *folder.glob("*.whl"))
    return venv / "bin"


@pytest.fixture
def run(programs):
    def in_folder(db, program, *arguments):
        return call(programs / program, *arguments, cwd=db.folder, env=variables(db))

    return in_folder


def test_every_dependency_has_a_floor_and_is_installed_at_it(programs):
    """The resolver passes over a floor that was yanked, or that another dependency rules out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [text for extra in EXTRAS for text in project["optional-dependencies"][extra]]
    floors = {
        canonicalize_name(needed.name): [Version(s.version) for s in needed.specifier if s.operator == ">="]
        for needed in map(Requirement, project["dependencies"] + extras)
    }
    listed = json.loads(uv("pip", "list", "--python", programs / "python", "--format", "json"))
    installed = {canonicalize_name(each["name"]): [Version(each["version"])] for each in listed}
    assert {name: installed[name] for name in floors} == floors


def test_it_installs_runs_and_queues_from_python(bare_db, run):
    statement = counters.create(bare_db, rows=50)
    assert run(bare_db, "bgops", "install") == "main: installed\n"
    assert "50 rows changed" in run(bare_db, "bgops", "run", statement, "--name", "a", "--name", "a")
    run(bare_db, "python", "-c", ENQUEUE)
    (bare_db.folder / "bgops.toml").write_text(
        '[recurring.leap]\ncron = "0 0 29 2 *"\ntimezone = "Europe/Kyiv"\nsql = "DELETE FROM t WHERE n < 0"'
    )
    run(bare_db, "bgops", "schedule")
    assert counters.counts(bare_db) == {12: 50}
    assert run(bare_db, "bgops", "list").count("finished") == 3


def test_an_alembic_migration_runs_and_autogenerate_leaves_bgops_alone(bare_db, run):
    counters.create(bare_db, rows=50)
    (bare_db.folder / "versions").mkdir()
    files = {"alembic.ini": "[alembic]\nscript_location = .", "env.py": ENV, "versions/1.py": REVISION}
    for name, text in files.items():
        (bare_db.folder / name).write_text(text)
    run(bare_db, "alembic", "upgrade", "head")
    assert counters.counts(bare_db) == {1: 50}
    bare_db.execute("DROP TABLE t")
    assert "No new upgrade operations" in run(bare_db, "alembic", "check")


def test_the_django_example_runs(bare_db, programs):
    def manage(*arguments):
        env = variables(bare_db) | {"DATABASE_URL": bare_db.url}
        return call(programs / "python", "manage.py", *arguments, cwd=EXAMPLES / "django_shop", env=env)

    manage("migrate", "shop", "0001")
    manage("shell", "-c", "from shop import tour; tour.populate()")
    manage("migrate")
    manage("shell", "-c", "from shop import tour; tour.queue()")
    manage("bgops", "schedule")
    assert manage("bgops", "list").count("finished") == 4


def test_the_metrics_and_the_dashboard_are_served(db, run, programs):
    counters.enqueue(db, counters.create(db, rows=50), "--name", "waiting-here")
    assert 'bgops_up{database="main"} 1' in run(db, "bgops", "metrics")
    command = [programs / "bgops", "web", "--port", "0"]
    with subprocess.Popen(
        command, cwd=db.folder, env=variables(db), stdout=subprocess.PIPE, text=True
    ) as web:
        try:
            with build_opener(ProxyHandler({})).open(web.stdout.readline().strip(), timeout=30) as page:
                assert "waiting-here" in page.read().decode()
        finally:
            web.kill()


@pytest.mark.parametrize("setup", SETUPS)
def test_celery_beat_starts_with_the_registered_entry(programs, setup, tmp_path):
    assert scheduled_tasks(programs / "python", setup, tmp_path) == ["bgops.schedule", "own"]
