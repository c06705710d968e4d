"""Verifying a registry's items, and what makes a verdict void."""

import pytest

from tests.support import Database
from tests.support.registries import Files


def test_pending_items_go_first_then_failed_ones_that_are_due_then_old_ones(db: Database) -> None:
    files = Files(db, verifies=True, capacity=1)
    db.execute("""
        INSERT INTO items (id, state, verification_state, verification_retry_at, verified_at) VALUES
            (1, 2, 2, NULL, now() - interval '8 days'), (2, 2, 3, now() - interval '1 hour', NULL),
            (3, 2, 0, NULL, NULL), (4, 2, 3, now() + interval '1 hour', NULL), (5, 2, 4, NULL, NULL),
            (6, 2, 2, NULL, now() - interval '5 days')""")
    files.schedule()
    assert (files.sync.calls, files.verify.calls) == ([], [3, 2, 1])


def test_reverify_checks_each_item_once_and_a_mismatch_is_synced_again(db: Database) -> None:
    files, corrupt = Files(db, verifies=True), set()
    files.sync.answer, files.verify.answer = corrupt.discard, lambda key: key not in corrupt
    files.mark(range(60))
    files.schedule()
    corrupt.add(5)
    db.cli("registry", "reverify", "items", "--batch-size", 7)
    files.schedule()
    assert files.sync.counts == {**dict.fromkeys(range(60), 1), 5: 2}
    assert files.verify.counts == {**dict.fromkeys(range(60), 2), 5: 3}
    assert db.rows("SELECT DISTINCT state, verification_state, verification_failure FROM items") == [
        (2, 2, None)
    ]


def test_a_mismatch_that_syncing_does_not_cure_backs_off(db: Database) -> None:
    files = Files(db, verifies=True)
    files.verify.answer = lambda _: False
    files.mark(1)
    files.schedule()
    assert (files.sync.calls, files.verify.calls) == ([1, 1], [1, 1])
    assert db.rows("SELECT state, verified_at, retry_at > now(), last_sync_failure FROM items") == [
        (3, None, True, "the copy did not match")
    ]


@pytest.mark.parametrize("how", ["mark", "event"])
def test_an_item_that_changes_just_before_the_verdict_is_not_recorded_as_verified(
    db: Database, how: str
) -> None:
    db.execute("CREATE TABLE events (id serial PRIMARY KEY, file_id int)")
    files, seen = Files(db, verifies=True), []
    files.registry.follow("events", key="file_id")

    def verify(key: int) -> bool:
        if len(files.verify.calls) == 1:
            files.mark(key) if how == "mark" else db.execute("INSERT INTO events (file_id) VALUES (1)")
        return True

    files.sync.answer = lambda _: seen.append(db.value("SELECT verified_at FROM items"))
    files.verify.answer = verify
    files.mark(1)
    files.schedule()
    assert (seen, files.verify.calls) == ([None, None], [1, 1])
    assert files.column("verification_state") == {1: 2}


def test_an_event_voids_a_verdict_that_comes_under_pause_all(db: Database) -> None:
    db.execute("CREATE TABLE events (id serial PRIMARY KEY, file_id int)")
    files = Files(db, verifies=True)
    files.registry.follow("events", key="file_id")
    files.verify.hold(1)
    files.mark(1)
    with files.running():
        files.verify.wait_for(1)
        db.cli("pause", "--all")
        db.execute("INSERT INTO events (file_id) VALUES (1)")
    assert db.rows("SELECT verification_state, verified_at, lease_id FROM items") == [(0, None, None)]


@pytest.mark.parametrize(("marking", "syncs"), [("reverify", 1), ("resync", 2)])
def test_a_bulk_marking_during_verification_makes_one_more(db: Database, marking: str, syncs: int) -> None:
    files = Files(db, verifies=True)
    files.verify.hold(1)
    files.mark(1)
    with files.running():
        files.verify.wait_for(1)
        assert db.cli("finalize", int(db.cli("registry", marking, "items").stdout)).returncode == 0
        assert files.sync.calls == [1]
        files.verify.release()
        files.wait_until("verification_state = 2 FROM items")
    assert (len(files.sync.calls), files.verify.calls, files.verify.overlapped) == (syncs, [1, 1], [])
