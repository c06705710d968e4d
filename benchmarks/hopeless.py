"""What an operation costs while it keeps trying a key that can never meet its deadline."""

import time
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.harness import Figure, durable_cluster, require
from benchmarks.pacing import WAL

ROWS = 800_000
MINUTES = 5

# Each deleted event is looked up in `attachments`, so that even a fast machine misses the deadline.
_TABLES = f"""
CREATE TABLE tenants (id int PRIMARY KEY);
INSERT INTO tenants SELECT generate_series(1, 100);
CREATE TABLE events AS SELECT id, 42 AS tenant, md5(id::text) AS body FROM generate_series(1, {ROWS}) AS id;
ALTER TABLE events ADD PRIMARY KEY (id), ADD FOREIGN KEY (tenant) REFERENCES tenants ON DELETE CASCADE;
CREATE INDEX ON events (tenant);
CREATE TABLE attachments (event int PRIMARY KEY REFERENCES events ON DELETE CASCADE)"""


def measure() -> Iterator[Figure]:
    # Checkpoints come as often as by default, because an attempt after one also writes whole pages.
    with durable_cluster({"checkpoint_timeout": "5min"}) as cluster, cluster.database() as database:
        database.execute(_TABLES)
        database.execute("VACUUM ANALYZE tenants, events, attachments")
        cluster.execute("CHECKPOINT")
        operation = database.ok("enqueue", "DELETE FROM tenants WHERE id = 42")
        runner = database.start("schedule", "--loop")
        for period, goal in (
            (f"the first {MINUTES} minutes", None),
            (f"minutes {MINUTES} to {MINUTES * 2}", 10),
        ):
            written = [database.value(WAL)]
            for _ in range(MINUTES):
                time.sleep(60)
                written.append(database.value(WAL))
            require(runner.poll() is None, "the runner to be alive")
            require(database.show(operation)["status"] == "held", "the operation to be held")
            megabytes = [(after - before) / 1024**2 for before, after in pairwise(written)]
            yield Figure(
                f"WAL of a DELETE that cascades to {ROWS:,} rows, in {period}",
                sum(megabytes) / MINUTES,
                "MB a minute",
                at_most=goal,
                note=f"by the minute: {', '.join(f'{size:.1f}' for size in megabytes)}",
            )
        require(database.value("SELECT count(*) FROM events") == ROWS, "no row to be deleted")
