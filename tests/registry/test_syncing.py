"""Syncing a registry's items: marks, order, failures and periods."""

import json
import uuid
from collections.abc import Callable

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from tests.support import Database, wait_until
from tests.support.registries import Files, schedule


def fail(key: object) -> None:
    raise OSError(f"no room for {key}")


def test_a_thousand_marks_of_one_item_make_one_run(db: Database) -> None:
    files = Files(db)
    for _ in range(1000):
        files.mark(7)
    files.mark([8, 8, 9])
    files.schedule()
    assert files.sync.counts == {7: 1, 8: 1, 9: 1}
    assert files.column("state = 2 AND last_synced_at <= now()") == {7: True, 8: True, 9: True}
    assert db.rows("SELECT key FROM bgops.marks UNION ALL SELECT pool FROM bgops.slots") == []


def test_a_mark_is_part_of_the_callers_transaction_and_waits_for_nothing(db: Database) -> None:
    files = Files(db)
    first, second, migration = (db.connect(autocommit=False) for _ in range(3))
    migration.execute("LOCK TABLE items")
    for connection, keys in ((first, [1, 2]), (second, [2, 3]), (first, [3, 4]), (second, [1])):
        connection.execute("SET lock_timeout = '1ms'")
        files.registry.mark(connection, keys)
    migration.rollback()
    first.rollback()
    second.commit()
    files.schedule()
    assert files.sync.counts == {1: 1, 2: 1, 3: 1}


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_sqlalchemy_session_can_mark(db: Database, driver: str) -> None:
    files = Files(db, key_type=str)
    engine = sa.create_engine(db.url.replace("postgresql", f"postgresql+{driver}"), poolclass=sa.NullPool)
    with orm.Session(engine) as session, session.begin():
        files.registry.mark(session, ["100% :done", "%(x)s"])
    files.schedule()
    assert files.sync.counts == {"100% :done": 1, "%(x)s": 1}


def test_the_last_of_a_mark_and_a_removal_decides(db: Database) -> None:
    files = Files(db)
    files.mark([1, 2, 3])
    files.remove([2, 3, 4])
    files.mark(3)
    files.schedule()
    assert files.sync.counts == {1: 1, 3: 1}
    files.remove(1)
    files.schedule()
    assert files.column("state") == {3: 2}


def test_a_source_is_registered_once_by_an_ordinary_operation(db: Database) -> None:
    db.execute("CREATE TABLE files (id int PRIMARY KEY); INSERT INTO files SELECT generate_series(-5, 2500)")
    files = Files(db, source="files.id")
    files.mark(1)
    files.schedule()
    files.schedule()
    assert files.sync.counts == dict.fromkeys(range(-5, 2501), 1)
    assert db.rows("SELECT status, rows_examined FROM bgops.operations") == [("finished", 2506)]


def test_changed_items_take_turns_with_those_never_synced(db: Database) -> None:
    files = Files(db, capacity=1)
    db.execute("INSERT INTO items (id) SELECT generate_series(101, 120)")
    files.mark(range(1, 21))
    files.schedule()
    assert [sum(key > 100 for key in files.sync.calls[at : at + 2]) for at in range(0, 40, 2)] == [1] * 20


def test_changed_items_go_before_a_bulk_resyncs_and_each_is_worked_once_more(db: Database) -> None:
    files = Files(db, capacity=1)
    files.mark(range(30))
    files.schedule()
    db.cli("registry", "resync", "items")
    db.cli("schedule")
    files.mark([17, 29, 40])
    files.schedule()
    assert set(files.sync.calls[30:33]) == {17, 29, 40}
    assert files.sync.counts == {**dict.fromkeys(range(30), 2), 40: 1}


def test_failures_back_off_with_jitter_up_to_an_hour(db: Database) -> None:
    files = Files(db)
    files.sync.answer = fail
    files.mark(range(20))
    for failures, longest in ((0, 5), (3, 40), (5000, 3600)):
        db.execute("UPDATE items SET retry_count = %s, retry_at = now()", [failures])
        began = db.value("SELECT now()")
        files.schedule()
        low, high = db.rows("SELECT min(retry_at) - %s, max(retry_at) - now() FROM items", [began])[0]
        assert longest * 0.75 <= low.total_seconds()
        assert high.total_seconds() <= longest
        assert db.value("SELECT count(DISTINCT retry_at) FROM items") > 15
    assert db.rows("SELECT state, retry_count, last_sync_failure FROM items WHERE id = 3") == [
        (3, 5001, "OSError: no room for 3")
    ]
    files.sync.answer = lambda _: None
    db.execute("UPDATE items SET retry_at = now() WHERE id = 3")
    files.mark(4)
    files.schedule()
    assert db.rows(
        "SELECT id, retry_count, retry_at, last_sync_failure FROM items WHERE state = 2 ORDER BY 1"
    ) == [
        (3, 0, None, None),
        (4, 0, None, None),
    ]


def test_an_overdue_item_fails_frees_its_slot_and_is_not_started_beside_itself(db: Database) -> None:
    files = Files(db, capacity=1, timeout="500ms")
    files.sync.hold(1)
    files.mark(1)
    with files.running():
        files.sync.wait_for(1)
        files.mark(2)
        files.sync.wait_for(2)
        assert files.column("last_sync_failure")[1] == "it timed out after 500ms"
        files.mark([1, 3])
        files.wait_until("state = 2 FROM items RIGHT JOIN (SELECT 3 AS id) wanted USING (id)")
        assert (files.sync.counts[1], files.column("state")[1]) == (1, 0)
        files.sync.release()
        files.wait_until_done()
    assert (files.sync.counts[1], files.sync.overlapped) == (2, [])


def test_schedule_does_not_wait_for_a_hung_item_beyond_its_timeout(db: Database) -> None:
    files = Files(db, capacity=2, timeout="500ms")
    files.sync.hold(0)
    files.mark(range(10))
    files.schedule()
    assert files.sync.running == [0]
    files.sync.release()
    assert files.column("state") == {0: 3, **dict.fromkeys(range(1, 10), 2)}


@pytest.mark.parametrize(
    ("option", "last"), [("sync_every", "last_synced_at"), ("verify_every", "verified_at")]
)
def test_items_that_ran_together_fall_due_apart_within_their_period(
    db: Database, option: str, last: str
) -> None:
    files = Files(db, verifies=True, **{option: "100h"})
    watched = files.sync if option == "sync_every" else files.verify
    files.mark(range(200))
    files.schedule()
    runs = []
    for hours in (80, 10, 10):
        db.execute(f"UPDATE items SET {last} = {last} - make_interval(hours => %s)", [hours])
        files.schedule()
        runs.append(len(watched.calls) - 200)
    assert runs[0] == 0
    assert 50 < runs[1] < 150
    assert watched.counts == dict.fromkeys(range(200), 2)


def test_schedule_goes_on_while_one_registry_marks_anothers_items(db: Database) -> None:
    files, thumbnails = Files(db, capacity=1), Files(db, table="thumbnails")
    files.sync.answer = thumbnails.mark
    thumbnails.sync.answer = lambda key: files.mark(key + 1) if key < 4 else None
    files.mark(0)
    assert schedule(db, files.registry, thumbnails.registry).returncode == 0
    assert thumbnails.sync.calls == [0, 1, 2, 3, 4]


def test_pause_all_starts_no_item_and_lets_a_running_one_end(db: Database) -> None:
    files = Files(db, capacity=1)
    files.sync.hold(1)
    files.mark(1)
    with files.running():
        files.sync.wait_for(1)
        files.mark(2)
        db.cli("pause", "--all")
        files.sync.release()
        files.wait_until("state = 2 FROM items WHERE id = 1")
    files.schedule()
    assert files.sync.calls == [1]
    db.cli("resume", "--all")
    files.schedule()
    assert files.sync.calls == [1, 2]


def test_status_counts_states_and_shows_failures(db: Database) -> None:
    files = Files(db, verifies=True)
    files.sync.answer = lambda key: fail(key) if key == 1 else None
    files.verify.answer = lambda key: fail(key) if key == 2 else True
    files.mark(range(5))
    files.schedule()
    files.mark([8, 9])
    status = json.loads(db.cli("registry", "status", "items", "--json").stdout)
    assert (status["items"], status["marks"]) == (5, 2)
    assert status["state"] == {"pending": 0, "started": 0, "synced": 4, "failed": 1}
    assert {word: n for word, n in status["verification_state"].items() if n} == {"succeeded": 3, "failed": 1}
    assert [(each["key"], each["step"], each["error"]) for each in status["failures"]] == [
        ("1", "sync", "OSError: no room for 1"),
        ("2", "verification", "OSError: no room for 2"),
    ]
    text = db.cli("registry", "status", "items").stdout
    assert "4 synced, 1 failed" in text
    assert "no room for 2" in text


@pytest.mark.parametrize(
    ("key_type", "keys"),
    [
        ("uuid", [uuid.UUID(int=0), uuid.UUID(int=2**128 - 1)]),
        ("text", ["", "NULL", " a b ", "it's", 'a"b\\c', "{x,y}", "ünï/😀.txt", "1", "01"]),
        ("bigint", [-(2**63), 0, 2**63 - 1]),
    ],
)
def test_keys_reach_the_functions_as_they_were_given(db: Database, key_type: str, keys: list[object]) -> None:
    db.execute('CREATE SCHEMA "Geo"')
    files = Files(db, verifies=True, table='"Geo"."My.Items"', key_type=key_type)
    files.mark(keys)
    files.schedule()
    assert files.sync.counts == files.verify.counts == dict.fromkeys(keys, 1)
    files.remove(keys[1:])
    files.schedule()
    assert files.column("verification_state") == {keys[0]: 2}


EVERYTHING = """
    CREATE TABLE files (id bigint PRIMARY KEY); INSERT INTO files SELECT generate_series(1, 50);
    CREATE TABLE events (id bigserial PRIMARY KEY, file_id bigint); INSERT INTO events (file_id) VALUES (51)"""


def test_a_granted_role_can_mark_and_run(db: Database) -> None:
    db.execute(EVERYTHING)
    files = Files(db, verifies=True, source="files.id")
    files.registry.follow("events", key="file_id")
    db.cli("install", "--grant", "other")
    db.execute(
        "GRANT SELECT ON files, events TO other; GRANT SELECT, INSERT, UPDATE, DELETE ON items TO other"
    )
    files.registry.mark(db.connect("other"), 52)
    db.url = db.url_for("other")
    files.schedule()
    assert files.verify.counts == dict.fromkeys(range(1, 53), 1)


def test_it_works_through_pgbouncer(db: Database, pgbouncer: Callable[..., Database]) -> None:
    db.execute(EVERYTHING)
    files = Files(pgbouncer(db, 2), verifies=True, source="files.id")
    files.registry.follow("events", key="file_id")
    files.mark(52)
    with files.running(), files.running():
        wait_until(lambda: len(files.verify.calls) >= 52, "every item")
    assert files.sync.counts == files.verify.counts == dict.fromkeys(range(1, 53), 1)
