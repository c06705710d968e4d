"""What the application writes while staged rows wait for their batch."""

import pytest

from tests.support import counters
from tests.support.counters import PATIENT, await_blocked_batch, counts, enqueue, field, ok
from tests.support.staging import staged_chunks

METHODS = ["range", "list", "snapshot"]
GROUPED = """
CREATE TABLE t (id text PRIMARY KEY, grp int, n int DEFAULT 0, note text);
INSERT INTO t SELECT 'k' || i, CASE WHEN i <= 200 THEN 1 ELSE 2 END FROM generate_series(1, 300) i; ANALYZE t"""
GROUP_SIZES = "UPDATE t SET n = n + (SELECT count(*) FROM t o WHERE o.grp = t.grp)"
KEYLESS = "CREATE TABLE t AS SELECT i AS id, 0 AS n FROM generate_series(1, 300) i"


def begin(db, *args):
    """Stages the rows and does the first ten."""
    assert db.cli("run", *args, "--canary", 10).returncode == 1
    assert field(db, 1, "status") == "paused"


def go_on(db):
    ok(db, "resume", 1)
    db.cli("finalize", 1)
    return db.show(1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("statement", "expected"),
    [("UPDATE t SET n = n + 1", {1: 299, 11: 1}), ("DELETE FROM t WHERE n = 0", {10: 1})],
    ids=["an increment", "a renewal"],
)
def test_a_write_that_a_batch_waits_for_survives(db, method, statement, expected):
    counters.create(db, rows=300)
    application = db.connect(autocommit=False)
    application.execute("UPDATE t SET n = n + 10 WHERE id = 150")
    runner = db.start("run", statement, "--method", method, *PATIENT)
    await_blocked_batch(db)
    application.commit()
    assert runner.wait(30) == 0, runner.stderr_text
    assert (counts(db), field(db, 1, "method"), staged_chunks(db)) == (expected, method, 0)


def test_a_row_whose_staged_value_is_stale_is_left_and_retry_evaluates_it_afresh(db):
    db.execute(GROUPED)
    begin(db, GROUP_SIZES)
    db.execute("UPDATE t SET grp = 1 WHERE id = 'k250'; UPDATE t SET note = 'x', n = 5 WHERE id = 'k251'")
    shown = go_on(db)
    assert (shown["status"], [row["key"] for row in shown["bad_rows"]]) == ("failed", [["k250"]])
    assert "id = k250" in shown["error"].replace("'", "")
    assert counts(db) == {200: 200, 100: 98, 105: 1, 0: 1}

    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert counts(db) == {200: 200, 100: 98, 105: 1, 201: 1}
    assert (db.show(1)["bad_rows"], db.show(1)["snapshot_at"]) == ([], shown["snapshot_at"])


def test_a_hold_also_applies_to_staging_changed_rows_again(db):
    db.execute(GROUPED)
    begin(db, GROUP_SIZES)
    db.execute("UPDATE t SET grp = 1 WHERE id = 'k250'")
    assert go_on(db)["status"] == "failed"
    ok(db, "tune", 1, "--hold-while", "true")
    ok(db, "retry", 1)
    db.start("schedule")
    counters.await_status(db, 1, "held")


def test_a_row_that_was_renewed_survives_a_delete_that_found_it_through_a_subquery(db):
    db.execute(GROUPED)
    begin(db, "DELETE FROM t WHERE id IN (SELECT id FROM t WHERE grp = 1 ORDER BY id LIMIT 500)")
    db.execute("UPDATE t SET grp = 2 WHERE id = 'k150'; DELETE FROM t WHERE id = 'k151'")
    assert [row["key"] for row in go_on(db)["bad_rows"]] == [["k150"]]
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert counts(db) == {0: 101}


def test_an_update_that_was_moved_to_a_snapshot_evaluates_changed_rows_again(db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, code int, n int DEFAULT 0);
        INSERT INTO t SELECT i, i FROM generate_series(1, 5000) i;
        CREATE TABLE src AS SELECT i AS code, 1 + i / 20000 AS n FROM generate_series(1, 30000) i; ANALYZE t, src""")
    begin(db, "UPDATE t SET n = t.n + s.n FROM src s WHERE s.code = t.code", "--batch-size", 100)
    assert field(db, 1, "method") == "snapshot"
    db.execute("""
        UPDATE t SET code = 25000 WHERE id = 4000;
        UPDATE t SET code = -1 WHERE id = 4001;
        UPDATE t SET n = 10 WHERE id = 4002""")
    assert go_on(db)["status"] == "finished"
    assert counts(db) == {1: 4997, 2: 1, 0: 1, 11: 1}


def test_retry_sees_a_correction_to_the_table_that_a_moved_update_reads(db):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, code int, n int DEFAULT 0 CHECK (n >= 0));
        INSERT INTO t SELECT i, i FROM generate_series(1, 5000) i;
        CREATE TABLE src AS SELECT i AS code, CASE i WHEN 40 THEN -1 ELSE 1 END AS n FROM generate_series(1, 30000) i;
        ANALYZE t, src""")
    db.cli(
        "run",
        "UPDATE t SET n = t.n + s.n FROM src s WHERE s.code = t.code",
        "--skip-errors",
        1,
        "--batch-size",
        100,
    )
    assert (field(db, 1, "method"), db.show(1)["bad_keys"]) == ("snapshot", [["40"]])
    db.execute("UPDATE src SET n = 2 WHERE code = 40")
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert counts(db) == {1: 4999, 2: 1}


def test_a_list_keeps_the_key_bounds_of_its_enqueue(db):
    enqueue(db, counters.create(db, rows=300, key="sparse"), "--method", "list")
    db.execute("INSERT INTO t VALUES (1, 0), (-1e15, 0), (1e15, 0)")
    ok(db, "finalize", 1)
    assert counts(db) == {1: 301, 0: 2}


@pytest.mark.parametrize("change", ["UPDATE t SET id = -id WHERE id > 290", "VACUUM FULL t"])
def test_a_table_with_no_key_is_listed_again_when_rows_have_moved(db, change):
    db.execute(KEYLESS)
    begin(db, "DELETE FROM t WHERE id % 2 = 0")
    db.execute(change)
    assert go_on(db)["status"] == "finished"
    assert db.rows("SELECT count(*), count(*) FILTER (WHERE id % 2 = 0) FROM t") == [(150, 0)]


def test_a_snapshot_with_no_key_fails_at_a_moved_row_and_is_never_taken_again(db):
    db.execute(KEYLESS)
    begin(db, "UPDATE t SET n = n + 1", "--method", "snapshot")
    db.execute("UPDATE t SET id = -id WHERE id = 200")
    assert "1 row changed after being staged" in go_on(db)["error"]
    ok(db, "retry", 1)
    assert db.cli("finalize", 1).returncode == 1
    assert "cannot be found again" in db.show(1)["error"]
    assert counts(db) == {1: 299, 0: 1}


def test_after_vacuum_full_a_snapshot_with_no_key_does_not_take_other_rows_for_its_own(db):
    db.execute(f"{KEYLESS}; INSERT INTO t SELECT * FROM t WHERE id <= 100; CREATE INDEX ON t (id)")
    begin(db, "DELETE FROM t a USING t b WHERE a.id = b.id AND a.ctid < b.ctid")
    before = counts(db)
    db.execute("VACUUM FULL t")
    assert (go_on(db)["status"], counts(db)) == ("failed", before)
