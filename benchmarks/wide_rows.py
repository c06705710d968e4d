"""The server's memory while it saves wide rows for an undo, and while it restores them."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import Figure, require
from tests.support import Database, local_cluster

ROWS, MEGABYTES = 100, 2
_BACKENDS = "SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'bgops%'"


def _peak_megabytes(database: Database, *command: object) -> float:
    """A backend's own memory, without the shared buffers, sampled from Linux's /proc."""
    process, peak = database.start(*command, "--batch-timeout", "30s"), 0
    while process.poll() is None:
        for (pid,) in database.rows(_BACKENDS):
            with suppress(OSError):
                peak = max(
                    [
                        peak,
                        *map(int, re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())),
                    ]
                )
        time.sleep(0.005)
    require(process.returncode == 0, f"bgops to succeed: {process.stderr_text}")
    return peak / 1024


def measure() -> Iterator[Figure]:
    goal = 100 + 3 * MEGABYTES
    with local_cluster() as cluster, cluster.database() as database:
        database.execute(f"""CREATE TABLE documents (id int PRIMARY KEY, body text); INSERT INTO documents
            SELECT g, repeat(md5(g::text), {MEGABYTES * 32768}) FROM generate_series(1, {ROWS}) g""")
        saving = _peak_megabytes(database, "run", "DELETE FROM documents WHERE id > 0", "--keep-undo", "1h")
        yield Figure(f"saving {ROWS} rows of {MEGABYTES} MB in one batch", saving, "MB", at_most=goal)
        yield Figure("restoring them", _peak_megabytes(database, "undo", 1), "MB", at_most=goal)
