"""Following an event table, whose ids do not commit in order."""

import pytest

from tests.support import Database
from tests.support.registries import Files

EVENT = "INSERT INTO events (file_id) VALUES (%s)"
GAPS = "SELECT jsonb_array_length(gaps) FROM bgops.followed"


def following(db: Database, id_type: str = "bigserial", more: str = "") -> Files:
    db.execute(f"CREATE TABLE events (id {id_type} PRIMARY KEY, file_id bigint) {more}")
    files = Files(db)
    files.registry.follow("events", key="file_id")
    return files


def test_each_event_is_read_once_and_those_of_one_item_make_one_run(db: Database) -> None:
    files = following(db)
    db.execute("INSERT INTO events (file_id) VALUES (1), (2), (1), (NULL)")
    files.schedule()
    db.execute(EVENT, [2])
    files.schedule()
    assert files.sync.counts == {1: 1, 2: 2}


@pytest.mark.parametrize(
    ("id_type", "more"),
    [
        ("bigint GENERATED ALWAYS AS IDENTITY", ""),
        ("serial", "PARTITION BY RANGE (id); CREATE TABLE rest PARTITION OF events DEFAULT"),
    ],
)
def test_an_open_transaction_delays_no_later_event_and_its_own_is_not_missed(
    db: Database, id_type: str, more: str
) -> None:
    files, late = following(db, id_type, more), db.connect(autocommit=False)
    late.execute(EVENT, [1])
    db.execute(EVENT, [2])
    files.schedule()
    files.schedule()
    assert files.sync.calls == [2]
    late.commit()
    files.schedule()
    assert (files.sync.calls, db.value(GAPS)) == ([2, 1], 0)


def test_an_id_that_was_drawn_before_any_write_is_waited_for(db: Database) -> None:
    files, late = following(db), db.connect(autocommit=False)
    db.execute(EVENT, [1])
    drawn, xid = late.execute("SELECT nextval('events_id_seq'), pg_current_xact_id_if_assigned()").fetchone()
    assert xid is None
    db.execute(EVENT, [3])
    files.schedule()
    files.schedule()
    late.execute("INSERT INTO events VALUES (%s, 2)", [drawn])
    late.commit()
    files.schedule()
    assert files.sync.counts == {1: 1, 2: 1, 3: 1}


def test_a_gap_is_forgotten_after_a_rollback_whatever_else_is_open(db: Database) -> None:
    files, failing, bystander = following(db), db.connect(autocommit=False), db.connect(autocommit=False)
    bystander.execute("SELECT pg_current_xact_id(), count(*) FROM events")
    db.execute(EVENT, [1])
    files.schedule()
    failing.execute(EVENT, [2])
    db.execute(EVENT, [3])
    files.schedule()
    assert db.value(GAPS) == 1
    failing.rollback()
    files.schedule()
    assert (files.sync.calls, db.value(GAPS)) == ([1, 3], 0)


def test_a_late_commit_of_more_events_than_one_read_takes_is_read_whole(db: Database) -> None:
    files, late = following(db), db.connect(autocommit=False)
    late.execute(
        "INSERT INTO events SELECT nextval('events_id_seq'), n / 100 FROM generate_series(0, 11999) n"
    )
    db.execute(EVENT, [120])
    files.schedule()
    late.commit()
    files.schedule()
    assert (set(files.sync.calls), db.value(GAPS)) == (set(range(121)), 0)


def test_sparse_ids_are_followed_and_leave_no_gaps(db: Database) -> None:
    files = following(db)
    db.execute("INSERT INTO events SELECT n * 1000, n / 100 FROM generate_series(0, 11999) n")
    files.schedule()
    assert (set(files.sync.calls), db.value(GAPS)) == (set(range(120)), 0)


def test_two_runners_miss_nothing_among_transactions_that_commit_in_reverse(db: Database) -> None:
    files, writers = following(db), [db.connect(autocommit=False) for _ in range(4)]
    with files.running(), files.running():
        for key, writer in enumerate(writers):
            writer.execute(EVENT, [key])
        for key, writer in reversed(list(enumerate(writers))):
            writer.commit()
            files.sync.wait_for(key)
    assert files.sync.calls == [3, 2, 1, 0]
