"""Refreshes one reconciler's marked scopes, in one process.

Scopes overlap, so a refresh first takes the reconciler's lock and then compares in a separate statement,
which gets a newer snapshot. An older result therefore never overwrites a newer one. The lock also acts as the
reconciler's own pool of one slot, so a refresh never waits for a backfill's slot.
"""

import logging
import time
from collections.abc import Callable, Sequence

from bgops.db.errors import ErrorKind, classify, skip_if_locked, with_hint, without_values
from bgops.db.session import BOOKKEEPING, Connection, Row
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.reconciler.columns import Scope
from bgops.reconciler.comparison import Comparison
from bgops.reconciler.definition import Reconciler, spec_of
from bgops.reconciler.fitting import fit
from bgops.reconciler.writer import RowTooSlow, Writer
from bgops.steps.service import Round, Service
from bgops.store import marks

_STATEMENT_TIMEOUT = 600
# Row security is off, because rows that a policy hid from the query would be deleted from the table.
SETTINGS = {**BOOKKEEPING, "row_security": "off", "jit": "off", "standard_conforming_strings": "on"}
# This statement timeout is the comparison's. The writes have a much shorter one of their own.
_REFRESH = {**SETTINGS, "lock_timeout": "20ms", "statement_timeout": f"{_STATEMENT_TIMEOUT}s"}

_MERGED_MARKS = 200
_MERGED_VALUES = 1000
# Each refresh has a fixed cost, so the marks of a running sweep are collected for this many seconds.
_GATHERING = 10.0
_POLL = 0.05
# For this many attempts (about three seconds), a lock timeout is not reported as a failure, and `schedule`
# keeps running until the retry.
_QUICK_RETRIES = 5
_FIRST_WAIT, _LONGEST_WAIT = 2.0, 60.0
# Until a scope has failed more often than this, a new mark has it tried again at once.
_PROMPT_RETRIES = 3


def _merged(due: Sequence[Row]) -> tuple[list[str], Scope]:
    """Merges the first mark with others that list values of the same single column."""
    first = due[0]
    if (name := _mergeable_by(first)) is None:
        return [first["key"]], first["scope"]
    keys, values = {first["key"]}, set(first["scope"][name])
    for mark in due:
        is_alike = _mergeable_by(mark) == name and mark["operation_id"] == first["operation_id"]
        if is_alike and len(values) + len(mark["scope"][name]) <= _MERGED_VALUES:
            keys.add(mark["key"])
            values.update(mark["scope"][name])
    return list(keys), {name: sorted(values)}


def _mergeable_by(mark: Row) -> str | None:
    """Returns the mark's only column, or None if the mark must be refreshed alone.

    A mark with attempts is never merged: it has either failed or is part of a scope that was too large.
    """
    if mark["attempts"] or len(mark["scope"]) != 1:
        return None
    return str(next(iter(mark["scope"])))


class Refresher(Service):
    _comparison: Comparison

    def __init__(self, reconciler: Reconciler, log: Log, on_sweep_done: Callable[[], None]) -> None:
        self._spec, self._log, self._on_sweep_done = spec_of(reconciler), log, on_sweep_done
        self._stays_until = 0.0
        self._writer = Writer(self._spec.name)

    def begin(self, connection: Connection) -> None:
        connection.reply_timeout = _STATEMENT_TIMEOUT + 20
        with connection.transaction(SETTINGS):
            self._comparison = fit(connection, self._spec)

    def round(self, connection: Connection, *, stopping: bool, thorough: bool) -> Round:
        is_done = stopping or time.monotonic() > self._stays_until
        if stopping or not marks.exist(connection, self._spec.target) or not self._due(connection, 1):
            self._writer.reset_size()
            return Round(is_idle=is_done, wait=_POLL)
        if not self._comparison.is_current(connection):
            self.begin(connection)
        if not self._refresh(connection):
            return Round(is_idle=is_done, wait=_POLL)
        return Round(is_idle=False, wait=0)

    def _due(self, connection: Connection, limit: int) -> list[Row]:
        due = marks.due_scopes(connection, self._spec.target, limit)
        is_gathering = due and due[0]["is_being_swept"] and due[0]["age"] < _GATHERING
        return [] if is_gathering else due

    def _after_backoff(self, connection: Connection, due: Sequence[Row]) -> list[Row]:
        """Returns the marks that are still due once new marks of failing scopes have taken on their backoff."""
        joined = marks.join_failing(
            connection,
            self._spec.target,
            {mark["key"] for mark in due},
            prompt=_PROMPT_RETRIES,
            first=_FIRST_WAIT,
            longest=_LONGEST_WAIT,
        )
        updated = (mark | joined.get(mark["id"], {"is_due": True}) for mark in due)
        return [mark for mark in updated if mark["is_due"]]

    def _refresh(self, connection: Connection) -> bool:
        """Refreshes the next due scope. Returns False if none was due, or another process holds the lock."""
        name, target = self._spec.name, self._spec.target
        ids: list[int] = []
        due: list[Row] = []
        try:
            with connection.transaction(_REFRESH):
                due = self._due(connection, _MERGED_MARKS) if marks.lock(connection, target) else []
                if not due:
                    return False
                if not (due := self._after_backoff(connection, due)):
                    return True
                keys, scope = _merged(due)
                ids, makers = marks.take_scopes(connection, target, keys)
                written, parts = self._writer.write(connection, self._comparison, scope)
                # The parts of an oversized scope are background marks, so the application's later marks go
                # first. Every sweep that waited for the scope now waits for its parts.
                for maker in makers:
                    marks.add_scopes(
                        connection, target, parts, is_background=True, operation=maker, attempts=1
                    )
        except DatabaseError as error:
            if not due or connection.driver.closed or error.sqlstate == "25006":
                raise
            self._postpone(connection, due, ids or [mark["id"] for mark in due], error)
            return True
        self._log.event("refreshed", reconciler=name, marks=len(ids), rows_written=written)
        sweeps = [maker for maker in makers if maker is not None]
        if sweeps:
            # This runs after the commit, so that waiting for the sweep's row cannot undo the refresh or
            # prolong its locks.
            with skip_if_locked(), connection.transaction():
                marks.wake_operations(connection, sweeps)
            self._on_sweep_done()
        return True

    def _postpone(
        self, connection: Connection, due: Sequence[Row], ids: Sequence[int], error: DatabaseError
    ) -> None:
        """Schedules a retry with backoff, so that the marks do not block others. A scope is never dropped."""
        target, keys, attempts = self._spec.target, _merged(due)[0], due[0]["attempts"] + 1
        # A busy server can make any row slow for a moment.
        is_slow = isinstance(error, RowTooSlow)
        is_transient = is_slow or classify(error) in (ErrorKind.LOCKED, ErrorKind.TRANSIENT)
        has_failed = len(keys) == 1 and (not is_transient or attempts > _QUICK_RETRIES)
        first = 0.1 if is_transient else _FIRST_WAIT
        wait = 0.0 if len(keys) > 1 else backoff(attempts, first=first, longest=_LONGEST_WAIT)
        with skip_if_locked(), connection.transaction():
            marks.postpone(connection, target, keys, ids, wait, with_hint(error) if has_failed else None)
        if not has_failed:
            self._stays_until = max(self._stays_until, time.monotonic() + wait)
            return
        self._log.event(
            "refresh failed", logging.ERROR, reconciler=self._spec.name, reason=without_values(error)
        )
        if not is_transient:
            # The query's columns may have changed, or the table's.
            self.begin(connection)
