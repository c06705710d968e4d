"""Runs things in transactions that are rolled back, under a batch's own timeouts, and measures them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from bgops.db.catalog import Table, find_table
from bgops.db.errors import ErrorKind, classify
from bgops.db.quoting import milliseconds
from bgops.db.session import Connection, Row
from bgops.errors import DatabaseError
from bgops.options import Pacing
from bgops.pacing import health

# By table, the rows inserted, updated and deleted.
Written: TypeAlias = dict[str, list[int]]

# A table is tried at this many places, which are found from a sample of so many pages.
PLACES, SAMPLED_PAGES = 6, 200
_QUIET_SECONDS = 0.03


@dataclass(frozen=True)
class Trial:
    examined: int
    changed: int
    written: Written
    seconds: float
    wal_bytes: float | None
    page_reads: float = 0.0
    most_page_reads: float = math.inf  # for the whole operation, after which every page is in the cache

    @property
    def rows_written(self) -> int:
        return sum(map(sum, self.written.values()))


class Bench:
    def __init__(
        self,
        connection: Connection,
        table: Table,
        settings: Mapping[str, str],
        pacing: Pacing,
        *,
        code: Mapping[str, Any],
        sample: int,
        seconds: float,
    ) -> None:
        """`table` is the one that the step walks, and `sample` is how many rows the user wants to see."""
        self.table, self.code, self.sample = table, code, sample
        self.connection, self.settings, self.pacing = connection, settings, pacing
        self._seconds, self._ends_at = seconds, time.monotonic() + seconds
        self.deadline = pacing.deadline(connection.value("health.deadlock_timeout"))
        # Other sessions write WAL too, and that is taken off what a batch seems to write.
        before = self._wal()
        time.sleep(_QUIET_SECONDS)
        after = self._wal()
        self._others_wal_rate = 0.0 if before is None or after is None else (after - before) / _QUIET_SECONDS

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._ends_at

    def share_of_time(self, share: float) -> float:
        return max(min(share * self._seconds, self._ends_at - time.monotonic()), 0.05)

    @contextmanager
    def rolled_back(self, *settings: Mapping[str, object]) -> Iterator[None]:
        limits = {
            "lock_timeout": milliseconds(min(self.pacing.lock_timeout, 0.8 * self.deadline)),
            "statement_timeout": "3s",
            "idle_in_transaction_session_timeout": "3s",
        }
        with self.connection.transaction({**self.settings, **limits}, *filter(None, settings)):
            yield
            self.connection.run("ROLLBACK")

    def ask(self, text: str, share: float, *settings: Mapping[str, object]) -> list[Row] | None:
        """Returns None if the query needs more than that share of the time, or a lock."""
        try:
            with self.rolled_back(*settings, {"statement_timeout": milliseconds(self.share_of_time(share))}):
                return self.connection.run(text).rows
        except DatabaseError as error:
            if classify(error) not in (ErrorKind.DEADLINE, ErrorKind.LOCKED):
                raise
            return None

    def cost(self, select: str, *settings: Mapping[str, object]) -> float:
        """The planner's estimate, in its own unit."""
        with self.rolled_back(*settings):
            (plans,) = self.connection.run(f"EXPLAIN (FORMAT JSON) {select}").rows[0].values()
        return float(plans[0]["Plan"]["Total Cost"])

    def measure(self, examined: int, batch: Callable[[], tuple[int, Written]]) -> Trial:
        """In the open transaction. `batch` writes, and returns the rows that it changed and wrote."""
        reads_before = self.connection.value("catalog.page_reads")
        wal, began = self._wal(), time.monotonic()
        changed, written = batch()
        seconds, after = time.monotonic() - began, self._wal()
        own_wal = (
            None if wal is None or after is None else max(after - wal - self._others_wal_rate * seconds, 0)
        )
        reads = self.connection.one("catalog.page_reads")
        return Trial(
            examined, changed, written, seconds, own_wal, reads["pages"] - reads_before, reads["most"]
        )

    def extent(self, table: str) -> Row:
        """The size of a table with its partitions and children, and the `pages` of a typical one of those."""
        with self.rolled_back():
            family = self.connection.value(
                "catalog.reach", table=find_table(self.connection, table).oid, only=False
            )
            found = self.connection.one("catalog.family_extent", tables=family)
        return found | {"family": family, "pages": found["bytes"] // 8192 // max(len(family) - 1, 1)}

    def _wal(self) -> float | None:
        with suppress(health.Unreadable):
            return float(health.rows(self.connection, "health.wal_inserted")[0]["bytes"])
        return None
