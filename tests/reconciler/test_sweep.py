"""The sweep as an operation, on a database with no replica."""

import pytest

from tests.support import wait_until
from tests.support.reconciling import (
    AT_GATE,
    CLOSE_GATE,
    GATED,
    OPEN_GATE,
    declare,
    fill,
    reconcile,
    refreshes,
    rewritten,
    schedule,
    set_deadlock_timeout,
    sweep,
    versions,
    wrong_rows,
)

ORPHANS = {(-5, 1), (15, 1), (99999, 1)}
DRIFT = f"""
    INSERT INTO access (user_id, project_id) VALUES {", ".join(map(str, ORPHANS))};
    DELETE FROM access WHERE (user_id, project_id) = (10, 1);
    UPDATE access SET level = 50 WHERE (user_id, project_id) = (100, 2)"""


@pytest.mark.parametrize(
    "options", [[], ["--batch-size", 1], ["--batch-size", 2, "--parallel", 3], ["--rate", 1000]], ids=str
)
def test_a_sweep_mends_and_reports_drift_and_orphans_before_between_and_after_the_owners(db, options):
    fill(db, users=20)
    declare(db)
    db.execute(DRIFT)
    before = versions(db)
    report = sweep(db, *options)
    assert (report["status"], report["table"]) == ("finished", "access")
    assert (report["rows_examined"], report["rows_changed"]) == (20, 5)
    assert rewritten(before, db) == {*ORPHANS, (10, 1), (100, 2)}
    assert wrong_rows(db) == []
    assert sweep(db, *options)["rows_changed"] == 0


@pytest.mark.parametrize("left", ["false", "id = 50"])
def test_orphans_go_when_one_owner_is_left_or_none(db, left):
    fill(db)
    declare(db)
    db.execute(
        f"DELETE FROM users WHERE NOT ({left}); DELETE FROM members WHERE user_id NOT IN (TABLE users)"
    )
    assert sweep(db)["status"] == "finished"
    assert wrong_rows(db) == []


def test_owners_beyond_the_derived_columns_range_do_no_harm(db):
    fill(db)
    declare(db)
    db.execute(f"{DRIFT}; INSERT INTO users VALUES (1e10), (2e10)")
    assert sweep(db, "--batch-size", 1)["status"] == "finished"
    assert wrong_rows(db) == []


@pytest.mark.parametrize("damage", [DRIFT, "TRUNCATE access"], ids=["drifted", "empty"])
def test_with_no_owner_named_a_sweep_walks_the_table_itself(db, damage):
    fill(db)
    declare(db, sweep=None)
    db.execute(damage)
    assert sweep(db, "--batch-size", 3)["status"] == "finished"
    assert wrong_rows(db) == []


def test_an_owner_that_sorts_otherwise_than_the_table_leaves_no_gap(icu_db):
    icu_db.execute("""
        CREATE TABLE users (name text COLLATE "en-x-icu" PRIMARY KEY);
        CREATE TABLE access (name text COLLATE "C" PRIMARY KEY);
        INSERT INTO users SELECT unnest('{a,B,c,D,e,F}'::text[]);
        INSERT INTO access SELECT unnest('{A,b,C,d,Z,z}'::text[])""")
    declare(
        icu_db, "SELECT name FROM users WHERE :scope(name, name)", key="name", sweep={"name": "users.name"}
    )
    assert sweep(icu_db, "--batch-size", 1)["status"] == "finished"
    assert icu_db.value("SELECT string_agg(name, '' ORDER BY name) FROM access") == "BDFace"


def test_with_no_replica_it_warns_when_queued_and_once_in_a_runner(db):
    fill(db, users=20)
    declare(db)
    db.execute(DRIFT)
    assert (
        "compares on the primary" in db.cli("reconcile", "access", "--batch-size", 1, "--parallel", 3).stderr
    )
    (warning,) = [line for line in schedule(db) if line["level"] == "warning"]
    assert "compares on the primary" in warning["reason"]


def test_a_paused_sweep_resumes_from_its_cursor(db):
    fill(db)
    declare(db)
    db.execute("DELETE FROM access")
    paused = sweep(db, "--batch-size", 2, "--canary", 4)
    assert (paused["status"], paused["rows_examined"]) == ("paused", 2)
    assert db.cli("resume", paused["id"]).returncode == 0
    assert db.cli("finalize", paused["id"]).returncode == 0
    assert (db.show(paused["id"])["rows_examined"], wrong_rows(db)) == (10, [])


def test_what_a_sweep_finds_is_cut_into_parts_if_large_and_they_are_not_joined_again(db):
    set_deadlock_timeout(db, "4s")
    fill(db, users=2)
    declare(db)
    db.execute("INSERT INTO access SELECT id, generate_series(3, 5003) FROM users")
    operation = reconcile(db)
    assert refreshes(schedule(db)) == [0, 5001, 5001]
    assert db.show(operation)["status"] == "finished"


def test_a_long_sweep_has_what_it_found_mended_before_it_ends(db):
    fill(db)
    declare(db)
    db.execute("DELETE FROM access WHERE user_id = 10")
    operation = reconcile(db, "--batch-size", 1, "--sleep", "1m")
    db.start("schedule")
    wait_until(
        lambda: db.value("UPDATE bgops.marks SET created_at = now() - interval '1m' RETURNING true"), "a mark"
    )
    wait_until(lambda: not wrong_rows(db), "the refresh")
    assert db.show(operation)["status"] == "active"


def test_a_recurring_entry_sweeps(db):
    fill(db)
    declare(db, config='[recurring.nightly]\ncron = "0 3 * * *"\nreconcile = "access"\nbatch_size = 5')
    db.execute(DRIFT)
    schedule(db)
    db.execute("UPDATE bgops.recurring SET ticked_at = now() - interval '2 days'")
    schedule(db)
    report = db.show("nightly")
    assert (report["status"], report["batches"], wrong_rows(db)) == ("finished", 2, [])


def test_a_runner_without_the_module_leaves_a_sweep_queued(db):
    fill(db)
    declare(db)
    operation = reconcile(db)
    (db.folder / "bgops.toml").unlink()
    schedule(db)
    assert db.show(operation)["status"] == "queued"


@pytest.mark.parametrize("rows", [1, 10_001])
def test_a_revocation_of_any_size_goes_before_what_a_sweep_has_found(db, rows):
    fill(db)
    access, conn = declare(db), db.connect()
    # No runner can refresh while this is held, so the sweep's marks pile up.
    conn.execute("SELECT pg_advisory_lock(hashtextextended('bgops.reconciler:access', 0))")
    db.execute("UPDATE members SET level = 40")
    held = sweep(db, "--batch-size", 5)
    assert held["waiting_kind"] == "refreshes"
    conn.execute(f"SELECT pg_advisory_unlock_all(); INSERT INTO access SELECT -generate_series(1, {rows}), 7")
    access.mark(conn, {"project_id": 7})
    *revocation, found = refreshes(schedule(db))
    assert (sum(revocation), found) == (rows, 20)
    assert db.show(held["id"])["status"] == "finished"


def test_a_revocation_does_not_wait_for_a_sweeps_comparison(db):
    fill(db)
    read_only = "current_setting('transaction_read_only')::boolean"
    expected = GATED.replace("gate()", f"CASE WHEN {read_only} THEN gate() ELSE true END")
    access, conn = declare(db, expected), db.connect()
    conn.execute(CLOSE_GATE)
    reconcile(db)
    runner = db.start("schedule")
    wait_until(lambda: db.value(AT_GATE), "the sweep to compare")
    conn.execute("DELETE FROM members WHERE user_id = 10")
    access.mark(conn, {"user_id": 10})
    wait_until(lambda: not wrong_rows(db), "the revocation")
    assert db.value(AT_GATE) == 1
    conn.execute(OPEN_GATE)
    assert runner.wait(30) == 0
