"""A sweep's batch: compares a range on the replica, and marks what differs for a refresh on the primary."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from bgops.config import expand
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, Key, Range
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, InvalidOption, Refused
from bgops.log import Log
from bgops.ranges.step import RangeStep
from bgops.reconciler.comparison import Comparison
from bgops.reconciler.definition import spec_of
from bgops.reconciler.fitting import fit
from bgops.reconciler.refresher import SETTINGS
from bgops.reconciler.spec import ReconcilerSpec
from bgops.steps.key_walk import WALKING, after_walking
from bgops.steps.protocol import Worker
from bgops.steps.stops import Failure
from bgops.store import jobs, marks
from bgops.waits import Hold, MustWait, WaitKind

NO_REPLICA = "no replica_url is configured, so the sweep compares on the primary"

# A comparison holds no lock that the application needs, so it may take longer than a batch's deadline.
_STATEMENT_TIMEOUT = 30
_VALUES_IN_A_MARK = 100
_MOST_CONFLICTS = 3


@lru_cache
def _warn_once(log: Log, url: str | None, operation: int) -> None:
    """Warns once per process, however many slots the sweep takes. `url` is only part of the cache key."""
    log.event("warning", logging.WARNING, operation=operation, reason=NO_REPLICA)


@dataclass(kw_only=True)
class SweepStep(RangeStep):
    kind = "sweep"

    requires: str = field()

    _replica_url: str | None = field(init=False)
    _spec: ReconcilerSpec = field(init=False)
    _comparison: Comparison = field(init=False)
    _refusal: Refused | None = field(init=False, default=None)
    _last_key: Key = field(init=False)
    _replica: Connection | None = field(init=False, default=None)
    _drift: tuple[int, list[str]] = field(init=False)

    def prepare(self, worker: Worker) -> None:
        super().prepare(worker)
        connection, self._replica_url = worker.connection, worker.database.replica_url
        self._spec = spec_of(worker.code[self.requires])
        try:
            with connection.transaction(SETTINGS):
                self._comparison = fit(connection, self._spec)
        except Refused as refusal:
            self._refusal = refusal
        self._last_key = jobs.last_key(connection, self.record)
        if not self._replica_url:
            _warn_once(worker.log, worker.database.url, self.record.id)

    def why_unfinished(self, session: Session) -> Hold | Failure | None:
        unrefreshed, error = marks.of_operation(session, self.record.id)
        if unrefreshed:
            return Hold(WaitKind.REFRESHES, error and f"they fail with an error ({error})", is_private=True)
        return super().why_unfinished(session)

    def sql(self, condition: str, span: Range | None = None) -> str:
        return f"SELECT FROM {self.walker.source} WHERE {condition}"

    def look_ahead(self, span: Range, rows: int) -> Chunk:
        if self._refusal:
            raise DatabaseError(str(self._refusal), "55000")
        if not (url := self._replica_url):
            return self._compare(self.context.connection, span, rows)
        conflicts = 0
        while True:
            try:
                self._replica = self._replica or Connection(expand(url, "replica_url"))
                return self._compare(self._replica, span, rows)
            except InvalidOption as error:
                raise MustWait(Hold(WaitKind.REPLICA, str(error))) from None
            except DatabaseError as error:
                if error.sqlstate in ("40001", "40P01"):
                    # A recovery conflict cancelled the query. A shorter comparison is more likely to succeed.
                    self.close()
                    conflicts += 1
                    rows = max(rows // 4, 1)
                    if conflicts <= _MOST_CONFLICTS:
                        continue
                # The primary has just accepted the same query, so a replica that lacks a table is lagging.
                if classify(error) in (ErrorKind.TRANSIENT, ErrorKind.LOCKED) or error.sqlstate.startswith(
                    "42"
                ):
                    raise MustWait(Hold(WaitKind.REPLICA, str(error))) from None
                raise

    def _compare(self, connection: Connection, span: Range, rows: int) -> Chunk:
        settings = {
            **self.record.settings,
            **SETTINGS,
            "statement_timeout": f"{_STATEMENT_TIMEOUT}s",
        }
        connection.reply_timeout = max(connection.reply_timeout, 2 * _STATEMENT_TIMEOUT + 20)
        watchdog = threading.Timer(2 * _STATEMENT_TIMEOUT + 10, connection.abort)
        watchdog.start()
        try:
            with connection.transaction(settings, WALKING, read_only=True):
                chunk = self.walker.next_chunk(connection, span, rows)
                connection.run(after_walking(settings))
                # The first and the last range are open-ended, for rows whose owner is gone.
                ends = {} if span.includes_low else {"after": span.low[0]}
                ends |= {} if chunk.span.high == self._last_key else {"to": chunk.span.high[0]}
                self._drift = self._comparison.drift(connection, {self._spec.swept: ends}, self._spec.swept)
        finally:
            watchdog.cancel()
        return chunk

    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        """Marks the rows that differ, and returns their number as the batch's rows changed."""
        rows, values = self._drift
        starts = range(0, len(values), _VALUES_IN_A_MARK)
        scopes = [{self._spec.swept: values[at : at + _VALUES_IN_A_MARK]} for at in starts]
        marks.add_scopes(transaction, self._spec.target, scopes, is_background=True, operation=self.record.id)
        return rows

    def close(self) -> None:
        if self._replica:
            self._replica.close()
            self._replica = None
