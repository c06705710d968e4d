"""A sweep's batch: compares a range on the replica, and marks what differs for the primary to look at."""

import logging
import threading
from collections.abc import Sequence
from functools import lru_cache

from bgops.config import Database, expand
from bgops.db.failures import Trouble, trouble
from bgops.db.session import Connection
from bgops.errors import DatabaseError, InvalidOption, Refused
from bgops.keys.key import Range
from bgops.keys.walk import WALKING, Step, after_walking
from bgops.log import Log
from bgops.reconciler.definition import Reconciler, describe
from bgops.reconciler.fitting import fit
from bgops.reconciler.refresher import SETTINGS
from bgops.store import jobs, marks
from bgops.store.operations import Record
from bgops.work.protocol import Hold, Timed, Work

NO_REPLICA = "no replica_url is configured, so the sweep compares on the primary"

# It holds no lock that the application could want, so a comparison may take longer than a batch's deadline.
_LONGEST = 30
_VALUES_IN_A_MARK = 100
_CONFLICTS = 3


@lru_cache
def _warn_once(log: Log, url: str | None, operation: int) -> None:
    """Once in each process, however many turns and slots the sweep has. The URL tells databases apart."""
    log.event("warning", logging.WARNING, operation=operation, reason=NO_REPLICA)


class SweepWork(Work):
    def __init__(
        self, reconciler: Reconciler, record: Record, primary: Connection, database: Database, log: Log
    ) -> None:
        self._description = describe(reconciler)
        self._record, self._primary, self._database = record, primary, database
        try:
            with primary.transaction(SETTINGS):
                self._comparison = fit(primary, self._description)
        except Refused as refusal:
            self._refusal: Refused | None = refusal
        else:
            self._refusal = None
        self._last_key = jobs.last_key(primary, record)
        self._replica: Connection | None = None
        self._drift: tuple[int, list[str]] = 0, []
        if not database.replica_url:
            _warn_once(log, database.url, record.id)

    def sql(self, condition: str) -> str:
        return f"SELECT FROM {self._record.walk.source} WHERE {condition}"

    def look_ahead(self, span: Range, rows: int) -> Step:
        if self._refusal:
            raise DatabaseError(str(self._refusal), "55000")
        if not self._database.replica_url:
            return self._compare(self._primary, span, rows)
        conflicts = 0
        while True:
            try:
                self._replica = self._replica or Connection(expand(self._database.replica_url, "replica_url"))
                return self._compare(self._replica, span, rows)
            except InvalidOption as error:
                raise Hold(f"its replica: {error}") from None
            except DatabaseError as error:
                if error.sqlstate in ("40001", "40P01"):
                    # Recovery cancelled it. A shorter comparison is more likely to get through.
                    self.close()
                    conflicts += 1
                    rows = max(rows // 4, 1)
                    if conflicts <= _CONFLICTS:
                        continue
                # The primary has just taken the same query, so a replica that lacks a table is behind.
                if trouble(error) in (Trouble.PASSING, Trouble.LOCKED) or error.sqlstate.startswith("42"):
                    raise Hold(f"its replica: {error}") from None
                raise

    def _compare(self, connection: Connection, span: Range, rows: int) -> Step:
        settings = {**self._record.settings, **SETTINGS, "statement_timeout": f"{_LONGEST}s"}
        connection.patience = max(connection.patience, 2 * _LONGEST + 20)
        watchdog = threading.Timer(2 * _LONGEST + 10, connection.cut)
        watchdog.start()
        try:
            with connection.transaction(settings, WALKING, read_only=True):
                step = self._record.walk.step(connection, span, rows)
                connection.run(after_walking(settings))
                # The first and the last range are open-ended, for rows whose owner is gone.
                ends = {} if span.includes_low else {"after": span.low[0]}
                ends |= {} if step.span.high == self._last_key else {"to": step.span.high[0]}
                self._drift = self._comparison.drift(
                    connection, {self._description.swept: ends}, self._description.swept
                )
        finally:
            watchdog.cancel()
        return step

    def run(self, transaction: Timed, step: Step, conditions: Sequence[str]) -> int:
        """The rows that it counts as changed are the drift that it found."""
        rows, values = self._drift
        starts = range(0, len(values), _VALUES_IN_A_MARK)
        scopes = [{self._description.swept: values[at : at + _VALUES_IN_A_MARK]} for at in starts]
        marks.add_scopes(
            transaction, self._description.target, scopes, is_background=True, operation=self._record.id
        )
        return rows

    def close(self) -> None:
        if self._replica:
            self._replica.close()
            self._replica = None
