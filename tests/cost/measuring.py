"""Counts the work that the server does for a command: the pages that it reads, and the rows that its plans handle."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tests.support import Database, wait_until

_LOGGING = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_analyze": "on",
    "auto_explain.log_timing": "off",
    "auto_explain.log_format": "json",
}
_PAGES = """
SELECT sum(concat(0, heap_blks_hit + heap_blks_read)::bigint + concat(0, idx_blks_hit + idx_blks_read)::bigint)
FROM pg_statio_user_tables WHERE schemaname = 'public' OR relname IN ('conflicts', 'staged_rows', 'saved_rows')"""
_OTHERS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
)


@dataclass(frozen=True)
class Work:
    pages: int
    rows: int  # that plan nodes returned or threw away, which includes the pairs that a join compared
    worst: str  # the query that handled the most


def of(db: Database, *arguments: object, code: int = 0) -> Work:
    log = db.cluster.server.folder / "server.log"
    db.cluster.execute(
        "".join(f"ALTER DATABASE {db.name} SET {name} = {value};" for name, value in _LOGGING.items())
    )
    before, start = _pages(db), log.stat().st_size
    result = db.cli(*arguments, "--yielding", "off", "--batch-timeout", "1min")
    assert result.returncode == code, result.stderr
    with log.open(errors="replace") as file:
        file.seek(start)
        plans = [json.loads(text) for text in re.findall(r"plan:\n(\t\{.*?\n\t\})", file.read(), re.DOTALL)]
    handled = [
        (sum(_rows(each["Plan"])), each["Query Text"])
        for each in plans
        if "pg_class" not in each["Query Text"]
    ]
    return Work(_pages(db) - before, int(sum(rows for rows, _ in handled)), max(handled)[1])


def _pages(db: Database) -> int:
    """A backend reports its counts as it exits."""
    db.cluster.connections.close(db.name)
    wait_until(lambda: not db.value(_OTHERS), "the other sessions to end")
    return int(db.value(_PAGES))


def _rows(node: Mapping[str, Any]) -> Iterator[float]:
    removed = sum(value for name, value in node.items() if name.startswith("Rows Removed"))
    yield (max(node.get("Actual Rows", 0), 1) + removed) * node.get("Actual Loops", 0)
    for child in node.get("Plans", ()):
        yield from _rows(child)
