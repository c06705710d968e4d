"""What keeps a batch's bookkeeping cheap must not make it wrong."""

import statistics

import pytest

from bgops.batches.splitting import batches_in_job
from tests.support import counters
from tests.support.counters import counts, enqueue, ok

SLOT = "00000000-0000-0000-0000-000000000001"

SCANS = """
SELECT sum(seq_scan) FROM pg_stat_xact_user_tables
WHERE schemaname = 'bgops' AND relname LIKE 'background_operation%'"""


def first_batch(conn, operation):
    """Does the bookkeeping of an operation's first batch, and returns whether it was let in."""
    conn.execute("DELETE FROM bgops.slots")
    conn.execute(f"""
        INSERT INTO bgops.slots (id, pool, runner, operation_id, expires_at)
        VALUES ('{SLOT}', 'operations', 'test', {operation}, now());
        SELECT bgops.set_status({operation}, 1)""")
    partition, job, last = conn.execute(
        f"UPDATE bgops.background_operation_jobs SET slot_id = '{SLOT}' WHERE operation_id = {operation}"
        " RETURNING partition, id, last_key::text"
    ).fetchone()
    with conn.transaction():
        (before,) = conn.execute(SCANS).fetchone()
        seen, has_moved, _ = conn.execute(
            f"SELECT bgops.slot_state({partition}, {operation}, '{SLOT}'),"
            f" bgops.move_cursor({partition}, {operation}, {job}, '{SLOT}', NULL, '{last}', '{{5}}', 0, 5),"
            f" bgops.count_written({partition}, {operation}, {job}, 3, 3, '{{\"t\": [0, 3, 0]}}')"
        ).fetchone()
        assert conn.execute(SCANS).fetchone() == (before,)
    return seen["running"] and has_moved


def test_kept_plans_use_indexes_on_tiny_tables_and_find_a_new_partition(db):
    conn = db.connect()
    first = enqueue(db, counters.create(db, "a", rows=10))
    db.execute("ANALYZE")
    assert first_batch(conn, first)

    db.execute("UPDATE bgops.partitions SET opened_at = now() - interval '15 days'")
    assert db.value("SELECT bgops.open_partition()") == 2
    second = enqueue(db, counters.create(db, "b", rows=10))
    assert first_batch(conn, second)
    assert db.rows("SELECT rows_examined, rows_changed FROM bgops.operations") == [(5, 3)] * 2


def test_deferred_triggers_count_in_full_toward_the_batch_time(db):
    work = counters.create(db, rows=300)
    db.execute("""
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.004); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER slow AFTER UPDATE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle()""")
    ok(db, "run", work, "--batch-timeout", "20s")
    assert counts(db) == {1: 300}
    sizes = [size for (size,) in db.rows("SELECT count(*) FROM t GROUP BY xmin::text")]
    assert statistics.median(sizes) < 50


@pytest.mark.parametrize(("left", "batches"), [(10_000, 64), (40, 10), (3, 1), (0, 8), (-5, 8)])
def test_jobs_are_short_near_the_end_and_where_the_estimate_has_run_out(left, batches):
    assert batches_in_job(64, left, slots=2) == batches


def test_a_job_is_kept_short_where_its_end_is_slow_to_find(db):
    work = counters.create(db, rows=200)
    db.execute("""
        CREATE FUNCTION dawdle(id bigint) RETURNS boolean LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.03) WHERE id BETWEEN 14 AND 34; RETURN true; END';
        ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY slow ON t USING (dawdle(id))""")
    counters.configure(db, capacity=1)
    operation = enqueue(
        db, work, "--allow", "row-security", "--parallel", 2, "--batch-size", 1, "--batch-timeout", "20s"
    )
    db.execute("UPDATE bgops.background_operation_workers SET estimated_rows = 200")
    ok(db, "finalize", operation)
    assert counts(db) == {1: 200}
    jobs = db.rows("SELECT rows_examined FROM bgops.background_operation_jobs ORDER BY id LIMIT 7")
    assert [rows for (rows,) in jobs] == [1, 2, 4, 8, 8, 8, 8]
