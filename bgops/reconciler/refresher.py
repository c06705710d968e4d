"""Refreshes one reconciler's marked scopes, in one process.

Scopes overlap, so a refresh takes the reconciler's lock and compares in a later statement, with a later
snapshot: an older answer can never be written over a newer. That lock is also the reconciler's own pool, of
one, so no backfill stands between a mark and its refresh.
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
from bgops.store import marks
from bgops.work.service import Round, Service

_LONGEST = 600
# A policy that hid rows from the query would have them deleted from the table.
SETTINGS = {**BOOKKEEPING, "row_security": "off", "jit": "off", "standard_conforming_strings": "on"}
# The comparison may be long, so no deadline bounds the statement. Instead it hardly waits for a lock.
_REFRESH = {**SETTINGS, "lock_timeout": "20ms", "statement_timeout": f"{_LONGEST}s"}

_MERGED_MARKS = 200
_MERGED_VALUES = 1000
# A refresh has a cost whatever its size, so what a running sweep finds is gathered for this many seconds.
_GATHERING = 10.0
_POLL = 0.05
# For this many attempts, some three seconds, a lock is no failure, and `schedule` stays for the next try.
_QUICK_RETRIES = 5


def _merged(due: Sequence[Row]) -> tuple[list[str], Scope]:
    """The first mark, joined by others that list values of the same one column."""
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
    """One that has been tried goes alone: it has failed, or is a part of a scope that was too large."""
    if mark["attempts"] or len(mark["scope"]) != 1:
        return None
    return str(next(iter(mark["scope"])))


class Refresher(Service):
    _comparison: Comparison

    def __init__(self, reconciler: Reconciler, log: Log, on_sweep_done: Callable[[], None]) -> None:
        self._spec, self._log, self._on_sweep_done = spec_of(reconciler), log, on_sweep_done
        self._stays_until = 0.0

    def begin(self, connection: Connection) -> None:
        connection.reply_timeout = _LONGEST + 20
        with connection.transaction(SETTINGS):
            self._comparison = fit(connection, self._spec)

    def round(self, connection: Connection, *, stopping: bool, thorough: bool) -> Round:
        is_done = stopping or time.monotonic() > self._stays_until
        if stopping or not marks.exist(connection, self._spec.target) or not self._due(connection, 1):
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

    def _refresh(self, connection: Connection) -> bool:
        """Returns whether there was a scope for this process to try."""
        name, target = self._spec.name, self._spec.target
        due: list[Row] = []
        try:
            with connection.transaction(_REFRESH):
                due = self._due(connection, _MERGED_MARKS) if marks.lock(connection, target) else []
                if not due:
                    return False
                keys, scope = _merged(due)
                count, sweeps = marks.take_scopes(connection, target, keys)
                written, parts = self._comparison.write(connection, scope)
                # The parts of a very large scope let the application's later marks go first.
                marks.add_scopes(
                    connection,
                    target,
                    parts,
                    is_background=True,
                    operation=max(sweeps, default=None),
                    attempts=1,
                )
                marks.count_refresh(connection, name, written)
        except DatabaseError as error:
            if not due or connection.driver.closed or error.sqlstate == "25006":
                raise
            self._postpone(connection, due, error)
            return True
        self._log.event("refreshed", reconciler=name, marks=count, rows_written=written)
        if sweeps:
            # After the commit, so that a wait for the sweep's row neither undoes a refresh nor keeps its locks.
            with skip_if_locked(), connection.transaction():
                marks.wake_operations(connection, sweeps)
            self._on_sweep_done()
        return True

    def _postpone(self, connection: Connection, due: Sequence[Row], error: DatabaseError) -> None:
        """A mark is never dropped. It waits, so that it holds up no other."""
        keys, attempts = _merged(due)[0], due[0]["attempts"] + 1
        is_transient = classify(error) in (ErrorKind.LOCKED, ErrorKind.TRANSIENT)
        has_failed = len(keys) == 1 and (not is_transient or attempts > _QUICK_RETRIES)
        wait = 0.0 if len(keys) > 1 else backoff(attempts, first=0.1 if is_transient else 2.0, longest=60.0)
        with connection.transaction():
            marks.postpone(
                connection, self._spec.target, keys, wait, with_hint(error) if has_failed else None
            )
        if not has_failed:
            self._stays_until = max(self._stays_until, time.monotonic() + wait)
            return
        self._log.event(
            "refresh failed", logging.ERROR, reconciler=self._spec.name, reason=without_values(error)
        )
        if not is_transient:
            # The query's columns may have changed, or the table's.
            self.begin(connection)
