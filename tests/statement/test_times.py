"""`now()` and its kin have one value for a whole operation."""

import pytest

from tests.support import counters
from tests.support.counters import enqueue, ok
from tests.support.methods import METHODS
from tests.support.oracle import run_and_compare

SMALL = ("--batch-size", 5)


@pytest.fixture(autouse=True)
def _table(db):
    counters.create(db, rows=20)
    db.execute("ALTER TABLE t ADD at timestamptz, ADD day date DEFAULT '2020-01-01', ADD note text")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "value", ["now()", "CURRENT_TIMESTAMP(6)", "LOCALTIMESTAMP", "statement_timestamp()", "'now'"]
)
def test_an_assignment_writes_one_time(db, value, method):
    ok(db, "run", f"UPDATE t SET at = {value}", *SMALL, "--method", method)
    assert db.rows("SELECT count(DISTINCT at), now() - min(at) < '1 min' FROM t") == [(1, True)]


def test_other_forms_mean_what_they_mean_to_postgresql(db):
    run_and_compare(
        db,
        """UPDATE t SET day = 'tomorrow', note = concat(age(day), current_date, 'today', (SELECT now
        FROM (SELECT now()::date) q))
           WHERE day < 'today'::date AND age(xmin) >= 0 AND localtime(0) IS NOT NULL AND (SELECT true FROM now())""",
    )


def test_a_filter_has_the_time_of_queueing_and_an_assignment_that_of_the_first_batch(db):
    enqueue(db, "UPDATE t SET at = now() WHERE at IS NULL OR at < now()", *SMALL)
    db.execute("UPDATE t SET at = now() WHERE id = 20; ALTER TABLE t ADD unrelated int")
    ok(db, "schedule")
    assert db.rows("SELECT count(*) FROM t GROUP BY at ORDER BY at") == [(1,), (19,)]


def test_a_later_step_finds_the_time_that_an_earlier_one_wrote(db):
    ok(db, "run", "UPDATE t SET at = now() WHERE id > 5; DELETE FROM t WHERE at <= now()", *SMALL)
    assert db.value("SELECT count(*) FROM t") == 5


def test_clock_timestamp_is_each_rows_own(db):
    ok(db, "run", "UPDATE t SET at = clock_timestamp()", *SMALL)
    assert db.value("SELECT count(DISTINCT at) FROM t") >= 4
