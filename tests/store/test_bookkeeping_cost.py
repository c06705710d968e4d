"""What bgops's own queries cost the server."""

import pytest

from bgops.db.queries import query
from bgops.store import overview
from tests.support import counters
from tests.support.counters import enqueue

SLOT = "00000000-0000-0000-0000-000000000001"
BATCH = f"""
    CREATE FUNCTION batch(n int) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        ASSERT bgops.slot_state(1, 1, '{SLOT}') -> 'running';
        ASSERT bgops.move_cursor(1, 1, 1, '{SLOT}', ARRAY[(n - 1)::text], '{{5000}}', ARRAY[n::text], 0, 1);
        PERFORM bgops.count_written(1, 1, 1, 1, 1, '{{"t": [0, 1, 0]}}');
    END $$"""
# Like a runner, it also writes its lease and its pace now and then.
BATCHES = """
    DO $$ BEGIN
        FOR n IN {first}..{last} LOOP
            PERFORM batch(n);
            IF n % 50 = 0 THEN
                UPDATE bgops.slots SET expires_at = 'infinity';
                UPDATE bgops.control SET runner_seen_at = now();
                UPDATE bgops.background_operation_workers SET batch_size = n;
            END IF;
            COMMIT;
        END LOOP;
    END $$"""


def test_under_an_old_snapshot_the_pages_that_a_batch_reads_stay_about_flat(db):
    enqueue(db, counters.create(db))
    db.execute(f"""
        {BATCH}; SELECT bgops.set_status(1, 1);
        INSERT INTO bgops.slots (id, pool, runner, operation_id, expires_at)
        VALUES ('{SLOT}', 'operations', 'test', 1, 'infinity');
        UPDATE bgops.background_operation_jobs SET slot_id = '{SLOT}', cursor_key = '{{0}}'""")
    db.connect().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE bgops.control")
    runner = db.connect()

    def pages_after(first, last):
        runner.execute(BATCHES.format(first=first, last=last - 1))
        (plan,) = runner.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT batch({last})").fetchone()[
            0
        ]
        return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]

    early, late = pages_after(1, 10), pages_after(11, 2000)
    assert late <= early + 20


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("operations.report", {"id": 1}),
        ("overview.reports", {"ended": 20, "statuses": list(range(8)), "matches": overview.matches(None)}),
    ],
)
def test_list_and_show_are_too_cheap_for_the_jit_before_the_tables_are_analyzed(db, name, values):
    enqueue(db, counters.create(db, rows=1))
    (plan,) = db.value(f"EXPLAIN (FORMAT JSON) {query(name, **values)}")
    assert plan["Plan"]["Total Cost"] < float(db.value("SHOW jit_above_cost"))


def test_list_turns_the_jit_off_as_a_long_list_would_start_it(db):
    enqueue(db, counters.create(db, rows=1))
    db.execute("""
        ALTER VIEW bgops.operations RENAME TO real_operations;
        CREATE VIEW bgops.operations AS
        SELECT * FROM bgops.real_operations WHERE current_setting('jit') = 'off'""")
    assert "UPDATE t" in db.cli("list", "--json", env={"PGOPTIONS": "-c jit=on"}).stdout
