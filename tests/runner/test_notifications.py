"""`[notify]`, against a real receiver."""

import time
from datetime import UTC, datetime

import pytest

from bgops import config
from bgops.planning.imported import Imported
from bgops.runner import celery_tasks
from tests.support import wait_until
from tests.support.dashboard import TABLE, enqueue
from tests.support.receiver import SECRET, reserved_receiver

FAILING = "UPDATE t SET n = ('private' || id)::int"
UNSENT = "SELECT count(*) FROM bgops.notifications WHERE due_at IS NOT NULL"
RETRY_NOW = "UPDATE bgops.notifications SET due_at = now() WHERE due_at IS NOT NULL"
AN_HOUR_PASSES = """
    UPDATE bgops.background_operation_workers
    SET created_at = created_at - interval '1h', started_at = started_at - interval '1h';
    UPDATE bgops.samples SET taken_at = taken_at - interval '1h'"""


def configure(db, url, more=""):
    (db.folder / "bgops.toml").write_text(f'[notify]\nurl = "{url}"\n{more}')


@pytest.fixture
def down(db):
    db.execute(TABLE)
    with reserved_receiver() as reserved:
        configure(db, reserved.url)
        yield reserved


@pytest.fixture
def receiver(down):
    down.up()
    return down


def test_a_failure_is_sent_without_its_statement_or_row(db, receiver):
    assert db.cli("run", FAILING, "--name", "<!channel>").returncode == 1
    text = "Operation main:1 (&lt;!channel&gt;) has failed. For details, run: bgops show main:1"
    assert receiver.posts == [
        {"text": text, "event": "failed", "database": "main", "id": 1, "name": "<!channel>"}
    ]
    db.cli("schedule")
    assert receiver.events == [("failed", 1)]
    db.cli("retry", 1)
    db.cli("schedule")
    assert receiver.events == [("failed", 1)] * 2


def test_only_bgops_own_pauses_are_sent_and_a_finish_only_if_asked_for(db, receiver):
    db.cli("pause", enqueue(db, "by-hand"))
    db.cli("finalize", enqueue(db, "quiet"))
    db.cli("finalize", enqueue(db, "canary", "--canary", 5))
    assert receiver.events == [("paused", 3)]
    assert "keys" not in receiver.posts[0]["text"]
    configure(db, receiver.url, 'on = ["finished"]')
    db.cli("finalize", enqueue(db, "loud"))
    assert receiver.events == [("finished", 4), ("paused", 3)]


def test_several_runners_send_each_event_once(db, receiver):
    for number in range(6):
        enqueue(db, f"bad-{number}", sql=FAILING)
    receiver.answering.clear()
    for _ in range(3):
        db.start("schedule", "--loop")
    wait_until(lambda: len(receiver.posts) == 3, "each runner to be sending")
    receiver.answering.set()
    wait_until(lambda: len(receiver.posts) >= 6 and not db.value(UNSENT), "all to be sent")
    assert receiver.events == [("failed", number) for number in range(1, 7)]


@pytest.mark.parametrize("status", [None, 500, 302])
def test_what_a_receiver_does_not_confirm_is_sent_again_and_its_url_is_not_logged(db, down, status):
    if status:
        down.status = status
        down.up()
    enqueue(db, "bad", sql=FAILING)
    result = db.bgops("schedule")
    assert (result.returncode, db.value(UNSENT)) == (0, 1)
    assert (f"status {status}" if status else "Connection refused") in result.stderr
    assert SECRET not in result.stderr
    assert f":{down.server_port}" not in result.stderr
    down.status, down.posts = 200, []
    if not status:
        down.up()
    db.execute(RETRY_NOW)
    db.cli("schedule")
    assert (down.events, db.value(UNSENT)) == ([("failed", 1)], 0)


@pytest.mark.parametrize("retry_after", ["600", "Fri, 31 Dec 2100 23:59:59 GMT"])
def test_nothing_is_sent_until_the_time_that_the_receiver_asks_for(db, receiver, retry_after):
    receiver.status, receiver.retry_after = 429, retry_after
    for name in ("one", "two"):
        enqueue(db, name, sql=FAILING)
    db.cli("schedule")
    assert len(receiver.posts) == 1
    assert db.value("SELECT max(due_at) > now() + interval '9 minutes' FROM bgops.notifications")


def test_check_fails_while_the_receiver_rejects_what_it_is_sent(db, receiver):
    receiver.status = 400
    assert db.cli("run", FAILING).stderr.count("status 400") == 1
    checked = db.cli("check")
    assert (checked.returncode, "status 400" in checked.stdout) == (1, True)
    receiver.status = 200
    db.execute(RETRY_NOW)
    db.cli("schedule")
    assert db.cli("check").returncode == 0


def test_a_refused_recurring_entry_is_told_once_until_it_has_worked_again(db, receiver):
    def tick():
        db.execute("UPDATE bgops.recurring SET ticked_at = now() - interval '1 hour'")
        return db.bgops("schedule").stderr.count("tick refused")

    configure(db, receiver.url, '[recurring.purge]\ncron = "* * * * *"\nsql = "DELETE FROM t WHERE old"')
    assert [tick(), tick()] == [1, 0]
    assert [(each["event"], each["id"], each["name"]) for each in receiver.posts] == [
        ("failed", None, "purge")
    ]
    assert "purge in main was refused" in db.cli("list").stdout
    db.execute("ALTER TABLE t ADD old boolean")
    assert (tick(), "refused" in db.cli("list").stdout) == (0, False)
    db.execute("ALTER TABLE t DROP old")
    assert (tick(), len(receiver.posts)) == (1, 2)
    assert "purge in main was refused" in db.cli("show", "purge").stderr


def test_a_slow_receiver_delays_no_work_and_a_killed_runners_event_is_sent_again(db, receiver):
    receiver.answering.clear()
    enqueue(db, "bad", sql=FAILING)
    runner = db.start("schedule", "--loop")
    wait_until(lambda: receiver.posts, "the request")
    enqueue(db, "good")
    wait_until(lambda: db.value("SELECT min(n) FROM t") == 1, "the work")
    assert "did not answer" not in runner.stderr_text
    runner.close()
    receiver.answering.set()
    db.execute(RETRY_NOW)
    db.cli("schedule")
    assert receiver.events == [("failed", 1)] * 2


def test_celerys_tasks_send_without_waiting_for_the_receiver(db, receiver):
    receiver.answering.clear()
    (database,) = config.load(str(db.folder / "bgops.toml")).select(url=db.url)
    operation, began = enqueue(db, "bad", sql=FAILING), time.monotonic()
    assert celery_tasks.work_slice(database, Imported(), operation)
    celery_tasks.pick([database], Imported(), lambda *_: None)
    assert time.monotonic() - began < 4
    receiver.answering.set()
    wait_until(lambda: not db.value(UNSENT), "the answer")
    assert receiver.events == [("failed", 1)]


def test_a_stall_is_sent_once_and_planned_waits_are_not_stalls(db, receiver):
    hour = datetime.now(UTC).hour
    window = f"{(hour + 3) % 24}:00-{(hour + 4) % 24}:00 UTC"
    enqueue(db, "stuck", "--hold-while", "SELECT true")
    enqueue(db, "nightly", "--hold-while", "SELECT true", "--window", window)
    enqueue(db, "behind", "--after", "stuck")
    db.cli("schedule")
    db.cli("pause", "--all")
    db.execute(AN_HOUR_PASSES)
    db.cli("schedule")
    db.cli("resume", "--all")
    db.cli("schedule")
    assert receiver.events == []
    db.execute("UPDATE bgops.control SET planned_wait_ended_at = now() - interval '21 minutes'")
    db.cli("schedule")
    assert receiver.events == [("stalled", 1)]
    db.cli("tune", "nightly", "--window", "off")
    db.cli("schedule")
    db.cli("schedule")
    assert receiver.events == [("stalled", 1)]


def test_events_that_nobody_sends_expire(db):
    db.execute(TABLE)
    db.cli("finalize", enqueue(db, "old"))
    db.execute("UPDATE bgops.notifications SET expires_at = now()")
    db.cli("finalize", enqueue(db, "new"))
    assert db.rows("SELECT name FROM bgops.notifications") == [("new",)]


@pytest.mark.parametrize(
    ("url", "more", "message"),
    [
        (f"ftp://127.0.0.1/{SECRET}", "", "notify.url is malformed"),
        (f"http://127.0.0.1:{SECRET}/", "", "notify.url is malformed"),
        (f"http://127.0.0.1/{SECRET} x", "", "notify.url is malformed"),
        ("${HOOK}", 'on = ["faild"]', "did you mean 'failed'"),
        ("${HOOK}", "", "notify.url is malformed"),
        ("${NO_SUCH_HOOK}", "", "NO_SUCH_HOOK, which is not set"),
    ],
)
def test_check_names_a_wrong_setting_without_the_url(shared, url, more, message):
    configure(shared, url, more)
    result = shared.cli("check", env={"HOOK": SECRET})
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
    assert SECRET not in result.stdout + result.stderr


def test_a_missing_variable_stops_no_work(db):
    db.execute(TABLE)
    configure(db, "${NO_SUCH_HOOK}")
    enqueue(db, "fill")
    assert "NO_SUCH_HOOK" in db.bgops("schedule").stderr
    assert db.show(1)["status"] == "finished"
