"""Staging is one long statement, which must neither outlive its runner nor start again for ever."""

import time

import pytest

from tests.support import Proxy, counters, wait_until

SLOW = "UPDATE t SET n = 1 WHERE is_wanted(id)"
SLEEPING = (
    "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
)


def enqueue(db, seconds):
    counters.create(db, rows=100)
    db.execute(f"""CREATE FUNCTION is_wanted(bigint) RETURNS boolean STABLE LANGUAGE plpgsql
                   AS 'BEGIN PERFORM pg_sleep({seconds / 100}); RETURN $1 = 7; END'""")
    counters.ok(db, "enqueue", SLOW, "--method", "list")


def test_it_ends_when_its_runner_is_killed(db):
    enqueue(db, 600)
    runner = db.start("finalize", 1)
    wait_until(lambda: db.value(SLEEPING), "staging")
    runner.kill()
    wait_until(lambda: not db.value(SLEEPING), "the statement to end")


def test_it_outlasts_a_transaction_timeout(db):
    db.cluster.skip_before(17, "transaction_timeout")
    enqueue(db, 1.5)
    db.execute(f"ALTER DATABASE {db.name} SET transaction_timeout = '1s'")
    assert db.bgops("finalize", 1, timeout=20).returncode == 0


@pytest.mark.parametrize(("earlier_cuts", "status"), [(0, "held"), (2, "failed")])
def test_it_fails_and_names_the_cause_if_it_keeps_being_cut(db, earlier_cuts, status):
    enqueue(db, 600)
    db.execute(f"UPDATE bgops.steps SET progress = jsonb_build_object('cuts', {earlier_cuts})")
    with Proxy(db.port) as proxy:
        db.via(proxy.port).start("finalize", 1)
        wait_until(lambda: db.value(SLEEPING), "staging")
        time.sleep(1)
        proxy.cut()
        wait_until(lambda: db.show(1)["status"] == status, status)
    assert ("query_timeout" in (db.show(1)["error"] or "")) == (status == "failed")
