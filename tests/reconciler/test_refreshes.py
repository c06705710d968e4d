"""Marks and refreshes: few of them, writing only what differs, and never an older answer."""

import datetime
import uuid

import pytest
import sqlalchemy as sa

from tests.support import wait_until
from tests.support.reconciling import (
    AT_GATE,
    CLOSE_GATE,
    EXPECTED,
    GATED,
    OPEN_GATE,
    declare,
    fill,
    refreshes,
    rewritten,
    schedule,
    set_deadlock_timeout,
    versions,
    wrong_rows,
)

MARKS = "SELECT count(*) FROM bgops.marks"


def test_one_event_is_one_refresh_whatever_the_number_of_members(db):
    fill(db, users=500)
    db.execute("INSERT INTO members SELECT id, 7, 10 FROM users")
    declare(db).mark(db.connect(), {"project_id": 7})
    assert refreshes(schedule(db)) == [500]
    assert wrong_rows(db) == []
    assert db.rows("TABLE bgops.reconcilers") == [("access", 1, 500)]


def test_repeated_marks_and_marks_of_one_column_coalesce(db):
    fill(db)
    access, conn = declare(db), db.connect()
    db.execute("UPDATE members SET level = 40")
    for spelling in [10, "10", " 010"] * 80:
        access.mark(conn, {"user_id": spelling, "project_id": 1})
    for users in (20, [30, 40], 20):
        access.mark(conn, {"user_id": users})
    assert refreshes(schedule(db)) == [1, 6]
    assert db.value(MARKS) == 0


def test_only_the_difference_inside_the_scope_is_written_and_nulls_compare_properly(db):
    fill(db)
    db.execute("""
        UPDATE members SET level = NULL WHERE user_id IN (10, 20);
        UPDATE access SET level = NULL WHERE user_id IN (20, 30);
        UPDATE members SET level = 50 WHERE user_id = 40;
        DELETE FROM members WHERE user_id = 50;
        DELETE FROM access WHERE user_id = 60""")
    before = versions(db)
    declare(db).mark(db.connect(), {"project_id": 1})
    assert refreshes(schedule(db)) == [5]
    assert rewritten(before, db) == {(user, 1) for user in (10, 30, 40, 50, 60)}
    assert {project for _, project, _ in wrong_rows(db)} == {2}


def test_a_mark_commits_and_rolls_back_with_its_caller_and_a_late_commit_is_not_lost(db):
    fill(db)
    access, late, undone = declare(db), db.connect(autocommit=False), db.connect(autocommit=False)
    db.execute("DELETE FROM members WHERE user_id = 20")
    access.mark(undone, {"user_id": 20})
    undone.rollback()
    late.execute("DELETE FROM members WHERE user_id = 10")
    access.mark(late, {"user_id": 10})
    access.mark(db.connect(), {"user_id": 10})
    assert refreshes(schedule(db)) == [0]
    late.commit()
    assert refreshes(schedule(db)) == [2]


def test_a_mark_needs_no_rights_on_the_tables_and_waits_for_no_lock_on_them(db):
    fill(db)
    assert db.cli("install", "--grant", "other").returncode == 0
    db.execute("DELETE FROM members WHERE user_id = 10")
    locker, conn = db.connect(autocommit=False), db.connect("other")
    locker.execute("LOCK access, members")
    conn.execute("SET lock_timeout = '5s'")
    declare(db).mark(conn, {"user_id": 10})
    locker.rollback()
    assert refreshes(schedule(db)) == [2]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_mark_goes_through_sqlalchemy(db, driver):
    fill(db)
    engine = sa.create_engine(db.url.replace(":", f"+{driver}:", 1), poolclass=sa.NullPool)
    with engine.begin() as conn:
        conn.execute(sa.text("DELETE FROM members"))
        declare(db).mark(conn, {"user_id": [10, 20]})
    assert refreshes(schedule(db)) == [4]


def test_values_are_compared_as_their_columns_store_them(db):
    db.execute("""
        CREATE TABLE source AS SELECT 1 AS id, 1 / 3.0 AS third;
        CREATE TABLE derived (id int PRIMARY KEY, price numeric(5, 2), prices numeric(5, 2)[], ratio real,
                              at timestamp(0), doc json, place point, code char(4), note text DEFAULT 'own')""")
    expected = """
        SELECT id, third AS price, ARRAY[third] AS prices, third AS ratio, '2024-03-04 05:06:07.8'::timestamp AS at,
               json_build_object('50%', third) AS doc, point(third, 1) AS place, 'ab' AS code
        FROM source -- a closing comment"""
    derived, conn = declare(db, expected, table="derived", key="id", sweep=None), db.connect()
    for change, written in [("1 / 3.0", 1), ("1 / 3.0", 0), ("2 / 3.0", 1)]:
        db.execute(f"UPDATE source SET third = {change}")
        derived.mark(conn, {"id": 1})
        assert refreshes(schedule(db)) == [written]
    assert db.rows("SELECT price::text, prices::text, note FROM derived") == [("0.67", "{0.67}", "own")]


@pytest.mark.parametrize(
    ("kind", "given", "value"),
    [
        ("text", r"""$$it's "a", \ {b}$$""", r"""it's "a", \ {b}"""),
        ("uuid", f"'{uuid.UUID(int=7)}'::uuid", uuid.UUID(int=7)),
        ("bytea", r"'\x00ff'::bytea", b"\x00\xff"),
        ("date", "'2024-03-04 10:00'::timestamp", datetime.date(2024, 3, 4)),
    ],
)
def test_a_key_of_any_type_is_found_as_it_is_stored(db, kind, given, value):
    db.execute(f'CREATE TABLE "Odd" ("Its key" {kind} PRIMARY KEY)')
    conn = db.connect()
    conn.execute("SET DateStyle = 'SQL, DMY'")
    odd = declare(db, f'SELECT {given} AS "Its key"', table='"Odd"', key="Its key", sweep=None)
    odd.mark(conn, {"Its key": value})
    assert refreshes(schedule(db)) == [1]
    assert db.rows('TABLE "Odd"') == [(value,)]


def test_a_very_large_scope_is_written_in_batches(db):
    set_deadlock_timeout(db, "4s")
    fill(db)
    # One user's rows are too many as well, so that part is cut again, by the other column.
    db.execute("""
        INSERT INTO members SELECT 10, generate_series(3, 10100), 10;
        INSERT INTO members SELECT generate_series(1000, 11100), 1, 10""")
    declare(db).mark(db.connect(), {})
    written = refreshes(schedule(db))
    assert (sum(written), max(written)) == (10098 + 10101, 10000)
    assert db.value("SELECT max(n) FROM (SELECT count(*) AS n FROM access GROUP BY xmin::text) each") == 10000
    assert wrong_rows(db) == []


def test_a_slow_refresh_cannot_restore_what_an_overlapping_one_revokes(db):
    fill(db)
    access, conn = declare(db, GATED), db.connect()
    conn.execute(f"{CLOSE_GATE}; INSERT INTO members VALUES (10, 7, 50)")
    access.mark(conn, {"project_id": 7})
    slow = db.start("schedule")
    wait_until(lambda: db.value(AT_GATE), "the grant to be read")

    # A second runner, which nothing would slow down.
    declare(db, EXPECTED)
    conn.execute("DELETE FROM members WHERE project_id = 7")
    access.mark(conn, {"user_id": 10})
    assert refreshes(schedule(db)) == []

    conn.execute(OPEN_GATE)
    assert slow.wait(30) == 0
    assert db.rows("SELECT refreshes, rows_written FROM bgops.reconcilers") == [(2, 2)]
    assert wrong_rows(db) == []


def test_a_runner_that_is_killed_in_a_refresh_loses_no_mark(db):
    fill(db)
    access, conn = declare(db, GATED), db.connect()
    conn.execute(f"{CLOSE_GATE}; DELETE FROM members WHERE user_id = 10")
    access.mark(conn, {"user_id": 10})
    doomed = db.start("schedule")
    wait_until(lambda: db.value(AT_GATE), "the refresh to begin")
    doomed.close()
    conn.execute(OPEN_GATE)
    wait_until(lambda: refreshes(schedule(db)) == [2], "another runner to do the refresh")


def test_a_revocation_waits_for_no_slot_and_no_hold(db):
    fill(db)
    access = declare(db, config='capacity = 1\nhold_while = "SELECT true"')
    backfill = ["UPDATE members SET level = 30", "--key", "user_id", "--batch-size", 1, "--sleep", "1m"]
    db.execute("ALTER TABLE members ALTER user_id SET NOT NULL")
    assert db.cli("enqueue", *backfill, "--hold-while", "off").returncode == 0
    db.start("schedule", "--loop")
    wait_until(lambda: db.show(1)["batches"], "the backfill to take the only slot")
    db.execute("DELETE FROM members WHERE user_id = 50")
    access.mark(db.connect(), {"user_id": 50})
    wait_until(lambda: not wrong_rows(db), "the revocation")
    assert (db.show(1)["status"], db.show(1)["batches"]) == ("active", 1)


def test_a_refresh_gives_way_to_a_row_lock_holds_up_no_other_and_follows_soon_after(db):
    fill(db)
    access, conn, locker = declare(db), db.connect(), db.connect(autocommit=False)
    db.execute("DELETE FROM members WHERE user_id IN (10, 20)")
    locker.execute("SELECT FROM access WHERE (user_id, project_id) = (10, 2) FOR UPDATE")
    access.mark(conn, {"user_id": 10})
    access.mark(conn, {"user_id": 20})
    runner = db.start("schedule")
    wait_until(lambda: {row[0] for row in wrong_rows(db)} == {10}, "the other user's refresh")
    locker.execute("SELECT FROM access WHERE user_id = 10 FOR UPDATE")
    locker.rollback()
    assert runner.wait(30) == 0
    assert wrong_rows(db) == []


def test_a_live_runner_follows_a_change_of_a_columns_type(db):
    fill(db)
    access, conn = declare(db, EXPECTED.replace("max(level)", "max(level) + 0.25")), db.connect()
    db.start("schedule", "--loop")
    for change, level in [("", 30), ("ALTER TABLE access ALTER level TYPE numeric", 30.25)]:
        conn.execute(change)
        access.mark(conn, {"user_id": 10})
        wait_until(lambda: not db.value(MARKS), "the refresh")
        assert db.rows("SELECT DISTINCT level FROM access WHERE user_id = 10") == [(level,)]


def test_pause_all_keeps_the_marks_until_resume_all(db):
    fill(db)
    db.execute("DELETE FROM members WHERE user_id = 10")
    declare(db).mark(db.connect(), {"user_id": 10})
    for command, written in [("pause", []), ("resume", [2])]:
        assert db.cli(command, "--all").returncode == 0
        assert refreshes(schedule(db)) == written


def test_scope_limits_what_a_recursive_query_reads(db):
    fill(db)
    db.execute("CREATE SEQUENCE visits")
    expected = """
        WITH RECURSIVE reach AS (
            SELECT user_id, project_id, level FROM members m -- :scope(in a comment)
            WHERE :scope(user_id, (m.user_id + 0)) AND ':scope(in, text)' <> ''
            UNION ALL
            SELECT user_id, project_id + 2, level FROM reach
            WHERE CASE WHEN project_id < 3 THEN nextval('visits') > 0 END)
        SELECT * FROM reach;"""
    access, conn = declare(db, expected), db.connect()
    for scope, written, visits in [({"user_id": 10}, 2, 2), ({"project_id": 3}, 9, 22)]:
        access.mark(conn, scope)
        assert refreshes(schedule(db)) == [written]
        assert db.value("SELECT last_value FROM visits") == visits
