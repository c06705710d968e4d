"""Reads several databases for `list`, the dashboard and the metrics, so that one being down holds up no other."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from bgops import options
from bgops.config import Database
from bgops.db.quoting import Sql, identifier
from bgops.db.session import BOOKKEEPING, Connection, Row, Session
from bgops.errors import DatabaseError, Error
from bgops.pacing.clock import next_tick
from bgops.registry import census
from bgops.registry import table as registry_table
from bgops.schema.version import require_schema
from bgops.store import overview

T = TypeVar("T")

# This is half of Prometheus's default scrape timeout.
_TIMEOUT = 5
_REMOVED_ENTRY_SHOWN_FOR = 24 * 3600
_SETTINGS = {**BOOKKEEPING, "statement_timeout": f"{_TIMEOUT}s", "TimeZone": "UTC"}


class _Reading(threading.Thread, Generic[T]):
    def __init__(self, database: Database, read: Callable[[Session, Database], T]) -> None:
        super().__init__(name=f"reading {database.name}", daemon=True)
        self._database, self._read = database, read
        self._connection: Connection | None = None
        self._is_abandoned = False
        self.result: Future[T] = Future()
        self.start()

    def run(self) -> None:
        try:
            with Connection(self._database.url or "") as self._connection:
                if self._is_abandoned:
                    return
                with self._connection.transaction(_SETTINGS, overview.PLANNING, read_only=True):
                    require_schema(self._connection)
                    self.result.set_result(self._read(self._connection, self._database))
        except Exception as error:
            self.result.set_exception(error)

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._connection:
            self._connection.abort()


class Watcher:
    def __init__(self) -> None:
        self._overdue: dict[str, threading.Thread] = {}

    def read(
        self, databases: Sequence[Database], read: Callable[[Session, Database], T]
    ) -> dict[str, T | Error]:
        """Returns each database's answer or error. It skips a database whose earlier read still hangs."""
        timed_out = DatabaseError(f"it did not answer within {_TIMEOUT} seconds")
        answers: dict[str, T | Error] = {database.name: timed_out for database in databases}
        readings = {d.name: _Reading(d, read) for d in databases if not self._is_hanging(d.name)}
        deadline = time.monotonic() + _TIMEOUT
        for name, reading in readings.items():
            try:
                answers[name] = reading.result.result(max(deadline - time.monotonic(), 0))
            except Error as error:
                answers[name] = error
            except TimeoutError:
                reading.abandon()
                self._overdue[name] = reading
        return answers

    def _is_hanging(self, name: str) -> bool:
        return name in self._overdue and self._overdue[name].is_alive()


def recurring_entries(session: Session, database: Database, vitals: overview.Vitals) -> list[Row]:
    """The config's entries or, if it has none, those that runners have recorded. `due_in` is in seconds."""
    stored = {row["name"]: row for row in overview.recurring(session)}
    unticked: Row = {"ticked_at": vitals.now, "operation_id": None, "status": None, "error": None}
    configured: list[Row] = [
        stored.get(entry.name, unticked)
        | {"name": entry.name, "cron": entry.cron, "timezone": entry.zone.key}
        for entry in database.recurring
    ]
    entries = []
    for row in configured or stored.values():
        due_in = next_tick(row["cron"], options.time_zone(row["timezone"]), row["ticked_at"]) - vitals.now
        # A runner that had the entry would have run it, or recorded why it could not.
        was_passed_over = vitals.runner_seen_age is not None and vitals.runner_seen_age + 60 < -due_in
        is_removed = was_passed_over and not configured and row["error"] is None
        if not is_removed or -due_in < _REMOVED_ENTRY_SHOWN_FOR:
            entries.append(row | {"due_in": due_in, "is_removed": is_removed})
    return entries


def refused_entries(session: Session, database: Database) -> list[Row]:
    """One that was removed from the config while it was refused keeps its error, and is left out after a while."""
    return [
        each
        for each in recurring_entries(session, database, overview.vitals(session))
        if each["error"] and (database.recurring or -each["due_in"] < _REMOVED_ENTRY_SHOWN_FOR)
    ]


def registries_and_reconcilers(session: Session) -> tuple[list[Row], list[Row]]:
    """The registries, each with its `census` or else an `error`, and the reconcilers."""
    found = overview.targets(session)
    registries = [row | _census(session, row["relation"]) for row in found if row["kind"] == "registry"]
    return registries, [row for row in found if row["kind"] == "reconciler"]


def registry_failures(session: Session, name: str, limit: int) -> list[Row] | None:
    """Up to `limit` failed syncs, and as many failed verifications. None if there is no such registry."""
    if (label := overview.registry_table(session, name)) is None:
        return None
    table, key, _ = registry_table.find(session, label, ("state", "verification_state"))
    source = Sql(identifier(table.schema, table.name))
    return session.rows("registry.failures", table=source, key=Sql(identifier(key)), limit=limit)


def _census(session: Session, relation: int | None) -> Row:
    if relation is None:
        return {"census": None, "error": "no runner has imported it yet"}
    try:
        return {"census": census.take(session, relation)}
    except DatabaseError as error:
        return {"census": None, "error": str(error)}
