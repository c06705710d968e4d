"""The compare-and-set on a job's cursor, which is all that makes a batch run exactly once."""

import pytest

from tests.support import counters, wait_until
from tests.support.counters import ROWS, counts, enqueue, expire_leases, ok

SLOT, OTHER_SLOT = "00000000-0000-0000-0000-000000000001", "00000000-0000-0000-0000-000000000002"
JOB = "SELECT cursor_key, last_key, batches FROM bgops.background_operation_jobs"
ADVANCE = f"SELECT bgops.move_cursor(1, 1, 1, '{SLOT}', '{{100}}', '{{5000}}', '{{200}}', 0, 100)"

# The runner stops itself as soon as it has read the operation's state for a batch after its first. It has no
# transaction open at that point, so no timeout and no takeover can end one for it.
FREEZER = """
import os, signal, psycopg

execute, has_run_a_batch, has_frozen = psycopg.Cursor.execute, False, False

def execute_and_freeze(cursor, text, *args, **options):
    global has_run_a_batch, has_frozen
    result = execute(cursor, text, *args, **options)
    has_run_a_batch |= b"bgops.move_cursor(" in text
    if has_run_a_batch and not has_frozen and b"bgops.slot_state(" in text:
        has_frozen = True
        signal.raise_signal(signal.SIGSTOP)
    return result

psycopg.Cursor.execute = execute_and_freeze
"""


@pytest.fixture
def job_in_progress(db):
    enqueue(db, counters.create(db))
    db.execute(f"""
        SELECT bgops.set_status(1, 1);
        INSERT INTO bgops.slots (id, pool, runner, operation_id, expires_at)
        SELECT id::uuid, 'operations', 'test', 1, 'infinity' FROM unnest(ARRAY['{SLOT}', '{OTHER_SLOT}']) id;
        UPDATE bgops.background_operation_jobs SET slot_id = '{SLOT}', cursor_key = '{{100}}'""")


def frozen_before_its_second_batch(db):
    enqueue(db, counters.create(db), "--batch-size", 100)
    (db.folder / "freezer.py").write_text(FREEZER)
    runner = db.start("schedule", "--import", "freezer")
    runner.wait_until_frozen()
    assert counts(db) == {1: 100, 0: ROWS - 100}
    return runner


@pytest.mark.usefixtures("job_in_progress")
def test_the_cursor_moves_once_for_the_slot_that_holds_the_job(db):
    assert [db.value(ADVANCE), db.value(ADVANCE)] == [True, False]
    assert db.rows(JOB) == [(["200"], ["5000"], 1)]


@pytest.mark.usefixtures("job_in_progress")
@pytest.mark.parametrize(
    "change",
    [
        pytest.param("UPDATE bgops.background_operation_jobs SET cursor_key = '{150}'", id="cursor ahead"),
        pytest.param("UPDATE bgops.background_operation_jobs SET cursor_key = NULL", id="cursor behind"),
        pytest.param("UPDATE bgops.background_operation_jobs SET last_key = '{150}'", id="earlier end"),
        pytest.param("UPDATE bgops.background_operation_jobs SET last_key = '{9000}'", id="later end"),
        pytest.param(f"UPDATE bgops.background_operation_jobs SET slot_id = '{OTHER_SLOT}'", id="other slot"),
        pytest.param("UPDATE bgops.background_operation_jobs SET slot_id = NULL", id="no slot"),
        pytest.param(f"DELETE FROM bgops.slots WHERE id = '{SLOT}'", id="slot taken away"),
        pytest.param("UPDATE bgops.background_operation_jobs SET status = 4, error = ''", id="job failed"),
        pytest.param("SELECT bgops.pause(1)", id="operation paused"),
        pytest.param("UPDATE bgops.control SET paused_at = now()", id="database paused"),
    ],
)
def test_the_cursor_does_not_move_if_anything_differs_from_what_the_slot_saw(db, change):
    db.execute(change)
    before = db.rows(JOB)

    assert db.value(ADVANCE) is False
    assert db.rows(JOB) == before


def test_a_runner_frozen_just_before_a_batch_repeats_nothing_after_a_takeover(db):
    frozen = frozen_before_its_second_batch(db)
    expire_leases(db)
    with counters.row_locked(db):
        # The locked row keeps the successor from finishing, so the operation is running when the first wakes.
        ok(db, "tune", 1, "--sleep", "20ms")
        successor = db.start("finalize", 1)
        wait_until(lambda: counts(db)[1] > 200, "the successor to pass the frozen runner's batch")
        frozen.thaw()
        assert frozen.wait(30) == 0
    counters.hurry(db, 1)

    assert successor.wait(30) == 0
    assert counts(db) == {1: ROWS}


def test_a_runner_whose_last_batch_was_lost_in_a_failover_skips_no_rows(db):
    """Behind a pooler a runner's connection and slot both survive a failover, so only the cursor can tell."""
    frozen = frozen_before_its_second_batch(db)
    db.execute("UPDATE t SET n = 0; UPDATE bgops.background_operation_jobs SET cursor_key = NULL")

    frozen.thaw()

    assert frozen.wait(30) == 0
    assert counts(db) == {1: ROWS}


def test_a_runner_does_not_pass_the_end_of_a_job_that_was_split_while_it_was_frozen(db):
    frozen = frozen_before_its_second_batch(db)
    db.execute("""
        UPDATE bgops.background_operation_jobs SET last_key = '{150}';
        INSERT INTO bgops.background_operation_jobs (partition, operation_id, after_key, cursor_key, last_key)
        VALUES (1, 1, '{150}', '{150}', '{5000}')""")

    frozen.thaw()

    assert frozen.wait(30) == 0
    assert counts(db) == {1: ROWS}
