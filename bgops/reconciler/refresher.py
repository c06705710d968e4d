"""Refreshes one reconciler's marked scopes, in one process.

Scopes overlap, so a refresh takes the reconciler's lock and compares in a later statement, with a later
snapshot: an older answer can never be written over a newer. That lock is also the reconciler's own pool, of
one, so no backfill stands between a mark and its refresh.
"""

import logging
from collections.abc import Callable, Sequence

from bgops.db.failures import Trouble, describe, trouble, without_values
from bgops.db.session import BOOKKEEPING, Connection, Row
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.reconciler.comparison import Comparison, Scope
from bgops.reconciler.definition import Reconciler
from bgops.store import marks
from bgops.work.service import Round, Service

_LONGEST = 600
# A policy that hid rows from the query would have them deleted from the table.
SETTINGS = {**BOOKKEEPING, "row_security": "off", "jit": "off", "standard_conforming_strings": "on"}
_REFRESH = {**SETTINGS, "lock_timeout": "100ms", "statement_timeout": f"{_LONGEST}s"}

_MERGED = 200
_POLL = 0.2
_QUICK_RETRIES = 10


def merged(due: Sequence[Row]) -> tuple[list[str], Scope]:
    """The first mark, joined by others that list values of the same one column. One that has failed goes alone."""
    first = due[0]

    def column(mark: Row) -> str | None:
        (name, values), *others = mark["scope"].items() or [(None, None)]
        is_plain = not (others or mark["attempts"] or mark["is_background"]) and isinstance(values, list)
        return name if is_plain else None

    if (name := column(first)) is None:
        return [first["key"]], first["scope"]
    joined = [mark for mark in due if column(mark) == name]
    values = dict.fromkeys(value for mark in joined for value in mark["scope"][name])
    return list({mark["key"] for mark in joined}), {name: list(values)}


class Refresher(Service):
    def __init__(self, reconciler: Reconciler, log: Log, on_sweep_done: Callable[[], None]) -> None:
        self._reconciler, self._log, self._on_sweep_done = reconciler, log, on_sweep_done
        self._target = f"reconciler:{reconciler.name}"
        self._comparison: Comparison | None = None

    def begin(self, connection: Connection) -> None:
        connection.patience = _LONGEST + 20
        self._compare_anew(connection)

    def _compare_anew(self, connection: Connection) -> Comparison:
        reconciler = self._reconciler
        with connection.transaction(SETTINGS):
            self._comparison = Comparison(
                connection, reconciler._table, reconciler._key, reconciler._expected
            )
        return self._comparison

    def round(self, connection: Connection, *, stopping: bool, thorough: bool) -> Round:
        if stopping or not marks.due_scopes(connection, self._target, 1):
            return Round(is_idle=True, wait=_POLL)
        comparison = self._comparison or self._compare_anew(connection)
        due: list[Row] = []
        try:
            with connection.transaction(_REFRESH):
                if not marks.lock(connection, self._target):
                    return Round(is_idle=True, wait=_POLL)
                if not (due := marks.due_scopes(connection, self._target, _MERGED)):
                    return Round(is_idle=True, wait=_POLL)
                keys, scope = merged(due)
                count, sweeps = marks.take_scopes(connection, self._target, keys)
                written, parts = comparison.write(connection, scope)
                # The parts of a very large scope let the application's later marks go first.
                marks.add_scopes(
                    connection, self._target, parts, is_background=True, operation=max(sweeps, default=None)
                )
                marks.count_refresh(connection, self._reconciler.name, written)
                marks.wake_operations(connection, sweeps)
        except DatabaseError as error:
            if not due or connection.driver.closed or error.sqlstate == "25006":
                raise
            return self._postpone(connection, due, error)
        self._log.event("refreshed", reconciler=self._reconciler.name, marks=count, rows_written=written)
        if sweeps:
            self._on_sweep_done()
        return Round(is_idle=False, wait=0)

    def _postpone(self, connection: Connection, due: Sequence[Row], error: DatabaseError) -> Round:
        """A mark is never dropped. It waits, so that it holds up no other."""
        keys, attempts = merged(due)[0], due[0]["attempts"]
        is_passing = trouble(error) in (Trouble.LOCKED, Trouble.PASSING) and attempts < _QUICK_RETRIES
        wait = 0.0 if len(keys) > 1 or is_passing else backoff(attempts + 1, first=2.0, longest=60.0)
        with connection.transaction():
            marks.postpone(connection, self._target, keys, wait, describe(error) if wait else None)
        if wait:
            # The table or the query's columns may have changed.
            self._comparison = None
            self._log.event(
                "refresh failed",
                logging.ERROR,
                reconciler=self._reconciler.name,
                reason=without_values(error),
            )
        return Round(is_idle=False, wait=0)
