"""The manual's commands run, and print what it shows."""

import re
import shlex

import pytest

from bgops import config, options
from bgops.cli import bgops as group
from tests.support.pages import ROOT, blocks, shell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def follow(page, db):
    """Runs each `$` line of the page, and looks for the lines under it in what that prints."""
    for step in "".join(blocks(page, "console")).split("$ ")[1:]:
        command, *shown = step.splitlines()
        done = shell(db, command)
        printed = " ".join((done.stdout + done.stderr).split())
        assert done.returncode == (1 if command.endswith("# exits 1") else 0), f"{command}\n{printed}"
        for line in shown:
            # How many batches it takes depends on the machine.
            assert re.sub(r"in \d+ batch(es)?$", "in", " ".join(line.split())) in printed


def test_the_readme_runs(bare_db):
    bare_db.execute("""
        CREATE TABLE orders (id bigint PRIMARY KEY, total numeric, total_cents bigint);
        INSERT INTO orders SELECT n, n % 90 + 0.5 FROM generate_series(1, 200000) n""")
    follow("README.md", bare_db)
    assert bare_db.value("SELECT count(*) FROM orders WHERE total_cents = total * 100") == 200_000


def test_the_tutorial_runs(bare_db):
    follow("docs/tutorial.md", bare_db)
    assert bare_db.value("SELECT count(*) FROM orders WHERE cents = total::numeric * 100") == 100_000


def test_the_recipes_run(db):
    db.execute("""
        CREATE TABLE sessions (id int PRIMARY KEY, expires_at timestamptz NOT NULL);
        CREATE INDEX ON sessions (expires_at);
        INSERT INTO sessions SELECT n, now() + (n - 5.5) * interval '1 day' FROM generate_series(1, 9) n;
        CREATE TABLE threads (tenant_id int, id int, PRIMARY KEY (tenant_id, id));
        INSERT INTO threads VALUES (7, 1), (8, 1);
        CREATE TABLE messages (LIKE threads INCLUDING ALL, FOREIGN KEY (tenant_id, id) REFERENCES threads);
        INSERT INTO messages TABLE threads;
        CREATE TABLE events (id int PRIMARY KEY, created_at date, kind text);
        INSERT INTO events VALUES (1, '2019-01-01', 'A'), (2, '2021-01-01', 'B');
        CREATE TABLE old_events (LIKE events);
        CREATE TABLE events_copy (LIKE events)""")
    follow("docs/recipes.md", db)
    assert db.value("SELECT min(id) FROM sessions") == 6
    assert db.rows("TABLE threads") == db.rows("TABLE messages") == [(8, 1)]
    kinds = [db.rows(f"SELECT kind FROM {table}") for table in ("old_events", "events_copy", "events")]
    assert kinds == [[("A",)], [("B",)], [("b",)]]


@pytest.mark.parametrize("page", ["docs/recipes.md", "docs/reference.md"])
def test_a_config_in_the_manual_is_read(page, tmp_path):
    (tmp_path / "bgops.toml").write_text(blocks(page, "toml")[0])
    assert config.load(str(tmp_path / "bgops.toml")).databases[0].recurring[0].name == "purge-sessions"


def test_the_reference_has_every_command_and_option():
    reference, pacing = ((ROOT / "docs" / name).read_text() for name in ("reference.md", "pacing.md"))
    assert [name for name in [*group.commands, *config.STORED] if f"`{name}" not in reference] == []
    assert [name for name in options.WHAT if f"`{options.flag(name)}" not in reference] == []
    assert [name for name in options.PACING if f"| `{options.flag(name)}" not in pacing] == []


def test_the_state_diagram_has_exactly_the_allowed_transitions(db):
    drawn = set(re.findall(r"(\w+) --> (\w+)", blocks("docs/architecture.md", "mermaid")[0]))
    allowed = db.rows("""
        SELECT a.name, b.name FROM bgops.transitions
        JOIN bgops.statuses a ON a.status = from_status JOIN bgops.statuses b ON b.status = to_status WHERE a <> b""")
    assert drawn == set(allowed)


def test_every_link_leads_to_a_file():
    links = [
        (page, to) for page in PAGES for to in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    ]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []


@pytest.mark.parametrize(
    "name", ["crontab", "bgops.service", "Dockerfile", "deployment.yaml", "cronjob.yaml"]
)
def test_a_deployment_example_gives_options_that_schedule_takes(name):
    given = re.search(r"schedule\W+(--.*?)(?:\]| 2>|$)", (ROOT / "deploy" / name).read_text(), re.MULTILINE)[
        1
    ]
    with group.commands["schedule"].make_context("schedule", re.findall(r"[\w-]+", given)) as context:
        assert context.params["loop"] or context.params["seconds"] == 55


def test_the_shell_completes_commands_and_options(bare_db):
    def completions(words):
        env = {"_BGOPS_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return bare_db.ok(env=env).replace("plain,", "").split()

    assert completions("bgops fin") == ["finalize"]
    assert completions("bgops run --batch-t") == ["--batch-time", "--batch-timeout"]


def test_the_help_of_run_has_headings_and_examples_that_run(db):
    db.execute("""
        CREATE TABLE orders (id int PRIMARY KEY, total int, cents int);
        CREATE TABLE events (id int PRIMARY KEY, created_at date);
        CREATE TABLE tenants (id int PRIMARY KEY)""")
    (db.folder / "backfill.sql").write_text("UPDATE orders SET total = 1")
    text = db.cli("run", "--help").stdout
    assert [heading for heading in options.HEADINGS if f"\n{heading}:\n" not in text] == []
    examples = re.findall(r"(?m)^ +bgops run (.*)", text)
    assert [db.cli("plan", *shlex.split(example)).returncode for example in examples] == [0, 0, 0, 0]
