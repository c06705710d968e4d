"""Deleting a tenant with `--cascade`, beside the plain DELETE."""

import os
import time
from collections.abc import Iterator

from benchmarks.data import Task, on_a_copy, one_statement, rows_read
from benchmarks.harness import Figure, interleaved, peak_megabytes, require, seasoned_cluster
from tests.support import Cluster, Database

SMALL, LARGE = 50_000, 500_000
DEADLINE = 0.5

# The rows of the two tenants alternate on disk.
_TABLES = """
CREATE TABLE tenants (id int PRIMARY KEY);
INSERT INTO tenants VALUES (7), (8);
CREATE TABLE projects AS SELECT id, 7 + id % 2 AS tenant_id, md5(id::text) AS name
FROM generate_series(1, {projects}) id;
CREATE TABLE tasks AS
SELECT id, id % {projects} + 1 AS project_id, md5(id::text) AS title FROM generate_series(1, {tasks}) id;
CREATE TABLE comments AS
SELECT id, id % {tasks} + 1 AS task_id, md5(id::text) AS body FROM generate_series(1, {comments}) id;
ALTER TABLE projects ADD PRIMARY KEY (id), ADD FOREIGN KEY (tenant_id) REFERENCES tenants ON DELETE CASCADE;
ALTER TABLE tasks ADD PRIMARY KEY (id), ADD FOREIGN KEY (project_id) REFERENCES projects ON DELETE CASCADE;
ALTER TABLE comments ADD PRIMARY KEY (id), ADD FOREIGN KEY (task_id) REFERENCES tasks ON DELETE CASCADE;
CREATE INDEX ON projects (tenant_id); CREATE INDEX ON tasks (project_id); CREATE INDEX ON comments (task_id);
ALTER TABLE tasks SET (autovacuum_enabled = false); ALTER TABLE comments SET (autovacuum_enabled = false)"""
_DIAMONDS = """
ALTER TABLE comments ADD tenant_id int;
UPDATE comments c SET tenant_id = 7 + (task_id % {projects} + 1) % 2;
ALTER TABLE comments ADD FOREIGN KEY (tenant_id) REFERENCES tenants ON DELETE CASCADE; CREATE INDEX
    ON comments (tenant_id);
CLUSTER comments USING comments_pkey"""
# Each comment but the first few answers another of the same tenant, and only those few belong to a task.
_TREE = """
ALTER TABLE comments ADD parent_id int;
UPDATE comments SET parent_id = (id - 1) / 16 * 2 - id % 2, task_id = NULL WHERE id > 16;
ALTER TABLE comments ADD FOREIGN KEY (parent_id) REFERENCES comments ON DELETE CASCADE; CREATE INDEX
    ON comments (parent_id);
CLUSTER comments USING comments_pkey"""
# For each shape, the shares of a tenant's rows that are projects and tasks, and further SQL. The rest are comments.
SHAPES = {
    "8 comments a task": (0.001, 0.111, ""),
    "100 comments a task": (0.0001, 0.01, ""),
    "comments that also refer to the tenant": (0.001, 0.111, _DIAMONDS),
    "a tree of comments": (0.0001, 0.001, _TREE),
}
_OLDEST = """
SELECT coalesce(max(extract(epoch FROM clock_timestamp() - xact_start)), 0)::float8 FROM pg_stat_activity
WHERE application_name LIKE 'bgops operation%' AND backend_xid IS NOT NULL
  AND NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pg_locks.pid = pg_stat_activity.pid)"""


def tenants(cluster: Cluster, rows: int, shape: tuple[float, float, str]) -> tuple[Database, Task]:
    projects, tasks = (2 * round(rows * share) for share in shape[:2])
    comments = 2 * rows - projects - tasks
    database = cluster.database()
    database.execute(f"{_TABLES}; {shape[2]}".format(projects=projects, tasks=tasks, comments=comments))
    database.execute("VACUUM (FREEZE, ANALYZE) tenants, projects, tasks, comments")
    left = (
        f"SELECT abs((SELECT count(*) FROM comments) - {comments // 2}) + (SELECT count(*) FROM tenants "
        "WHERE id = 7)"
    )
    return database, Task("DELETE FROM tenants WHERE id = 7", left)


class Runs:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.peak_megabytes = self.rows_read = 0.0

    def timed(self, database: Database) -> float:
        began = time.perf_counter()
        process = database.start("run", self._task.sql, "--cascade", fork=False)
        self.peak_megabytes = max(self.peak_megabytes, peak_megabytes(process))
        took = time.perf_counter() - began
        require(process.returncode == 0, f"bgops run to succeed: {process.stderr_text}")
        self.rows_read = rows_read(database)
        return took

    def longest_batch(self, database: Database) -> float:
        """Staging is left out, as it locks no row."""
        process, longest = database.start("run", self._task.sql, "--cascade", fork=False), 0.0
        while process.poll() is None:
            longest = max(longest, database.value(_OLDEST))
            time.sleep(0.01)
        return longest


def measure() -> Iterator[Figure]:
    with seasoned_cluster() as cluster:
        for shape, shares in SHAPES.items():
            if os.environ.get("SHAPE", "") not in shape:
                continue
            (few, small_task), (many, task) = (tenants(cluster, rows, shares) for rows in (SMALL, LARGE))
            small, large = Runs(small_task), Runs(task)
            ways = {"statement": one_statement(task), "bgops": large.timed}
            took = interleaved({name: on_a_copy(many, task, way) for name, way in ways.items()})
            on_a_copy(few, small_task, small.timed)()
            yield Figure(
                f"{LARGE:,} rows in three levels, {shape}, against one statement",
                took["bgops"] / took["statement"],
                "times",
                at_most=round(3 + 1 / took["statement"], 2),
                note=f"{took['bgops']:.2f} s against {took['statement']:.2f} s",
            )
            longest = on_a_copy(many, task, large.longest_batch)()
            yield Figure("  the longest batch, sampled every 10 ms", longest, "s", at_most=DEADLINE)
            yield Figure("  the runner's peak memory", large.peak_megabytes, "MB", at_most=100)
            yield Figure(
                "  rows read at ten times the rows", large.rows_read / small.rows_read, "times", at_most=12
            )
