"""What a user gives `--cascade` and `--follow`, and what bgops says and records in return."""

import re
import shlex
import time

import pytest

from tests.runner.test_recurring import miss_ticks, recur
from tests.store.test_erasure import EMAIL, end_retention, tables_with_the_email
from tests.support import counters, tenants, wait_until
from tests.support.counters import enqueue, field, ok
from tests.support.oracle import refusal
from tests.support.tenants import DELETE, ONE_LEFT, WHOLE, begin, deleted, go_on, sizes

NOTES = (
    "CREATE TABLE notes (id int PRIMARY KEY, project int); INSERT INTO notes VALUES (1, 1), (2, 5), (3, NULL)"
)


@pytest.mark.parametrize("action", ["RESTRICT", "NO ACTION DEFERRABLE INITIALLY DEFERRED"])
def test_a_blocking_row_is_named_before_any_row_goes(db, action):
    tenants.create(db)
    db.execute(f"CREATE TABLE bills (id int PRIMARY KEY, task int REFERENCES tasks ON DELETE {action})")
    db.execute("INSERT INTO bills VALUES (77, 48)")
    result = db.cli("run", DELETE, "--cascade", "--batch-size", 5)
    assert (result.returncode, sizes(db)) == (1, WHOLE)
    assert all(word in result.stderr for word in ("(id) = (77) of bills", "bills_task_fkey"))
    db.execute("DELETE FROM bills")
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert sizes(db) == ONE_LEFT


@pytest.mark.parametrize("name", ["plain", '"Its Name.x"'])
@pytest.mark.parametrize("table", ["events", "events_1"])
def test_the_follow_that_a_blocker_suggests_works(db, table, name):
    db.execute(
        "CREATE TABLE events (id int PRIMARY KEY) PARTITION BY LIST (id);"
        "CREATE TABLE events_1 PARTITION OF events DEFAULT; INSERT INTO events VALUES (1);"
        f"CREATE TABLE marks (event int CONSTRAINT {name} REFERENCES events); INSERT INTO marks VALUES (1);"
        f"CREATE TABLE others (event int CONSTRAINT {name} REFERENCES events)"
    )
    statement = f"DELETE FROM {table} WHERE id = 1"
    assert db.cli("run", statement, "--cascade").returncode == 1
    options = re.findall(r"add (--.+?) too?\b", db.show(1)["error"])
    ok(db, "cancel", 1)
    ok(db, "run", statement, *shlex.split(" ".join(options)))
    assert db.rows("TABLE marks") == []


@pytest.mark.parametrize(
    "links",
    [
        ["all"],
        ["projects_tenant_fkey", "tasks.project"],
        ["public.projects.tenant", "tasks.tasks_project_fkey"],
        ["projects.tenant=tenants.id", "public.tasks.project = public.projects.id"],
    ],
)
def test_each_form_of_follow(db, links):
    tenants.create(db, "NO ACTION")
    ok(db, "run", DELETE, "--batch-size", 20, *(f"--follow={link}" for link in links))
    assert (sizes(db), deleted(db)) == (ONE_LEFT, {"tenants": 1, "projects": 4, "tasks": 48})


@pytest.fixture(scope="module")
def linked(shared):
    tenants.create(shared)
    shared.execute(
        f"{NOTES}; CREATE TABLE island (id int PRIMARY KEY, up int REFERENCES island, word text);"
        "CREATE TABLE a (t int CONSTRAINT twin REFERENCES tenants); CREATE VIEW v AS TABLE notes;"
        "CREATE TABLE b (t int CONSTRAINT twin REFERENCES tenants)"
    )
    return shared


@pytest.mark.parametrize(
    ("link", "words"),
    [
        ("nothing", "no foreign key"),
        ("notes.project", "child.column=parent.column"),
        ("nowhere.id", "nowhere"),
        ("notes.nope=projects.id", "has only id, project"),
        ("twin", "a.twin or b.twin"),
        ("island.up", "island.up"),
        ("notes.project=island.id", "notes.project=island.id"),
        ("island.word=tenants.id", "island.word=tenants.id"),
        ("v.project=projects.id", "view"),
        ("notes=projects", "--follow"),
        ("", "--follow"),
    ],
)
def test_a_bad_link_is_refused_with_nothing_queued(linked, link, words):
    assert words in refusal(linked, "enqueue", DELETE, "--follow", link)
    assert counters.statuses(linked) == []


def test_a_link_to_a_column_that_is_not_unique_gets_a_warning(linked):
    def said(link):
        result = linked.cli("plan", "DELETE FROM projects WHERE id = 1", "--follow", link)
        return result.stdout + result.stderr

    assert "is not unique" in said("tenants.id=projects.tenant")
    assert "is not unique" not in said("notes.project=projects.id")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("REVOKE DELETE ON tasks FROM app", "GRANT DELETE ON tasks TO app"),
        ("REVOKE SELECT, UPDATE ON projects FROM app", "GRANT SELECT, UPDATE ON projects"),
        ("ALTER TABLE tasks ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "row security"),
        ("CREATE RULE keep AS ON DELETE TO projects DO INSTEAD NOTHING", "the rule keep"),
    ],
)
def test_what_would_make_bgopss_deletes_differ_from_the_keys_is_refused(db, change, words):
    tenants.create(db)
    db.execute(change)
    assert words in refusal(db, "run", DELETE, "--cascade", "--allow", "row-security")


@pytest.mark.parametrize("tasks", [2, 12])
def test_a_canary_counts_the_rows_of_every_table(db, tasks):
    tenants.create(db, tasks=tasks)
    before = sum(sizes(db))
    db.cli("run", DELETE, "--cascade", "--canary", 7)
    assert (field(db, 1, "status"), 1 <= before - sum(sizes(db)) <= 7) == ("paused", True)


def test_a_rate_counts_the_rows_of_every_table(db):
    tenants.create(db, tasks=4)
    began = time.monotonic()
    ok(db, "run", DELETE, "--cascade", "--rate", 20, "--batch-size", 5)
    assert time.monotonic() - began > 0.7


def test_tables_is_exact_without_cascade(db):
    tenants.create(db)
    db.execute(
        "CREATE TABLE parts (id int PRIMARY KEY, n int, task int REFERENCES tasks ON DELETE SET NULL) "
        "PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (3);"
        "CREATE TABLE high PARTITION OF parts DEFAULT; INSERT INTO parts SELECT g, 0, g FROM generate_series(1, 5) g"
    )
    ok(db, "run", DELETE)
    ok(db, "run", "INSERT INTO parts SELECT id, 0 FROM projects ON CONFLICT (id) DO UPDATE SET n = 1")
    ok(db, "run", "DELETE FROM parts WHERE id < 5")
    assert [
        {each["table"]: (each["inserted"], each["updated"], each["deleted"]) for each in db.show(n)["tables"]}
        for n in (1, 2, 3)
    ] == [
        {"tenants": (0, 0, 1), "projects": (0, 0, 4), "tasks": (0, 0, 48), "parts": (0, 5, 0)},
        {"parts": (3, 1, 0)},
        {"parts": (0, 0, 4)},
    ]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_record_outlasts_retention_and_holds_no_erased_value(db, is_cancelled):
    db.execute(
        f"CREATE TABLE people (email text PRIMARY KEY); INSERT INTO people VALUES ('{EMAIL}');"
        "CREATE TABLE mails (email text); INSERT INTO mails SELECT email FROM people, generate_series(1, 12)"
    )
    begin(db, f"DELETE FROM people WHERE email = '{EMAIL}'", "--follow", "mails.email=people.email")
    if is_cancelled:
        ok(db, "cancel", 1)
    else:
        go_on(db)
    end_retention(db)
    assert deleted(db) == ({"mails": 5} if is_cancelled else {"mails": 12, "people": 1})
    assert (tables_with_the_email(db), db.show(1)["queued_by"].split()[0]) == ([], "app")


def test_verify_finds_a_late_row_behind_a_link_with_no_foreign_key(db):
    tenants.create(db)
    db.execute(NOTES)
    ok(db, "run", DELETE, "--follow", "notes.project=projects.id")
    ok(db, "verify", 1)
    db.execute("INSERT INTO notes VALUES (4, 2)")
    result = db.cli("verify", 1)
    assert (result.returncode, "of notes" in result.stdout + result.stderr) == (1, True)


@pytest.mark.parametrize("fixture", ["db", "bare_db"])
def test_plan_draws_the_tree_and_writes_nothing(request, fixture):
    db = request.getfixturevalue(fixture)
    tenants.create(db)
    db.execute(
        "CREATE TABLE bills (task int REFERENCES tasks); INSERT INTO bills VALUES (1), (2);"
        "INSERT INTO bills SELECT 96 FROM generate_series(1, 100);"
        "ALTER TABLE projects ADD up int REFERENCES projects ON DELETE SET NULL"
    )
    result = db.cli("plan", DELETE, "--cascade")
    text = result.stdout + result.stderr
    assert all(
        word in text
        for word in ("tasks_project_fkey", "48", "block", "CREATE INDEX CONCURRENTLY ON bills (task)")
    ), text
    assert sizes(db) == WHOLE


def test_a_large_cascade_is_warned_of_at_the_start(db):
    tenants.create(db, tasks=1500)
    db.execute("ANALYZE")
    assert "--cascade" in db.cli("enqueue", DELETE).stderr
    assert "--cascade" not in db.cli("enqueue", "DELETE FROM projects WHERE id = 1").stderr


def test_a_held_key_names_the_command_that_goes_on_while_a_runner_works(db):
    tenants.create(db)
    tenants.trigger(db, "AFTER DELETE", "tasks", "PERFORM pg_sleep(0.01)")
    runner = db.start("run", DELETE, "--batch-timeout", "200ms")
    reason = wait_until(
        lambda: counters.statuses(db) and "run: " in (text := ok(db, "show", 1)) and text,
        "the key to be held",
    )
    command = reason.partition("run: bgops ")[2].partition("--cascade")[0]
    ok(db, *shlex.split(command), "--cascade")
    assert (runner.wait(30), counters.statuses(db), sizes(db)) == (0, ["finished"], ONE_LEFT)
    assert deleted(db) == {"tenants": 1, "projects": 4, "tasks": 48}


def test_cascade_can_be_added_to_what_an_earlier_release_queued(old, old_db):
    tenants.create(old_db)
    old.ok(old_db, "enqueue", DELETE)
    ok(old_db, "install")
    begin(old_db)
    assert (go_on(old_db)["status"], sizes(old_db)) == ("finished", ONE_LEFT)


def test_a_repeat_cannot_change_the_links(db):
    tenants.create(db, "NO ACTION")
    enqueue(db, DELETE, "--follow", "all")
    assert "--follow cannot change" in refusal(db, "enqueue", DELETE, "--follow", "projects.tenant")
    assert enqueue(db, DELETE, "--follow", "all") == 1


def test_a_recurring_purge_follows_its_links_at_each_tick(db):
    tenants.create(db, "NO ACTION")
    db.execute("UPDATE tenants SET closed = id = 1")
    recur(db, "DELETE FROM tenants WHERE closed", 'cascade = true\nfollow = ["all"]')
    miss_ticks(db)
    assert sizes(db) == ONE_LEFT
    db.execute("UPDATE tenants SET closed = true")
    miss_ticks(db)
    assert (sizes(db), counters.statuses(db)) == ((0, 0, 0), ["finished"] * 2)
