"""The manual's commands run, and print what it shows."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from bgops import Operation, config, options
from bgops.cli import bgops as group
from bgops.waits import WaitKind
from tests.support.pages import ROOT, blocks, shell

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]


def follow(page, db):
    """Runs each `$` line of the page, and looks for the lines under it in what that prints. It must not warn."""
    for step in "".join(blocks(page, "console")).split("$ ")[1:]:
        command, *shown = step.splitlines()
        done = shell(db, command)
        printed = " ".join((done.stdout + done.stderr).split())
        assert done.returncode == (1 if command.endswith("# exits 1") else 0), f"{command}\n{printed}"
        assert not re.search(r"(?m)^(warning:|Warning) ", done.stdout + done.stderr), f"{command}\n{printed}"
        for line in shown:
            # How many batches it takes depends on the machine.
            assert re.sub(r"in \d+ batch(es)?$", "in", " ".join(line.split())) in printed


ORDERS = """CREATE TABLE users AS SELECT 1 AS id; ALTER TABLE users ADD PRIMARY KEY (id);
CREATE TABLE orders (id bigint PRIMARY KEY, total numeric, user_id int);
INSERT INTO orders SELECT n, n % 90 + 0.5, 1 FROM generate_series(1, 20000) n; ANALYZE orders"""


@pytest.mark.parametrize(
    ("page", "name"), [("README.md", "migration.sql"), ("docs/how-to/backfill.md", "cents.sql")]
)
def test_a_migration_file_in_the_manual_runs(bare_db, page, name):
    bare_db.execute(ORDERS)
    if page != "README.md":
        bare_db.cli("install")
    (bare_db.folder / name).write_text(blocks(page, "sql")[0])
    follow(page, bare_db)
    assert bare_db.value("SELECT count(*) FROM orders WHERE cents = total * 100") == 20_000


def test_the_tutorial_runs(bare_db):
    follow("docs/start/tutorial.md", bare_db)
    assert bare_db.value("SELECT count(*) FROM orders WHERE cents = total::numeric * 100") == 10_000


def test_the_recipes_run(db):
    db.execute("""
        CREATE TABLE sessions (id int PRIMARY KEY, expires_at timestamptz NOT NULL);
        CREATE INDEX ON sessions (expires_at);
        INSERT INTO sessions SELECT n, now() + (n - 5.5) * interval '1 day' FROM generate_series(1, 9) n;
        CREATE TABLE tenants (id int PRIMARY KEY);
        CREATE TABLE threads (id int PRIMARY KEY, tenant_id int REFERENCES tenants ON DELETE CASCADE);
        CREATE TABLE messages (id serial PRIMARY KEY, thread_id int REFERENCES threads ON DELETE CASCADE);
        CREATE TABLE invoices (id int PRIMARY KEY, tenant_id int REFERENCES tenants);
        CREATE TABLE audit_log (id int PRIMARY KEY, tenant_id int);
        CREATE INDEX ON threads (tenant_id);
        CREATE INDEX ON messages (thread_id);
        CREATE INDEX ON invoices (tenant_id);
        CREATE INDEX ON audit_log (tenant_id);
        INSERT INTO tenants VALUES (7), (8);
        INSERT INTO threads VALUES (1, 7), (2, 7), (3, 8);
        INSERT INTO messages (thread_id) SELECT id FROM threads, generate_series(1, 3);
        INSERT INTO invoices VALUES (1, 7), (2, 8);
        INSERT INTO audit_log TABLE invoices;
        CREATE TABLE subscribers (id int PRIMARY KEY, email text);
        INSERT INTO subscribers VALUES (1, 'a'), (2, 'b'), (3, 'a'), (4, 'a');
        CREATE TABLE events (id int PRIMARY KEY, created_at date, kind text);
        INSERT INTO events VALUES (1, '2019-01-01', 'A'), (2, '2021-01-01', 'B');
        CREATE TABLE old_events (LIKE events);
        CREATE TABLE events_copy (LIKE events)""")
    db.execute("""
        CREATE TABLE posts (id int PRIMARY KEY, comment_count int NOT NULL);
        CREATE TABLE comments (id int PRIMARY KEY, post_id int REFERENCES posts);
        CREATE INDEX ON comments (post_id);
        INSERT INTO posts VALUES (1, 9), (2, 9);
        INSERT INTO comments VALUES (1, 1), (2, 1);
        CREATE TABLE products (id bigint PRIMARY KEY, price numeric);
        INSERT INTO products VALUES (1, 10), (2, 20), (3, 30);
        CREATE TABLE users (id int PRIMARY KEY, locale text, updated_at timestamptz);
        INSERT INTO users VALUES (1, NULL, '2020-01-01'), (2, NULL, '2020-01-01');
        CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.updated_at := now(); RETURN NEW; END';
        CREATE TRIGGER touch BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION touch()""")
    page = "docs/how-to/recipes.md"
    (db.folder / "corrections.csv").write_text(blocks(page, "csv")[0])
    follow(page, db)
    assert db.value("SELECT min(id) FROM sessions") == 6
    assert db.rows("TABLE invoices") == db.rows("TABLE audit_log") == [(2, 8)]
    assert db.rows("SELECT DISTINCT thread_id FROM messages") == [(3,)]
    assert db.rows("TABLE subscribers ORDER BY id") == [(1, "a"), (2, "b")]
    kinds = [db.rows(f"SELECT kind FROM {table}") for table in ("old_events", "events_copy", "events")]
    assert kinds == [[("A",)], [("B",)], [("b",)]]
    assert db.rows("TABLE posts ORDER BY id") == [(1, 2), (2, 0)]
    assert db.rows("SELECT price::text FROM products ORDER BY id") == [("9.99",), ("20",), ("24.50",)]
    db.execute("UPDATE users SET locale = 'de' WHERE id = 2")
    touched = db.rows("SELECT locale, updated_at > '2021-01-01' FROM users ORDER BY id")
    assert touched == [("en", False), ("de", True)]
    db.ok("undo", "fix-prices")
    assert db.value("SELECT sum(price) FROM products") == 60


def test_the_recipe_for_widening_a_key_runs(db):
    db.execute("""
        CREATE TABLE accounts (id serial PRIMARY KEY); INSERT INTO accounts SELECT FROM generate_series(1, 3);
        CREATE TABLE payments (account_id int REFERENCES accounts); SELECT setval('accounts_id_seq', 1900000000)""")
    follow("docs/how-to/change-type.md", db)
    db.execute("SELECT setval('accounts_id_seq', 5000000000); INSERT INTO accounts DEFAULT VALUES")
    assert db.value("INSERT INTO payments SELECT max(id) FROM accounts RETURNING account_id") == 5_000_000_001


def test_every_page_with_commands_is_run_and_every_page_is_in_the_index():
    tested, index = Path(__file__).read_text(), (ROOT / "docs/README.md").read_text()
    pages = {str(page.relative_to(ROOT)): page for page in ROOT.glob("docs/*/*.md")}
    assert [name for name, page in pages.items() if blocks(page, "console") and name not in tested] == []
    assert [name for name in pages if name.removeprefix("docs/") not in index] == []


def test_troubleshooting_has_every_kind_of_wait():
    page = (ROOT / "docs/how-to/troubleshooting.md").read_text()
    assert [kind for kind in WaitKind if f"`{kind.label}`" not in page] == []


@pytest.mark.parametrize("page", ["docs/how-to/recipes.md", "docs/reference/commands.md"])
def test_a_config_in_the_manual_is_read(page, tmp_path):
    (tmp_path / "bgops.toml").write_text(blocks(page, "toml")[0])
    assert config.load(str(tmp_path / "bgops.toml")).databases[0].recurring[0].name == "purge-sessions"


def test_the_reference_has_every_command_and_option():
    reference, pacing = (
        (ROOT / "docs/reference" / name).read_text() for name in ("commands.md", "pacing.md")
    )
    assert [name for name in [*group.commands, *config.STORED] if f"`{name}" not in reference] == []
    assert [name for name in options.WHAT if f"`{options.flag(name)}" not in reference] == []
    assert [name for name in options.PACING if f"| `{options.flag(name)}" not in pacing] == []


def test_the_reference_has_every_flag_and_field():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    flags = {flag for command in group.commands.values() for each in command.params for flag in each.opts}
    assert [flag for flag in flags if flag.startswith("--") and flag not in reference] == []
    assert [field.name for field in fields(Operation) if f"`{field.name}`" not in reference] == []


def test_the_state_diagram_has_exactly_the_allowed_transitions(db):
    drawn = set(re.findall(r"(\w+) --> (\w+)", blocks("docs/internals/architecture.md", "mermaid")[0]))
    allowed = db.rows("""
        SELECT a.name, b.name FROM bgops.transitions
        JOIN bgops.statuses a ON a.status = from_status JOIN bgops.statuses b ON b.status = to_status WHERE a <> b""")
    assert drawn == set(allowed)


def test_every_link_to_a_section_leads_to_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = [
        (page.name, to, anchor)
        for page in PAGES
        for to, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text())
        if anchor not in anchors(page.parent / to if to else page)
    ]
    assert broken == []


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
