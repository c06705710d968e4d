"""Project access for 100,000 users: a reconciler, against recalculating each member on the primary.

The baseline is as lean as that design allows. A job is one round trip and one commit, with a cached plan. It
starts from the user's own memberships and writes only the difference, and its worker never waits to poll.
"""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psycopg

from benchmarks.harness import DURABLE, Figure, interleaved, require, seconds
from examples.project_access.access import share, unshare
from tests.support import Database, LocalCluster, local_cluster, wait_until

EXAMPLE = Path(__file__).parent.parent / "examples" / "project_access"
USERS, MEMBERS = 100_000, 5_000
BIG_GROUP = NEW_PROJECT = 0

# 200 trees of 10 groups, three deep. A user is in two groups, and one project in five is shared with a second
# group. The big group and the new project stand apart, so that the event adds exactly its members.
DATA = f"""
    SELECT setseed(0.5);
    INSERT INTO users SELECT n, 'user ' || n FROM generate_series(1, {USERS}) n;
    INSERT INTO groups SELECT n, 'group ' || n, CASE WHEN n % 10 BETWEEN 1 AND 3 THEN n - n % 10
                                                     WHEN n % 10 > 3 THEN n - n % 10 + n % 3 + 1 END
    FROM generate_series(10, 2009) n UNION ALL SELECT {BIG_GROUP}, 'big', NULL;
    INSERT INTO projects SELECT n, 'project ' || n FROM generate_series(0, 4000) n;
    INSERT INTO shares SELECT n, 10 + n % 2000, 50 FROM generate_series(1, 4000) n;
    INSERT INTO shares SELECT n, 10 + floor(random() * 2000), 10 FROM generate_series(5, 4000, 5) n
    ON CONFLICT DO NOTHING;
    INSERT INTO members SELECT n, 10 + floor(random() * 2000), 10 + 20 * floor(random() * 3)
    FROM generate_series(1, {USERS}) n, generate_series(1, 2) ON CONFLICT DO NOTHING;
    INSERT INTO members SELECT n * {USERS // MEMBERS}, {BIG_GROUP}, 30 FROM generate_series(1, {MEMBERS}) n"""

ACCESS = """
    WITH RECURSIVE belonging AS (
        SELECT user_id, group_id, level FROM members WHERE {}
        UNION
        SELECT user_id, g.id, level FROM belonging JOIN groups g ON g.parent_id = group_id)
    SELECT user_id, project_id, max(least(level, max_level)) AS level
    FROM belonging JOIN shares USING (group_id) GROUP BY 1, 2"""

BASELINE = f"""
    CREATE SCHEMA baseline;
    CREATE TABLE baseline.jobs (id bigserial PRIMARY KEY, user_id bigint NOT NULL);
    CREATE FUNCTION baseline.recalculate(who bigint) RETURNS void LANGUAGE plpgsql
    SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$ BEGIN
        WITH fresh AS ({ACCESS.format("user_id = who")}),
        stored AS MATERIALIZED (SELECT * FROM project_access WHERE user_id = who),
        gone AS (DELETE FROM project_access WHERE user_id = who AND project_id = ANY (
            ARRAY(SELECT project_id FROM stored EXCEPT SELECT project_id FROM fresh)))
        INSERT INTO project_access (TABLE fresh EXCEPT TABLE stored)
        ON CONFLICT (user_id, project_id) DO UPDATE SET level = excluded.level;
    END $$"""

JOB = """
    WITH job AS (
        DELETE FROM baseline.jobs
        WHERE id = (SELECT id FROM baseline.jobs ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING user_id)
    SELECT baseline.recalculate(user_id) FROM job"""

# One user in a thousand has a row that is missing, wrong or left over.
DRIFT = """
    WITH victims AS (SELECT user_id, min(project_id) AS project_id, user_id / 1000 % 3 AS kind
                     FROM project_access WHERE user_id % 1000 = 500 GROUP BY 1),
    missing AS (DELETE FROM project_access a USING victims v
                WHERE (a.user_id, a.project_id, 0) = (v.user_id, v.project_id, kind)),
    wrong AS (UPDATE project_access a SET level = 99 FROM victims v
              WHERE (a.user_id, a.project_id, 1) = (v.user_id, v.project_id, kind)),
    extra AS (INSERT INTO project_access SELECT user_id, -1, 50 FROM victims WHERE kind = 2)
    SELECT count(*) FROM victims"""

# Index entries count too, or index-only scans would be free.
STATISTICS = """
    SELECT sum(seq_tup_read)::bigint
               + (SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE schemaname = 'public'),
           sum(n_tup_ins + n_tup_upd + n_tup_del)::bigint
    FROM pg_stat_user_tables WHERE schemaname = 'public'"""
CHECKSUM = "SELECT count(*), sum(hashtextextended((user_id, project_id, level)::text, 0)) FROM ({}) rows"


def measure() -> Iterator[Figure]:
    with local_cluster({**DURABLE, "autovacuum": "off"}) as primary, primary.database() as db:
        db.execute((EXAMPLE / "schema.sql").read_text())
        db.execute(f"{DATA}; ANALYZE; INSERT INTO project_access {ACCESS.format('true')} ORDER BY 1, 2")
        db.execute(BASELINE)
        db.execute("VACUUM ANALYZE")
        primary.execute("CHECKPOINT")
        yield Figure(f"rows of access for {USERS:,} users", db.value("SELECT count(*) FROM project_access"))
        yield from _sharing(db)
        yield from _sweeping(db, primary)


def _require_right(db: Database) -> None:
    stored, fresh = (
        db.rows(CHECKSUM.format(rows)) for rows in ("TABLE project_access", ACCESS.format("true"))
    )
    require(stored == fresh, "the table to equal its query")


def _sharing(db: Database) -> Iterator[Figure]:
    runner = db.start("schedule", "--loop", "--import", "access", env={"PYTHONPATH": str(EXAMPLE)})
    conn = psycopg.connect(db.url, autocommit=True)
    counts: dict[str, int] = {}
    revocations = []

    def value(query: str) -> int:
        return conn.execute(query).fetchone()[0]

    def refreshed() -> None:
        deadline = time.monotonic() + 60
        while value("SELECT count(*) FROM bgops.marks"):
            require(time.monotonic() < deadline, "a refresh within a minute")
            time.sleep(0.005)

    def by_reconciler() -> None:
        refreshes = "SELECT coalesce(sum(refreshes), 0)::int FROM bgops.reconcilers"
        before = value(refreshes)
        share(conn, NEW_PROJECT, BIG_GROUP, 30)
        refreshed()
        counts["refreshes"] = value(refreshes) - before

    def by_jobs() -> None:
        with conn.transaction():
            conn.execute(f"INSERT INTO shares VALUES ({NEW_PROJECT}, {BIG_GROUP}, 30)")
            conn.execute(
                f"INSERT INTO baseline.jobs (user_id) SELECT user_id FROM members WHERE group_id = {BIG_GROUP}"
            )
        counts["jobs"] = 0
        while conn.execute(JOB, prepare=True).rowcount:
            counts["jobs"] += 1

    def timed(way: Callable[[], None]) -> float:
        taken = seconds(way)
        granted = f"SELECT count(*) FROM project_access WHERE project_id = {NEW_PROJECT}"
        require(value(granted) == value(f"{granted} AND level = 30") == MEMBERS, "access for each member")
        revocations.append(seconds(lambda: (unshare(conn, NEW_PROJECT, BIG_GROUP), refreshed())))
        require(value(granted) == 0, "no access once the project is not shared")
        conn.execute("VACUUM project_access, baseline.jobs")
        return taken

    with conn:
        timed(by_reconciler)
        times = interleaved({"reconciler": lambda: timed(by_reconciler), "jobs": lambda: timed(by_jobs)})
    runner.terminate()
    require(runner.wait(30) == 0, "the runner to stop cleanly")
    _require_right(db)
    event = f"sharing with a group of {MEMBERS:,}"
    yield Figure(f"{event}: jobs of the baseline", counts["jobs"], note=f"{times['jobs']:.2f} s, one worker")
    yield Figure(
        f"{event}: refreshes", counts["refreshes"], at_most=1, note=f"{times['reconciler']:.3f} s, one runner"
    )
    yield Figure(
        f"{event}: speed against the baseline", times["jobs"] / times["reconciler"], "x", at_least=20
    )
    yield Figure("revoking that share: the slowest refresh", max(revocations[1:]), "s")


def _sweeping(db: Database, primary: LocalCluster) -> Iterator[Figure]:
    standby = db.via(primary.standby().port)
    (db.folder / "bgops.toml").write_text(
        f'imports = ["access"]\n[databases.main]\nurl = "{db.url}"\nreplica_url = "{standby.url}"\n'
    )
    env = {"PYTHONPATH": str(EXAMPLE)}

    def by_sweep() -> None:
        operation = db.ok("reconcile", "project_access", env=env)
        db.ok("finalize", operation, env=env, timeout=300)
        # db.show would leave a pooled connection open, and the statistics wait for every connection to end.
        report = json.loads(db.ok("show", operation, "--json", env=env))
        require(report["rows_changed"] == USERS // 1000, "the sweep to report the drift")

    def by_recalculating() -> None:
        db.execute(f"SELECT count(baseline.recalculate(n)) FROM generate_series(1, {USERS}) n")

    def cost(way: Callable[[], None]) -> tuple[int, int, float]:
        drifted = db.value(DRIFT)
        require(drifted == USERS // 1000, "drift for one user in a thousand")
        position = db.value("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: standby.value("SELECT pg_last_wal_replay_lsn() >= %s", [position]), "the standby")
        read, written = _statistics(db)
        taken = seconds(way)
        now_read, now_written = _statistics(db)
        _require_right(db)
        return now_read - read, now_written - written - drifted, taken

    read, needless, taken = cost(by_sweep)
    baseline, _, baseline_taken = cost(by_recalculating)
    yield Figure(
        "0.1% drift: rows read on the primary by the baseline", baseline, note=f"{baseline_taken:.1f} s"
    )
    yield Figure("0.1% drift: rows read on the primary by the sweep", read, note=f"{taken:.1f} s")
    yield Figure(
        "0.1% drift: the sweep's share of the baseline's reads", 100 * read / baseline, "%", at_most=2
    )
    yield Figure("0.1% drift: rows rewritten that were right", needless, at_most=0)


def _statistics(db: Database) -> tuple[int, int]:
    """A backend reports its counts as it exits, and before PostgreSQL 15 they take a moment more to show."""
    others = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    wait_until(lambda: not db.value(others), "every other connection to end")
    time.sleep(1)
    return db.rows(STATISTICS)[0]
