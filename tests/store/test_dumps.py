"""Copies that pg_dump makes of only a part of a database."""

import pytest

from tests.store.test_partitions import partitions, upkeep_after
from tests.support import counters, dumps
from tests.support.counters import counts, enqueue, ok, statuses


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_install_repairs_a_copy_of_only_the_schema(old_db, bare_db, is_upgraded):
    source = old_db
    if is_upgraded:
        ok(source, "install")
    statement = counters.create(source, rows=5)
    dumps.restore(source, bare_db, "--schema-only")
    refused = bare_db.cli("run", statement)
    assert refused.returncode == 2
    assert "bgops install" in refused.stderr
    ok(bare_db, "install")
    bare_db.execute("INSERT INTO t VALUES (1, 0)")
    ok(bare_db, "run", statement)
    assert counts(bare_db) == {1: 1}


def test_a_copy_of_only_the_schema_goes_on_from_its_partitions(db, bare_db):
    ok(db, "run", counters.create(db, rows=5))
    upkeep_after(db, 15)
    ok(db, "run", "UPDATE t SET n = 5")
    assert upkeep_after(db, 15) == [2, 3]
    dumps.restore(db, bare_db, "--schema-only")
    ok(bare_db, "install")
    assert partitions(bare_db) == [2, 3]
    assert upkeep_after(bare_db, 15) == [3]


def test_a_dump_can_leave_out_the_tables_of_operations_that_have_ended(db, bare_db):
    ok(db, "run", counters.create(db, "gone_walked", 5))
    counters.create(db, "gone_written", 0)
    kept = counters.create(db, rows=5)
    ok(db, "cancel", enqueue(db, "INSERT INTO gone_written SELECT * FROM t WHERE :batch", "--table", "t"))
    enqueue(db, kept)
    dumps.restore(db, bare_db, "-T", "gone_*")
    ok(bare_db, "schedule")
    assert statuses(bare_db) == ["finished", "cancelled", "finished"]


def test_that_also_holds_for_operations_that_ended_before_the_upgrade(old, old_db, bare_db):
    old.ok(old_db, "run", counters.create(old_db, rows=5))
    ok(old_db, "install")
    dumps.restore(old_db, bare_db, "-T", "t")
    assert statuses(bare_db) == ["finished"]


def test_a_dump_cannot_leave_out_a_table_with_unfinished_work(db, bare_db):
    """The manual gives this as a limit."""
    enqueue(db, counters.create(db, rows=5))
    with pytest.raises(AssertionError, match=r'relation "public\.t" does not exist'):
        dumps.restore(db, bare_db, "-T", "t")


def test_a_dump_can_leave_out_the_rows_of_a_table_with_unfinished_work(db, bare_db):
    enqueue(db, counters.create(db, rows=5))
    dumps.restore(db, bare_db, "--exclude-table-data", "t")
    assert statuses(bare_db) == ["queued"]
