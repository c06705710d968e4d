"""The dashboard in real Chromium."""

import pytest
from psycopg import sql

from tests.support.browser import find_chromium, running_browser
from tests.support.dashboard import TABLE, enqueue, start_web
from tests.support.fixtures.environment import missing

MARKUP = "</title></pre><b class=mine>bold</b><script>alert(1)</script>{{7*7}}"


@pytest.fixture(scope="module")
def chromium():
    if find_chromium() is None:
        missing("Chromium")
    with running_browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium, db):
    db.execute(TABLE)
    chromium.problems.clear()
    chromium.dialogs.clear()
    yield chromium
    chromium.open("about:blank")


def test_the_page_follows_the_work_without_reloading_and_says_when_it_cannot(db, browser):
    enqueue(db, "fill")
    process, address = start_web(db, token="s3cret")
    browser.open(address.replace("//", "//me:s3cret@"))
    assert browser.text("#operation-main-1 .badge") == "queued"
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('#operation-main-1 b'))")
    db.cli("finalize", "fill")
    browser.wait_for_text("#operation-main-1 .badge", "finished")
    assert browser.evaluate("document.querySelector('progress').value") == 1
    assert browser.evaluate("getSelection().toString()") == "fill"
    assert (browser.text("#pulse"), browser.problems) == ("live", [])
    process.close()
    browser.wait_for_text("#pulse", "no answer since")


def test_the_buttons_steer_and_cancel_asks_first(db, browser):
    db.cli("run", "UPDATE t SET n = 1 / n")
    browser.open(start_web(db, "--controls")[1])
    for command, status in {"retry": "queued", "pause": "paused", "resume": "queued"}.items():
        browser.click(f"button.{command}")
        browser.wait_for_text("h1 + .badge", status)
        assert db.show(1)["status"] == status
    browser.says_yes = False
    browser.click("button.cancel")
    browser.click("button.pause")
    browser.wait_for_text("h1 + .badge", "paused")
    browser.says_yes = True
    browser.click("button.cancel")
    browser.wait_for_text("h1 + .badge", "cancelled")
    assert db.show(1)["status"] == "cancelled"
    assert [question[:23] for question in browser.dialogs] == ["Cancel main:1 for good?"] * 2
    assert browser.problems == []


def test_users_text_stays_text_when_loaded_and_when_updated(db, browser):
    db.execute(sql.SQL('CREATE TABLE "<i class=mine>" AS SELECT {}::text AS k, 0 AS n').format(MARKUP))
    db.execute('ALTER TABLE "<i class=mine>" ADD PRIMARY KEY (k)')
    statement = f'UPDATE "<i class=mine>" SET /* {MARKUP} \u202e */ n = k::int'
    address = start_web(db, "--controls")[1]
    browser.open(address)
    assert db.cli("run", statement, "--name", MARKUP).returncode == 1
    browser.wait_for_text("#operation-main-1 .why.failed", MARKUP)
    assert browser.text("#operation-main-1 b") == MARKUP
    assert browser.evaluate("document.querySelectorAll('.mine, body script').length") == 0

    browser.open(f"{address}databases/main/operations/1")
    assert browser.evaluate("document.title") == f"{MARKUP} is failed · bgops"
    assert browser.text("h1") == browser.text("#bad-keys td") == MARKUP
    assert browser.text("pre") == statement.replace("\u202e", "\\u202e")
    assert MARKUP in browser.text("#history")
    assert browser.evaluate("document.querySelectorAll('.mine, body script').length") == 0
    assert (browser.dialogs, browser.problems) == ([], [])
