"""`verify` and the deploy gate are not clean while an older transaction may still commit a matching row."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import bgops
from bgops.api import gate
from tests.alembic.test_migrations import backfill
from tests.support import counters, wait_until
from tests.support.counters import ok

IS_VERIFIED = "SELECT verified_at IS NOT NULL FROM bgops.identities"
PARTITIONED = """
    CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE part PARTITION OF t DEFAULT;
    INSERT INTO t SELECT generate_series(1, 5), 0"""


@pytest.mark.parametrize(("table", "ending", "code"), [("t", "ROLLBACK", 0), ("part", "COMMIT", 1)])
def test_verify_waits_for_an_older_writer_and_not_for_a_newer_one(db, table, ending, code):
    db.execute(PARTITIONED)
    ok(db, "run", "UPDATE t SET n = 1 WHERE n = 0")
    older, newer = db.connect(), db.connect()
    older.execute(f"BEGIN; INSERT INTO {table} VALUES (6, 0)")
    verify = db.start("verify", 1)
    wait_until(
        lambda: f"process {older.info.backend_pid} has written" in verify.stderr_text, "verify to wait"
    )
    newer.execute("BEGIN; INSERT INTO t VALUES (7, 1)")
    older.execute(ending)
    assert verify.wait(30) == code
    assert db.value(IS_VERIFIED) == (code == 0)


def test_verify_does_not_wait_for_a_reader_or_for_a_writer_of_another_table(db):
    db.execute(PARTITIONED)
    ok(db, "run", "UPDATE t SET n = 1 WHERE n = 0")
    counters.create(db, "other", 1)
    db.connect().execute("BEGIN; TABLE t; UPDATE other SET n = 1")
    assert db.bgops("verify", 1, timeout=30).returncode == 0


def test_the_gate_gives_up_on_an_older_writer_and_finds_its_row_later(db, monkeypatch):
    alembic = backfill(db)
    alembic("upgrade", "r2")
    ok(db, "finalize", "fill")
    writer = db.connect()
    writer.execute("BEGIN; INSERT INTO t VALUES (99, NULL)")
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(gate, "_STALL", 0.05)
        upgrade = pool.submit(alembic, "upgrade", "head")
        try:
            error = upgrade.exception(20)
        finally:
            writer.execute("COMMIT")
    assert f"process {writer.info.backend_pid} has written" in str(error)
    with pytest.raises(bgops.NotFinished, match="still matches 1 row"):
        alembic("upgrade", "head")


@pytest.mark.parametrize(("negation", "warns"), [("", True), ("NOT", False)])
def test_a_clean_result_that_depends_on_another_table_gets_a_warning(db, negation, warns):
    counters.create(db, rows=5)
    counters.create(db, "parents", 2)
    ok(db, "run", f"DELETE FROM t WHERE {negation} EXISTS (SELECT FROM parents WHERE parents.id = t.id)")
    result = db.cli("verify", 1)
    assert (result.returncode, "looks for rows in parents" in result.stderr) == (0, warns)
