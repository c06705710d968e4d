"""What a person sees and does in the dashboard. The tests share one browser, tab, server and database."""

from datetime import UTC, datetime

import pytest

import bgops
from tests.support import Proxy, tenants
from tests.support.browser import new_tab
from tests.support.dashboard import TABLE, copy_first_operation, enqueue, start_web
from tests.support.receiver import reserved_receiver
from tests.support.reconciling import declare, fill

TOKEN = "s3=cret"
SET = "UPDATE bgops.background_operation_workers SET"
EMPTY = """
    TRUNCATE bgops.background_operation_workers, bgops.background_operation_jobs, bgops.events, bgops.samples,
             bgops.identities, bgops.slots, bgops.steps, bgops.recurring, bgops.undo_records,
             bgops.saved_chunks, bgops.saved_rows, bgops.conflicts, bgops.staged_rows, bgops.changed_rows,
             bgops.due_roots, bgops.followed, bgops.partly_deleted, bgops.leftovers RESTART IDENTITY;
    UPDATE bgops.control SET paused_at = NULL, paused_by = NULL;
    DROP TABLE IF EXISTS t, tenants, projects, tasks"""
BROKEN_WORDS = """[...document.querySelectorAll('.top *, #history td')].flatMap((parent) => [...parent.childNodes])
    .filter((node) => node.nodeType === Node.TEXT_NODE)
    .flatMap((node) => [...node.data.matchAll(/[a-z]+/gi)].filter((word) => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }))"""
ORDER = "[...document.querySelectorAll('.operations tbody tr')].map((row) => +row.id.split('-').pop())"


@pytest.fixture(scope="module")
def line(shared):
    with Proxy(shared.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def site(chromium, server, shared, line):
    with server.database(installed=False) as bare, new_tab(chromium) as tab:
        urls = {"main": shared.via(line.port).url, "new": bare.url}
        (shared.folder / "web.toml").write_text(
            "".join(f'[databases.{k}]\nurl = "{v}"\n' for k, v in urls.items())
        )
        tab.address = start_web(shared, "--controls", "--config", "web.toml", token=TOKEN)[1]
        tab.page.set_extra_http_headers({"Authorization": f"Bearer {TOKEN}"})
        # The tests refresh the page themselves.
        tab.page.add_init_script("window.setTimeout = () => {}")
        yield tab


@pytest.fixture
def db(shared):
    shared.execute(f"{EMPTY}; {TABLE}")
    (shared.folder / "bgops.toml").unlink(missing_ok=True)
    return shared


@pytest.fixture
def page(site):
    site.page.set_viewport_size({"width": 1280, "height": 900})
    site.page.mouse.move(0, 0)
    return site.page


@pytest.fixture
def visit(site, page):
    def text_of(path="", selector="main"):
        page.goto(site.address + path)
        return " ".join(page.inner_text(selector).split())

    return text_of


def test_a_bearer_token_may_have_an_equals_sign_and_an_uninstalled_database_is_not_down(db, visit, page):
    assert "not installed" in visit("", "#database-new .badge")
    assert "bgops install --database new" in page.inner_text("#database-new")
    assert "down" not in page.title()


def test_a_statement_is_shown_as_it_is_with_its_table_and_schema(db, visit):
    db.execute("ALTER TABLE t ADD password text, ADD email text")
    statement = "UPDATE t SET password=NULL,email='gone' WHERE id > 1"
    enqueue(db, "erase", sql=statement)
    assert f"1 erase public.t {statement}" in visit()
    assert visit("databases/main/operations/1", "pre") == statement


def test_rows_keep_their_place_and_focus_while_operations_share_the_slots(db, visit, page):
    enqueue(db, "first")
    copy_first_operation(db, queued=3)
    visit()
    page.focus("#pause-main-3 button")
    db.execute(f"{SET} status = 1, due_at = NULL WHERE id = 4")
    page.evaluate("refresh()")
    assert page.evaluate(ORDER) == [1, 2, 3, 4]
    page.hover("#pause-main-2 button")
    db.cli("cancel", 1)
    db.execute(f"{SET} status = 4, error = 'broken' WHERE id = 4")
    page.evaluate("refresh()")
    assert page.evaluate(ORDER) == [1, 2, 3, 4]
    page.mouse.move(0, 0)
    page.evaluate("refresh()")
    assert page.evaluate(ORDER) == [4, 2, 3, 1]
    assert page.evaluate("document.activeElement.form.id") == "pause-main-3"


def test_a_button_that_has_just_come_under_the_pointer_ignores_a_click(db, visit, page):
    enqueue(db, "first")
    copy_first_operation(db, queued=3)
    visit()
    page.evaluate("performance.now = () => 1")
    page.evaluate(
        "addEventListener('submit', (e) => { window.ignored = e.defaultPrevented; e.preventDefault(); })"
    )
    page.hover("#pause-main-3 button")
    # Resume takes the place of Pause.
    db.cli("pause", 3)
    page.evaluate("refresh()")
    page.mouse.down()
    page.mouse.up()
    assert page.evaluate("window.ignored") is True


def test_an_operation_that_has_just_ended_stays_on_the_overview(db, visit):
    enqueue(db, "long")
    copy_first_operation(db, finished=5)
    db.cli("finalize", "long")
    assert "1 long" in visit()


def test_a_search_is_paged_both_ways(db, visit, page):
    enqueue(db, "first")
    copy_first_operation(db, finished=60, queued=50)
    enqueue(db, "other", sql="DELETE FROM t WHERE n < 0")
    visit()
    page.fill("[name=search]", "N + 1")
    page.evaluate("refresh()")
    pages = []
    for control in (".search button", "text=All matches", *["[rel=next]"] * 2, *["[rel=prev]"] * 2):
        with page.expect_navigation():
            page.click(control)
        pages.append(page.evaluate(ORDER))
    assert pages[1] + pages[2] + pages[3] == [1, *range(62, 112), *range(61, 1, -1)]
    assert pages[4:] == [pages[2], pages[1]]
    assert page.locator("[rel=prev]").count() == 0


def test_holds_say_when_a_window_opens_and_who_has_a_lock(db, visit):
    opens = (datetime.now(UTC).hour + 3) % 24
    enqueue(db, "nightly", "--window", f"{opens}:00-{opens}:30 UTC")
    enqueue(db, "blocked")
    with db.connect(autocommit=False) as other:
        other.execute("LOCK t IN SHARE MODE")
        db.cli("schedule", "--for", "2s")
        text = visit()
        assert f"The lock is held by process {other.info.backend_pid} (app" in text
    assert f"at {opens:02}:00 UTC" in text
    assert "bgops tune main:1 --window off" in text


def test_suggested_commands_name_the_database_and_bad_rows_their_table(db, visit):
    db.cli("run", "UPDATE t SET n = 1 / (id - 7)")
    text = visit("databases/main/operations/1")
    assert "bgops retry main:1" in text
    assert "bgops retry 1" not in text
    assert "7 public.t 22012" in text
    enqueue(db, "next")
    db.cli("pause", "--all")
    text = visit()
    assert text.count("bgops resume --all") == text.count("bgops resume --all --database main") == 2


def test_steps_tables_and_undo_are_shown_without_any_saved_value(db, visit, page):
    db.execute("ALTER TABLE t ADD note text DEFAULT 'private'")
    db.cli("run", "UPDATE t SET note = 'x'; DELETE FROM t WHERE id > 40", "--keep-undo", "7d")
    text = visit("databases/main/operations/1")
    for expected in (
        "Method range",
        "Queued by app",
        "Saved for undo",
        "Undo expires 2",
        "2 1 range public.t finished 10 DELETE",
    ):
        assert expected in text
    assert page.inner_text("#tables tbody").split() == ["public.t", "0", "50", "10"]
    db.execute("UPDATE t SET note = 'private too' WHERE id = 3")
    assert db.cli("undo", 1).returncode == 1
    assert "Undo main:2 failed" in visit("databases/main/operations/1")
    for path in ("", "databases/main/operations/1", "databases/main/operations/2"):
        visit(path)
        assert "private" not in page.content()


def test_an_error_that_quotes_a_staged_value_is_hidden(db, visit, page):
    db.execute("ALTER TABLE t ADD note text DEFAULT 'private'")
    db.cli("run", "UPDATE t SET n = ((SELECT max(note) FROM t) || id)::int", "--method", "snapshot")
    assert "private" in db.show(1)["error"]
    for path in ("", "databases/main/operations/1"):
        assert "bgops show main:1" in visit(path)
        assert "private" not in page.content()
        assert "then run: bgops retry main:1" in page.inner_text("main")


def test_the_error_of_a_step_that_stages_no_value_is_shown(db, visit):
    db.cli("run", "UPDATE t SET n = (SELECT max(n) FROM t) + id; UPDATE t SET n = 1 / (id - 7)")
    assert "division by zero" in visit("databases/main/operations/1", ".notice.failed")


def test_a_cascade_and_its_failed_undo_are_told_truly(db, visit, page):
    tenants.create(db, tasks=40)
    db.cli("run", tenants.DELETE, "--cascade", "--keep-undo", "1h")
    assert "165" in visit("", "#operation-main-1 [data-label=changed]")
    db.execute("INSERT INTO projects VALUES (3, 2); INSERT INTO tenants VALUES (3)")
    assert db.cli("undo", 1).returncode == 1
    assert visit("databases/main/operations/2", "#bad-keys tbody tr").startswith("3 projects")
    assert "on public.tenants" in page.inner_text("main header")
    assert "Undo 2: failed" in visit("", "#operation-main-1")
    assert "undone" not in visit("databases/main/operations/1").lower()
    db.cli("cancel", 2)
    db.execute("UPDATE bgops.undo_records SET state = 'expired'")
    assert "Saved for undo expired Undo main:2 cancelled" in visit("databases/main/operations/1")


def test_steps_keep_their_lines_and_say_how_they_run(db, visit, page):
    long_list = ", ".join(map(str, range(900)))
    update = f"UPDATE t SET n = 1 -- not all\nWHERE id IN ({long_list})"
    db.cli("run", f"{update};\nCREATE INDEX ON t (n); CREATE TYPE unused AS ()", "--batch-size", 10)
    assert "2 3 index public.t finished" in visit("databases/main/operations/1", "#steps")
    assert page.inner_text("#steps pre") == update
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_search_finds_an_id_a_childs_table_broken_lines_and_old_names(db, visit):
    tenants.create(db)
    db.cli("run", "DELETE FROM tenants\n  WHERE id = 1", "--cascade", "--name", "erase")
    enqueue(db, "other")
    for text in ("main:1", "tasks", "tenants where"):
        assert visit(f"databases/main?search={text}", "#database-main .tabs") == "1 finished"
        assert "erase" in visit(f"?search={text}", ".operations")
    db.execute("""UPDATE bgops.identities SET outcome = (SELECT to_jsonb(o) FROM bgops.operations o WHERE id = 1)
        WHERE operation_id = 1; DELETE FROM bgops.background_operation_workers WHERE id = 1""")
    assert "1 erase" in visit("?search=eras", ".archived")
    assert "erase" in db.cli("list", "--search", "eras").stdout


def test_the_advice_is_never_cut_off_and_a_failed_recurring_run_is_red(db, visit, page):
    db.cli("run", "UPDATE t SET n = (repeat('long ', 300) || id)::int")
    db.execute("INSERT INTO bgops.recurring VALUES ('nightly', '0 0 * * *', 'UTC', now(), 1, NULL)")
    assert visit("", "#operation-main-1 .why").endswith("bgops retry main:1")
    assert page.eval_on_selector(
        "#operation-main-1 .why", "(why) => why.scrollHeight <= why.clientHeight + 1"
    )
    colours = page.eval_on_selector_all(
        ".standing a, .why.failed", "(all) => all.map((e) => getComputedStyle(e).color)"
    )
    assert (len(colours), len(set(colours))) == (2, 1)


def test_a_lock_and_a_missing_grant_are_called_that(db, visit):
    with db.session() as connection:
        bgops.Registry("locked").create(connection)
    db.execute("INSERT INTO bgops.registries VALUES ('locked', 'locked')")
    with db.connect(autocommit=False) as other:
        other.execute("LOCK locked")
        assert visit("databases/main/registries/locked", "h1") == "A table is locked"
    db.execute("REVOKE USAGE ON SCHEMA bgops FROM app")
    try:
        assert visit("", "#database-main .badge") == "no access"
    finally:
        db.execute("GRANT USAGE ON SCHEMA bgops TO app; DELETE FROM bgops.registries; DROP TABLE locked")


def test_a_registrys_failures_can_be_read(db, visit, page):
    (db.folder / "ops.py").write_text(
        "import bgops\nfiles = bgops.Registry('files')\nfiles.sync(lambda key: 1 / key)"
    )
    files = bgops.Registry("files")
    with db.session() as connection:
        files.create(connection)
        files.mark(connection, [0, 1])
    db.cli("schedule", "--import", "ops")
    visit()
    page.click("text=See the failures")
    assert "division by zero" in page.inner_text("#failures tbody")


def test_a_failed_sweep_is_shown_and_not_the_one_before(db, visit):
    fill(db)
    declare(db)
    db.cli("reconcile", "access")
    db.cli("schedule")
    assert "last sweep found 0 rows" in visit()
    db.cli("reconcile", "access")
    db.execute(f"{SET} status = 4, error = 'broken', due_at = NULL WHERE id = 2")
    assert "last sweep failed" in visit()


def test_recurring_cards_promise_only_ticks_that_will_run_and_show_whole_errors(db, visit, page):
    enqueue(db, "unfinished")
    db.execute("""
        UPDATE bgops.control SET runner_seen_at = now();
        INSERT INTO bgops.recurring VALUES
            ('busy', '0 0 1 1 *', 'UTC', now(), 1, repeat('long error ', 80)),
            ('removed', '* * * * *', 'UTC', now() - interval '1 hour', NULL, NULL),
            ('forgotten', '* * * * *', 'UTC', now() - interval '2 days', NULL, NULL)""")
    text = visit("", ".standing")
    assert "skipped until its last run ends" in text
    assert "no runner has it in its config" in text
    assert not any(words in text for words in ("next in", "overdue", "forgotten"))
    assert page.eval_on_selector(".standing p.why", "(p) => p.scrollHeight <= p.clientHeight + 1")


def test_a_dead_runners_operation_is_not_active_and_an_outrun_estimate_gives_no_percentage(db, visit, page):
    enqueue(db, "first")
    copy_first_operation(db, active=1)
    db.execute(f"{SET} estimated_rows = 5 WHERE id = 2")
    assert "Active 0" in visit()
    assert "no runner\tpast its estimate" in page.inner_text("#operation-main-2").replace("\n", "")


def test_a_control_pressed_while_the_database_is_down_recovers_and_is_in_the_history(db, visit, page, line):
    enqueue(db, "first")
    visit()
    # The proxy refuses what it is sent while its target does not listen.
    with reserved_receiver() as closed:
        line.retarget(closed.server_port)
        with page.expect_navigation():
            page.click("button.pause")
        line.retarget(db.port)
    page.evaluate("refresh()")
    assert "The pause was not confirmed" in page.inner_text("body")
    with page.expect_navigation():
        page.click("button.pause")
    assert "from the dashboard" in page.inner_text("#history tbody tr")


@pytest.mark.parametrize("width", [1000, 360])
def test_a_narrow_screen_keeps_the_figures_and_breaks_no_word(db, visit, page, width):
    enqueue(db, "first")
    copy_first_operation(db, active=1)
    db.execute(f"""{SET} rows_per_second = 2 WHERE id = 2;
        INSERT INTO bgops.slots VALUES (gen_random_uuid(), 'operations', 'r', 2, now(), now() + interval '1h')""")
    page.set_viewport_size({"width": width, "height": 800})
    visit()
    figures = page.locator("#operation-main-2 [data-label]:visible").all_inner_texts()
    assert [text.strip() for text in figures] == ["10", "2", "20s"]
    button = page.locator("#pause-main-2 button").bounding_box()
    assert button["x"] + button["width"] < width - 20
    visit("databases/main/operations/1")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(BROKEN_WORDS) == []
