"""Constraints and columns that are new in PostgreSQL 18."""

import pytest

from tests.support.oracle import run_and_compare
from tests.support.undoing import rows, run, undo

LEASES = """
CREATE TABLE owners (id int PRIMARY KEY); INSERT INTO owners VALUES (1);
CREATE TABLE leases (room int4range, term int4range, owner int REFERENCES owners ON DELETE CASCADE,
                     PRIMARY KEY (room, term WITHOUT OVERLAPS));
CREATE TABLE keys (id int PRIMARY KEY, owner int REFERENCES owners ON DELETE CASCADE);
CREATE TABLE stays (id int PRIMARY KEY, room int4range, term int4range,
                    CONSTRAINT leased FOREIGN KEY (room, PERIOD term) REFERENCES leases);
INSERT INTO leases VALUES ('[7,8)', '[1,50)', 1); INSERT INTO keys VALUES (1, 1), (2, 1);
INSERT INTO stays SELECT n, '[7,8)', int4range(n, n + 2) FROM generate_series(1, 6) n"""


@pytest.fixture(autouse=True)
def _needs_18(db):
    db.cluster.skip_before(18, "this")


def test_an_undo_finds_the_parent_of_a_period_key(db):
    db.execute(LEASES)
    before = rows(db, "stays")
    assert undo(db, run(db, "DELETE FROM stays WHERE id > 2")) == []
    assert rows(db, "stays") == before


def test_a_period_key_blocks_a_cascade_before_anything_is_deleted(db):
    db.execute(LEASES)
    result = db.cli("run", "DELETE FROM owners WHERE id = 1", "--cascade", "--batch-size", 1)
    assert (result.returncode, "leased" in result.stderr, len(rows(db, "keys"))) == (1, True, 2)


def test_a_not_null_that_is_not_valid_does_not_hide_a_row(db):
    db.execute("""
        CREATE TABLE visits (id int, site int) PARTITION BY LIST (site);
        CREATE TABLE visits1 PARTITION OF visits DEFAULT; CREATE UNIQUE INDEX ON visits1 (id);
        INSERT INTO visits VALUES (1, 1), (NULL, 1), (3, 1); ALTER TABLE visits ADD NOT NULL id NOT VALID""")
    run_and_compare(db, "DELETE FROM visits WHERE site = 1")


def test_a_virtual_column_that_raises_does_not_stop_an_undo(db):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 5);
                  ALTER TABLE t ADD share int GENERATED ALWAYS AS (100 / n) VIRTUAL""")
    operation = run(db, "DELETE FROM t WHERE id > 0")
    assert db.value("SELECT count(*) FROM t") == 0
    assert undo(db, operation) == []
    assert db.rows("SELECT id, n FROM t ORDER BY 1") == [(1, 0), (2, 5)]
