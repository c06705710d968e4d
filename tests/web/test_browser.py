"""The dashboard in real Chromium."""

import pytest
from psycopg import sql

from tests.support.browser import new_tab
from tests.support.dashboard import TABLE, enqueue, start_web

MARKUP = "</title></pre><b class=mine>bold</b><script>alert(1)</script>{{7*7}}"


@pytest.fixture
def tab(chromium, db):
    db.execute(TABLE)
    with new_tab(chromium) as opened:
        yield opened


def test_the_page_follows_the_work_without_reloading_and_says_when_it_cannot(db, tab):
    enqueue(db, "fill")
    process, address = start_web(db, token="s3cret")
    tab.page.goto(address.replace("//", "//me:s3cret@"))
    assert tab.page.inner_text("#operation-main-1 .badge") == "queued"
    tab.page.evaluate("getSelection().selectAllChildren(document.querySelector('#operation-main-1 b'))")
    db.cli("finalize", "fill")
    tab.wait_for_text("#operation-main-1 .badge", "finished")
    assert tab.page.evaluate("document.querySelector('progress').value") == 1
    assert tab.page.evaluate("getSelection().toString()") == "fill"
    assert (tab.page.inner_text("#pulse"), tab.problems) == ("live", [])
    process.close()
    tab.wait_for_text("#pulse", "no answer since")


def test_the_buttons_steer_and_cancel_asks_first(db, tab):
    db.cli("run", "UPDATE t SET n = 1 / n")
    tab.page.goto(start_web(db, "--controls")[1])
    for command, status in {"retry": "queued", "pause": "paused", "resume": "queued"}.items():
        tab.page.click(f"button.{command}")
        tab.wait_for_text("h1 + .badge", status)
        assert db.show(1)["status"] == status
    tab.accepts_dialogs = False
    tab.page.click("button.cancel")
    tab.page.click("button.pause")
    tab.wait_for_text("h1 + .badge", "paused")
    tab.accepts_dialogs = True
    tab.page.click("button.cancel")
    tab.wait_for_text("h1 + .badge", "cancelled")
    assert db.show(1)["status"] == "cancelled"
    assert [question[:23] for question in tab.dialogs] == ["Cancel main:1 for good?"] * 2
    assert tab.problems == []


def test_users_text_stays_text_when_loaded_and_when_updated(db, tab):
    db.execute(sql.SQL('CREATE TABLE "<i class=mine>" AS SELECT {}::text AS k, 0 AS n').format(MARKUP))
    db.execute('ALTER TABLE "<i class=mine>" ADD PRIMARY KEY (k)')
    statement = f'UPDATE "<i class=mine>" SET /* {MARKUP} \u202e */ n = k::int'
    address = start_web(db, "--controls")[1]
    tab.page.goto(address)
    assert db.cli("run", statement, "--name", MARKUP).returncode == 1
    tab.wait_for_text("#operation-main-1 .why.failed", MARKUP)
    assert tab.page.inner_text("#operation-main-1 b") == MARKUP
    assert tab.page.evaluate("document.querySelectorAll('.mine, body script').length") == 0

    tab.page.goto(f"{address}databases/main/operations/1")
    assert tab.page.evaluate("document.title") == f"{MARKUP} is failed · bgops"
    assert tab.page.inner_text("h1") == tab.page.inner_text("#bad-keys td") == MARKUP
    assert tab.page.inner_text("pre") == statement.replace("\u202e", "\\u202e")
    assert MARKUP in tab.page.inner_text("#history")
    assert tab.page.evaluate("document.querySelectorAll('.mine, body script').length") == 0
    assert (tab.dialogs, tab.problems) == ([], [])
