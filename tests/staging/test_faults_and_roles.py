"""Staged operations under the faults, controls and roles that any operation meets."""

import pytest

from tests.support import counters, dumps, wait_until
from tests.support.counters import await_batch, await_status, counts, enqueue, field, ok
from tests.support.staging import AT_THE_GATE, GATE, await_staging, create_gate, gate_closed, staged_chunks

both_methods = pytest.mark.parametrize("method", ["list", "snapshot"])


def gated(db, *options, method="list"):
    create_gate(db)
    return enqueue(db, f"{counters.create(db, rows=1500)} WHERE {GATE}", "--method", method, *options)


def await_no_staging(db):
    wait_until(lambda: not db.value(AT_THE_GATE) and not counters.slots(db), "staging to be given up")


@both_methods
def test_each_row_is_done_once_across_kills_during_staging_and_during_batches(db, method):
    gated(db, *counters.SLOW, method=method)
    with gate_closed(db):
        runner = db.start("finalize", 1)
        orphan = await_staging(db)
        assert db.show(1)["waiting_kind"] == "staging"
        runner.close()
        counters.expire_leases(db)
        runner = db.start("finalize", 1)
        wait_until(lambda: db.value(AT_THE_GATE) not in (None, orphan), "another runner to stage")
    await_batch(db, 1)
    runner.close()
    taken_at = field(db, 1, "snapshot_at")
    counters.expire_leases(db)
    counters.hurry(db, 1)
    ok(db, "finalize", 1)
    assert (counts(db), field(db, 1, "rows_examined")) == ({1: 1500}, 1500)
    assert (field(db, 1, "snapshot_at"), staged_chunks(db)) == (taken_at, 0)


@pytest.mark.parametrize(("target", "status"), [(1, "paused"), ("--all", "queued")])
def test_pause_ends_staging_and_it_starts_again_on_resume(db, target, status):
    gated(db)
    with gate_closed(db):
        db.start("schedule", "--loop")
        await_staging(db)
        ok(db, "pause", target)
        await_no_staging(db)
    assert (field(db, 1, "status"), staged_chunks(db)) == (status, 0)
    ok(db, "resume", target)
    ok(db, "finalize", 1)
    assert counts(db) == {1: 1500}


def test_a_hold_keeps_staging_from_starting(db):
    gated(db, "--hold-while", "true")
    ok(db, "schedule")
    assert (field(db, 1, "waiting_kind"), staged_chunks(db)) == ("hold_while", 0)


@pytest.mark.parametrize("is_pooled", [False, True], ids=["direct", "PgBouncer"])
def test_staging_gives_way_to_ddl_that_waits_behind_it(db, pgbouncer, is_pooled):
    gated(db)
    with gate_closed(db):
        (pgbouncer(db) if is_pooled else db).start("schedule")
        await_staging(db)
        db.execute("SET lock_timeout = '10s'; ALTER TABLE t ADD extra int")
        await_status(db, 1, "held")
        assert "needed a table's lock" in db.show(1)["waiting_for"]
    ok(db, "resume", 1)
    ok(db, "finalize", 1)
    assert counts(db) == {1: 1500}


def test_staging_locks_no_row_and_does_not_keep_old_partitions_from_being_dropped(db):
    gated(db)
    with gate_closed(db):
        db.start("finalize", 1)
        backend = await_staging(db)
        db.execute("SELECT FROM t FOR UPDATE NOWAIT")
        locked = db.rows("SELECT relation::regclass::text FROM pg_locks WHERE pid = %s", [backend])
    assert [name for (name,) in locked if "background_operation" in (name or "")] == []


def test_staging_that_outlasts_its_runner_holds_and_names_a_way_out(db):
    gated(db)
    with gate_closed(db):
        db.ok("schedule", "--for", "1s")
    shown = db.show(1)
    assert (shown["status"], shown["waiting_kind"], staged_chunks(db)) == ("held", "staging", 0)
    assert "--loop" in shown["waiting_for"]


def test_a_slot_that_finds_another_staging_leaves_without_holding_the_operation(db):
    gated(db)
    with db.connect(autocommit=False) as other_slot:
        other_slot.execute("SELECT pg_advisory_xact_lock(hashtextextended('bgops.staging 1', 0))")
        runner = db.start("finalize", 1)
        changes = "SELECT status FROM bgops.operations WHERE started_at IS NOT NULL AND status <> 'active'"
        wait_until(lambda: "back" in runner.stderr_text or db.value(changes), "the slot to be given up")
        assert field(db, 1, "status") != "held"
    assert (runner.wait(30), counts(db)) == (0, {1: 1500})


@both_methods
def test_a_canary_progress_parallel_slots_and_verify_work_through_pgbouncer(db, pgbouncer, method):
    pooled = pgbouncer(db)
    work = counters.create(db, rows=2400, key="composite") + " WHERE n = 0 AND tenant < 7"
    db.execute("UPDATE t SET n = 5 WHERE ctid IN (SELECT ctid FROM t LIMIT 400)")
    counters.record_batches(db, "t", seconds=0.05)
    pooled.cli("run", work, "--method", method, "--canary", 500, "--parallel", 3, "--batch-size", 125)
    assert (db.show(1)["progress"], counts(db)) == (0.25, {5: 400, 1: 500, 0: 1500})
    assert pooled.cli("verify", 1).returncode == 1
    # The work must last until a second slot has connected, and yielding would make the slots take turns.
    ok(db, "tune", 1, "--batch-size", 1, "--yielding", "off")
    ok(db, "resume", 1)
    runner = pooled.start("finalize", 1)
    wait_until(lambda: counters.most_batches_at_once(db) > 1, "two batches at once")
    counters.hurry(db, 1)
    assert (runner.wait(30), counts(db)) == (0, {5: 400, 1: 2000})
    assert "no rows still matching" in ok(pooled, "verify", 1)


@both_methods
def test_bad_and_locked_rows_are_named_by_the_users_key(db, method):
    work = counters.create(db, rows=60)
    db.execute("UPDATE t SET id = id + 7000; ALTER TABLE t ADD CONSTRAINT no CHECK (id <> 7020 OR n = 0)")
    enqueue(db, work, "--method", method, "--skip-errors", 1, "--lock-timeout", "10ms")
    with counters.row_locked(db, key=7040):
        ok(db, "schedule")
        assert "id = 7040" in db.show(1)["waiting_for"]
    ok(db, "resume", 1)
    assert db.cli("finalize", 1).returncode == 1
    shown = db.show(1)
    assert ([row["key"] for row in shown["bad_rows"]], "id = 7020" in shown["error"]) == ([["7020"]], True)
    db.execute("ALTER TABLE t DROP CONSTRAINT no")
    ok(db, "retry", 1)
    ok(db, "finalize", 1)
    assert counts(db) == {1: 60}


def test_a_row_that_breaks_the_filter_of_a_list_is_named(db):
    work = counters.create(db, rows=60) + " WHERE 100 / (id - 30) > 0"
    assert db.cli("run", work, "--method", "list", "--skip-errors", 1).returncode == 1
    assert ([row["key"] for row in db.show(1)["bad_rows"]], counts(db)) == ([["30"]], {0: 30, 1: 30})


@pytest.mark.parametrize("key", ["", "ALTER TABLE t DROP CONSTRAINT t_pkey"], ids=["a key", "no key"])
def test_a_runner_with_only_grants_stages_works_and_frees(bare_db, key):
    db = bare_db
    ok(db, "install", "--grant", "other")
    work = counters.create(db, rows=300)
    db.execute(f"GRANT SELECT, UPDATE ON t TO other; {key}")
    enqueue(db, work, "--method", "snapshot")
    ok(db, "schedule", "--url", db.url_for("other"))
    assert (field(db, 1, "status"), counts(db), staged_chunks(db)) == ("finished", {1: 300}, 0)


def test_a_role_reads_staged_rows_only_if_it_can_read_all_of_their_tables(bare_db):
    db = bare_db
    ok(db, "install", "--grant", "other")
    counters.create(db, rows=300)
    counters.create(db, "secret", rows=300)
    work = "UPDATE t SET n = s.n + 1 FROM secret s WHERE s.id = t.id"
    db.cli("run", work, "--method", "snapshot", "--canary", 10)
    for change, is_visible in [
        ("GRANT SELECT ON secret TO other", False),
        ("REVOKE SELECT ON secret FROM other; GRANT SELECT, UPDATE ON t TO other", False),
        ("GRANT SELECT (id) ON secret TO other", False),
        ("GRANT SELECT ON secret TO other; ALTER TABLE secret ENABLE ROW LEVEL SECURITY", False),
        ("ALTER TABLE secret DISABLE ROW LEVEL SECURITY", True),
    ]:
        db.execute(change)
        assert bool(staged_chunks(db, "other")) == is_visible, change
    ok(db, "resume", 1)
    ok(db, "finalize", 1, "--url", db.url_for("other"))
    assert counts(db) == {1: 300}


def test_a_snapshot_survives_a_dump_and_cancel_frees_it(db, bare_db):
    counters.create(db, rows=1500)
    db.cli("run", "UPDATE t SET n = n + 1 + (SELECT max(n) FROM t)", "--canary", 100)
    dumps.restore(db, bare_db)
    ok(bare_db, "resume", 1)
    ok(bare_db, "finalize", 1)
    assert (counts(bare_db), staged_chunks(bare_db)) == ({1: 1500}, 0)
    assert staged_chunks(db)
    ok(db, "cancel", 1)
    assert not staged_chunks(db)


AWKWARD = {
    "float8": "0.1::float8 + 0.2",
    "float4": "1.2345678",
    "numeric": "1.500",
    "timestamptz": "'2021-02-03 04:05:06.789012+05:30'",
    "date": "'0044-03-02 BC'",
    "interval": "'-1 year +2 days -00:00:03.5'",
    "text": r"""E'NULL, "{a}" \\ é\n'""",
    "varchar": "'NULL'",
    "char(5)": "'ab'",
    "bpchar": "'ab  '",
    "bit(3)": "B'101'",
    "bytea": r"'\x005c27'",
    "json": """'{"b": 1,  "a": 1.0}'""",
    "jsonb": "'null'",
    "int[]": "'[0:1][2:3]={{1,NULL},{3,4}}'",
    "char(3)[]": "'{a,bc}'",
    "box": "'(0.1,0.30000000000000004),(0,0)'",
    "inet": "'10.0.0.1'",
    "tstzrange": "'[2021-02-03,infinity)'",
    "pair": "ROW(NULL, NULL)",
    "money": "12.34",
}


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["datestyle=SQL,DMY", "timezone=Asia/Kolkata"],
        ["extra_float_digits=-5"],
        ["intervalstyle=sql_standard", "bytea_output=escape"],
    ],
    ids=lambda settings: " ".join(settings) or "defaults",
)
def test_staged_values_come_back_exactly(db, settings):
    names = [f"c{n}" for n in range(len(AWKWARD))]
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(names, AWKWARD, strict=True))
    db.execute(f"""
        CREATE TYPE pair AS (a int, b text);
        CREATE TABLE src (id float8 PRIMARY KEY, {columns}); CREATE TABLE t (LIKE src INCLUDING ALL);
        INSERT INTO src VALUES (1 / 3::float8, {", ".join(AWKWARD.values())}); INSERT INTO src VALUES (2);
        INSERT INTO t SELECT id FROM src""")
    work = f"UPDATE t SET {', '.join(f'{name} = s.{name}' for name in names)} FROM src s WHERE s.id = t.id"
    ok(db, "run", work, "--method", "snapshot", *(f"--set={each}" for each in settings))
    assert db.rows("SELECT t::text FROM t ORDER BY id") == db.rows("SELECT src::text FROM src ORDER BY id")
