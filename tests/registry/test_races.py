"""What can happen while an item is being worked, and several runners at once."""

from collections.abc import Callable

import pytest

from bgops.registry import dispatcher
from tests.support import Database, Proxy, wait_until
from tests.support.counters import freeze_between_transactions
from tests.support.registries import Files

# Each item notes its runner and waits for the file `go`.
APP = """
import os, pathlib, time
import bgops

files = bgops.Registry("items", capacity=4)

@files.sync
def copy(key):
    with open("log", "a") as log:
        log.write(f"+ {key} {os.getpid()}\\n")
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    time.sleep(0.005)
    with open("log", "a") as log:
        log.write(f"- {key} {os.getpid()}\\n")
"""


def log(db: Database) -> list[tuple[str, int, int]]:
    lines = (db.folder / "log").read_text().splitlines()
    return [(sign, int(key), int(pid)) for sign, key, pid in map(str.split, lines)]


def with_app(db: Database) -> Files:
    (db.folder / "copier.py").write_text(APP)
    (db.folder / "log").touch()
    return Files(db)


def held(db: Database, **options: object) -> Files:
    files = Files(db, **options)
    files.sync.hold(1)
    files.mark(1)
    return files


def test_marks_during_a_run_make_exactly_one_more_after_it(db: Database) -> None:
    files = held(db)
    with files.running(), files.running():
        files.sync.wait_for(1)
        for other in (2, 3):
            files.mark([1, other])
            files.sync.wait_for(other)
        files.sync.release()
        files.wait_until_done()
    assert (files.sync.counts, files.sync.overlapped) == ({1: 2, 2: 1, 3: 1}, [])


def test_a_bulk_resync_during_a_run_makes_exactly_one_more_after_it(db: Database) -> None:
    files = held(db)
    files.mark(2)
    with files.running(), files.running():
        files.sync.wait_for(1)
        files.wait_until("state = 2 FROM items WHERE id = 2")
        db.cli("finalize", int(db.cli("registry", "resync", "items").stdout))
        files.sync.wait_for(2, times=2)
        files.sync.release()
        files.wait_until_done()
    assert (files.sync.counts, files.sync.overlapped) == ({1: 2, 2: 2}, [])


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_removal_waits_for_the_run_and_holds_up_no_other_mark(db: Database, comes_back: bool) -> None:
    files = held(db)
    with files.running():
        files.sync.wait_for(1)
        with files.connection.transaction():
            for _ in range(2100):
                files.remove(1)
        files.mark([1, 2] if comes_back else [2])
        files.sync.wait_for(2)
        assert files.column("state")[1] == 1
        files.sync.release()
        files.wait_until_done()
    assert files.column("state") == ({1: 2, 2: 2} if comes_back else {2: 2})
    assert (files.sync.counts[1], files.sync.overlapped) == (1 + comes_back, [])


def test_a_row_that_the_application_has_locked_holds_up_only_itself(db: Database) -> None:
    files, application = held(db), db.connect(autocommit=False)
    with files.running():
        files.sync.wait_for(1)
        application.execute("SELECT FROM items FOR UPDATE")
        files.sync.release()
        files.mark([1, 2])
        files.sync.wait_for(2)
        application.commit()
        files.wait_until_done()
    assert files.sync.counts == {1: 2, 2: 1}


def test_a_locked_table_costs_neither_a_lease_nor_a_result(db: Database) -> None:
    files, migration = held(db), db.connect(autocommit=False)
    with files.running():
        files.sync.wait_for(1)
        migration.execute("LOCK TABLE items")
        locked_at = db.value("SELECT now()")
        files.sync.release()
        files.wait_until(f"expires_at > '{locked_at}'::timestamptz + interval '11.5s' FROM bgops.slots")
        migration.commit()
        files.wait_until_done()
    assert files.sync.calls == [1]


def test_a_lost_commit_reply_does_not_lose_a_mark(db: Database, proxy: Callable[[Database], Proxy]) -> None:
    files, line = held(db, capacity=1), proxy(db)
    with files.running(db.via(line.port)):
        files.sync.wait_for(1)
        files.mark(1)
        files.wait_until("state = 0 FROM items")
        dropped = line.drop_commit_reply(after="state = 1, priority = 2")
        files.sync.release()
        assert dropped.wait(30)
        files.wait_until_done()
    assert files.sync.calls == [1, 1]


def test_a_stopping_runner_hands_back_what_outlasts_its_grace(
    db: Database, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(dispatcher, "_GRACE", 0.1)
    files, application = held(db), db.connect(autocommit=False)
    files.sync.hold(2)
    files.mark(2)
    with files.running() as runner:
        wait_until(lambda: len(files.sync.running) == 2, "both items")
        application.execute("SELECT FROM items WHERE id = 2 FOR UPDATE")
        runner.stop()
        files.wait_until("NOT EXISTS (SELECT FROM bgops.slots)")
    assert db.rows("SELECT state, retry_count, lease_id FROM items WHERE id = 1") == [(0, 0, None)]
    application.commit()
    files.schedule()
    assert (files.sync.counts, files.column("state")) == ({1: 2, 2: 2}, {1: 2, 2: 2})


def test_a_fault_in_a_round_is_reported_and_not_taken_for_success(
    db: Database, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(dispatcher.Dispatcher, "round", lambda *_, **__: 1 / 0)
    assert "unexpected ZeroDivisionError" in Files(db).schedule(code=1)


def test_a_killed_runners_items_are_taken_over_and_a_mark_meanwhile_is_kept(db: Database) -> None:
    files = with_app(db)
    files.mark(range(4))
    runner = db.start("schedule", "--import", "copier")
    wait_until(lambda: len(log(db)) == 4, "four items to start")
    runner.close()
    files.mark([0, 4])
    db.execute("UPDATE bgops.slots SET expires_at = now()")
    files.schedule()
    assert files.sync.counts == dict.fromkeys(range(5), 1)
    assert files.column("state") == dict.fromkeys(range(5), 2)


def test_a_frozen_runners_late_result_is_discarded(db: Database) -> None:
    files = with_app(db)
    files.sync.answer = lambda _: False
    files.mark(1)
    runner = db.start("schedule", "--import", "copier")
    wait_until(lambda: log(db), "the item to start")
    freeze_between_transactions(db, runner)
    db.execute("UPDATE bgops.slots SET expires_at = now()")
    files.schedule()
    db.execute("UPDATE items SET retry_at = now() + interval '1 hour'")
    (db.folder / "go").touch()
    runner.thaw()
    assert runner.wait(30) == 0
    assert db.rows("SELECT state, last_sync_failure FROM items") == [(3, "the sync function returned False")]


def test_three_runners_share_one_capacity_and_work_each_item_once(db: Database) -> None:
    files = with_app(db)
    files.mark(range(3))
    runners = [db.start("schedule", "--loop", "--import", "copier") for _ in range(3)]
    files.wait_until("count(*) = 3 FROM bgops.runners")
    wait_until(lambda: len(log(db)) == 3, "three items to start")
    busy = {pid for _, _, pid in log(db)}
    files.mark(range(3, 300))
    wait_until(lambda: len(log(db)) >= 4, "the last slot to be taken")
    (db.folder / "go").touch()
    # A slot stays with its runner while items are due, so one must leave for the others to compete.
    next(runner for runner in runners if runner.pid in busy).terminate()
    files.wait_until_done()
    running, most = 0, 0
    for sign, _, _ in log(db):
        running += 1 if sign == "+" else -1
        most = max(most, running)
    assert most == 4
    assert sorted(key for sign, key, _ in log(db) if sign == "+") == list(range(300))
    assert len({pid for _, _, pid in log(db)}) > 1
