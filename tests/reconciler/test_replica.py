"""The sweep on a real standby, and random concurrent changes while that standby lags."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.project_access.access import access
from tests.support import local_cluster, wait_until
from tests.support.pages import EXAMPLES
from tests.support.reconciling import (
    AT_GATE,
    CLOSE_GATE,
    EXPECTED,
    GATED,
    OPEN_GATE,
    catch_up,
    declare,
    fill,
    pause_replay,
    reconcile,
    refreshes,
    rewritten,
    schedule,
    sweep,
    versions,
    wrong_rows,
)

EXAMPLE = EXAMPLES / "project_access"
USERS, GROUPS, PROJECTS = 30, 8, 6

# Written apart from the example's query, so that a mistake in its use of :scope shows too.
ORACLE = """
    WITH RECURSIVE lineage AS (
        SELECT id, id AS ancestor FROM groups
        UNION SELECT l.id, g.parent_id FROM lineage l JOIN groups g ON g.id = l.ancestor)
    SELECT user_id, project_id, max(least(level, max_level))
    FROM shares s JOIN lineage l ON l.id = s.group_id JOIN members m ON m.group_id = l.ancestor GROUP BY 1, 2"""


@pytest.fixture(scope="module")
def pair():
    with local_cluster() as primary:
        yield primary, primary.standby({"max_standby_streaming_delay": "0"})


@pytest.fixture
def standby(pair):
    return pair[1]


@pytest.fixture
def db(pair):
    with pair[0].database() as database:
        yield database


def replica_of(db, standby):
    return f'replica_url = "{db.via(standby.port).url}"'


def replicate(db, standby, expected=EXPECTED):
    """Two rows have drifted, on both servers."""
    fill(db)
    db.execute("DELETE FROM members WHERE user_id = 10")
    catch_up(db, standby)
    return declare(db, expected, config=replica_of(db, standby))


def test_only_the_scopes_that_differ_are_read_on_the_primary(db, standby):
    db.execute("""
        CREATE TABLE seen (user_id bigint);
        CREATE FUNCTION note(bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
            IF NOT pg_is_in_recovery() THEN INSERT INTO seen VALUES ($1); END IF;
            RETURN true;
        END $$""")
    replicate(
        db, standby, "SELECT * FROM members WHERE CASE WHEN :scope(user_id, user_id) THEN note(user_id) END"
    )
    db.execute("UPDATE members SET level = 40 WHERE user_id = 70")
    catch_up(db, standby)
    queued = db.cli("reconcile", "access", "--batch-size", 3)
    assert "primary" not in queued.stderr
    assert refreshes(schedule(db)) == [4]
    assert (db.rows("SELECT DISTINCT * FROM seen"), wrong_rows(db)) == ([(70,)], [])


def test_a_lagging_replica_causes_no_wrong_write(db, standby):
    replicate(db, standby)
    db.execute("INSERT INTO members VALUES (20, 7, 50)")
    catch_up(db, standby)
    pause_replay(standby)
    # The replica still sees a grant to make and rows to remove. Both have been undone since.
    db.execute(
        "DELETE FROM members WHERE project_id = 7; INSERT INTO members VALUES (10, 1, 30), (10, 2, 30)"
    )
    before = versions(db)
    report = sweep(db)
    assert (report["status"], report["rows_changed"]) == ("finished", 3)
    assert rewritten(before, db) == set()


def finish(db, standby):
    catch_up(db, standby)
    result = db.cli("finalize", 1)
    assert result.returncode == 0, result.stderr
    assert wrong_rows(db) == []


def test_a_replica_that_is_down_holds_the_sweep_but_no_refresh(db, standby):
    reconciler = replicate(db, standby)
    standby.stop()
    try:
        db.execute("DELETE FROM members WHERE user_id = 20")
        reconciler.mark(db.connect(), {"user_id": 20})
        report = sweep(db)
    finally:
        standby.start()
    assert (report["status"], report["rows_examined"]) == ("held", 0)
    assert "its replica: cannot connect" in report["waiting_for"]
    assert {row[0] for row in wrong_rows(db)} == {10}
    finish(db, standby)


def test_a_replica_that_does_not_have_the_tables_yet_holds_the_sweep(db, standby):
    catch_up(db, standby)
    pause_replay(standby)
    fill(db)
    declare(db, config=replica_of(db, standby))
    report = sweep(db)
    assert (report["status"], "its replica" in report["waiting_for"]) == ("held", True)
    finish(db, standby)


def test_a_query_that_recovery_cancels_is_tried_again(db, standby):
    replicate(db, standby, GATED)
    replica = db.via(standby.port)
    gate = replica.connect()
    gate.execute(CLOSE_GATE)
    reconcile(db)
    runner = db.start("schedule")
    wait_until(lambda: replica.value(AT_GATE), "the comparison to begin")
    db.execute("ALTER TABLE members ADD note text")
    conflicts = "SELECT confl_lock FROM pg_stat_database_conflicts WHERE datname = current_database()"
    wait_until(lambda: replica.value(conflicts), "recovery to cancel it")
    gate.execute(OPEN_GATE)
    assert runner.wait(30) == 0
    assert (db.show(1)["status"], wrong_rows(db)) == ("finished", []), runner.stderr_text


def random_change(rng):
    """A statement, and the scope that it affects."""
    user, group, project = (rng.randint(1, most) for most in (USERS, GROUPS, PROJECTS))
    level = rng.choice([10, 30, 50])
    join = f"""INSERT INTO members VALUES ({user}, {group}, {level})
               ON CONFLICT (user_id, group_id) DO UPDATE SET level = {level}"""
    share = f"""INSERT INTO shares VALUES ({project}, {group}, {level})
                ON CONFLICT (project_id, group_id) DO UPDATE SET max_level = {level}"""
    changes = [
        (join, {"user_id": user}),
        (f"DELETE FROM members WHERE user_id = {user} AND group_id = {group}", {"user_id": user}),
        (share, {"project_id": project}),
        (f"DELETE FROM shares WHERE project_id = {project} AND group_id = {group}", {"project_id": project}),
        (f"UPDATE groups SET parent_id = nullif({rng.randrange(group)}, 0) WHERE id = {group}", {}),
    ]
    return rng.choices(changes, weights=[12, 12, 6, 6, 1])[0]


def make_changes(db, seed, count, *, marked=True):
    rng = random.Random(seed)
    with db.connect(autocommit=False) as conn:
        for _ in range(count):
            statement, scope = random_change(rng)
            conn.execute(statement)
            if marked:
                access.mark(conn, scope)
            # Transactions commit in another order than they marked in, and some never do.
            conn.execute(f"SELECT pg_sleep({rng.choice([0, 0, 0.02])})")
            rng.choices([conn.commit, conn.rollback], weights=[9, 1])[0]()


@pytest.mark.parametrize("seed", range(3))
def test_random_concurrent_changes_always_end_with_the_table_equal_to_the_query(db, standby, seed):
    db.execute((EXAMPLE / "schema.sql").read_text())
    db.execute(f"""
        INSERT INTO users SELECT generate_series(1, {USERS}), '';
        INSERT INTO projects SELECT generate_series(1, {PROJECTS}), '';
        INSERT INTO groups SELECT n, '', nullif(n / 2, 0) FROM generate_series(1, {GROUPS}) n""")
    (db.folder / "access.py").write_text((EXAMPLE / "access.py").read_text())
    (db.folder / "bgops.toml").write_text(
        f'imports = ["access"]\n[databases.main]\n{replica_of(db, standby)}'
    )
    runners = [db.start("schedule", "--loop") for _ in range(2)]
    # These have no marks, so only a sweep is sure to find them, and the standby stays at this state.
    make_changes(db, f"{seed} unmarked", 40, marked=False)
    catch_up(db, standby)
    pause_replay(standby)
    sweeping = ["reconcile", "project_access", "--batch-size", 2, "--parallel", 2]
    at_rest = """SELECT NOT EXISTS (SELECT FROM bgops.marks)
                 AND NOT EXISTS (SELECT FROM bgops.operations WHERE status <> 'finished')"""

    assert db.cli(*sweeping).returncode == 0
    # The second burst has no sweep beside it, whose refreshes might make up for a lost mark.
    for burst in range(2):
        with ThreadPoolExecutor() as pool:
            for done in [pool.submit(make_changes, db, f"{seed} {burst} {n}", 25) for n in range(3)]:
                done.result()
        wait_until(lambda: db.value(at_rest), "the sweep and the refreshes")
        assert wrong_rows(db, ORACLE, "project_access") == []
    assert db.show(1)["rows_changed"] > 0
    assert db.value("SELECT count(*) FROM project_access") > 0
    assert not any("failed" in runner.stderr_text for runner in runners)
