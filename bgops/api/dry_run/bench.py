"""Runs things in transactions that are rolled back, under a batch's own timeouts, and measures them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.quoting import milliseconds
from bgops.db.session import Connection, Row
from bgops.errors import DatabaseError
from bgops.executor import tally
from bgops.executor.tally import Written
from bgops.options import Pacing
from bgops.pacing import health
from bgops.work.protocol import Work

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
        return tally.total(self.written)


class Bench:
    def __init__(
        self, connection: Connection, settings: Mapping[str, str], pacing: Pacing, seconds: float
    ) -> None:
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

    def measure(self, timed: DeadlineSession, work: Work, examined: int, action: Callable[[], int]) -> Trial:
        """In the open transaction. `action` writes, and returns the rows changed."""
        reads_before = self.connection.value("catalog.page_reads")
        counting, wal, began = tally.Tally(self.connection, work), self._wal(), time.monotonic()
        changed = action()
        timed.run("SET CONSTRAINTS ALL IMMEDIATE")
        seconds, after = time.monotonic() - began, self._wal()
        own_wal = (
            None if wal is None or after is None else max(after - wal - self._others_wal_rate * seconds, 0)
        )
        reads = self.connection.one("catalog.page_reads")
        return Trial(
            examined,
            changed,
            counting.written(changed),
            seconds,
            own_wal,
            reads["pages"] - reads_before,
            reads["most"],
        )

    def _wal(self) -> float | None:
        with suppress(health.Unreadable):
            return float(health.rows(self.connection, "health.wal_inserted")[0]["bytes"])
        return None
