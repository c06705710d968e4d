"""Queues a recurring entry's work when its time has come."""

import logging
from dataclasses import dataclass

from bgops.config import Database, Recurring
from bgops.db.errors import as_refusal, skip_if_locked
from bgops.db.session import LOCAL_BOOKKEEPING, Connection, Session
from bgops.errors import Refused
from bgops.executor import statuses
from bgops.log import Log
from bgops.pacing.clock import next_tick
from bgops.planning.imported import Imported
from bgops.schema.version import require_schema
from bgops.statuses import Status
from bgops.store import control, marks, notifications

_RETRY_IF_LOCKED = 2.0
# The first tick loads the parser while its transaction is open.
_SETTINGS = {**LOCAL_BOOKKEEPING, "idle_in_transaction_session_timeout": "15s"}


@dataclass(frozen=True)
class Ticker:
    database: Database
    imported: Imported
    entry: Recurring

    def __call__(self, connection: Connection, log: Log, now: float) -> float:
        """Queues one run, however many ticks were missed. Returns the time of the next tick."""
        entry = self.entry
        with skip_if_locked(), connection.transaction(_SETTINGS):
            # After an upgrade, the tick is left to a runner that can use the schema.
            require_schema(connection)
            last = control.lock_recurring(connection, entry)
            due = next_tick(entry.cron, entry.zone, last.ticked_at)
            if due > last.now:
                return due
            operation = error = None
            if last.status is not None and (last.status.goes_on or last.status is Status.PAUSED):
                reason = f"operation {last.operation_id} is {last.status}"
                log.event("tick skipped", recurring=entry.name, reason=reason)
            elif error := self._missing_code():
                # The tick stays due, for a runner that has the code.
                self._announce(connection, log, error, last.error, self._code)
                control.record_tick(connection, entry, last.ticked_at, None, error)
                return next_tick(entry.cron, entry.zone, last.now)
            else:
                try:
                    with as_refusal():
                        operation = self._enqueue(connection)
                except Refused as refusal:
                    error = str(refusal)
                    self._announce(connection, log, error, last.error)
            if operation:
                if last.operation_id and last.status is Status.FAILED:
                    statuses.steer(connection, last.operation_id, "cancel")
                log.event("enqueued", operation=operation, recurring=entry.name)
            control.record_tick(connection, entry, last.now, operation, error)
            return next_tick(entry.cron, entry.zone, last.now)
        return now + _RETRY_IF_LOCKED

    def _announce(
        self, session: Session, log: Log, error: str, earlier: str | None, code: str | None = None
    ) -> None:
        notifications.record_refusal(session, self.entry.name, code)
        if error != earlier:
            log.event("tick refused", logging.ERROR, recurring=self.entry.name, reason=error)

    @property
    def _code(self) -> str:
        """As runners list what they have imported."""
        return (
            marks.reconciler_target(self.entry.subject)
            if self.entry.kind == "reconcile"
            else self.entry.subject
        )

    def _missing_code(self) -> str | None:
        look_up = {"handler": self.imported.handler, "reconcile": self.imported.reconciler}.get(
            self.entry.kind
        )
        try:
            if look_up:
                look_up(self.entry.subject)
        except Refused as refusal:
            return str(refusal)
        return None

    def _enqueue(self, connection: Connection) -> int:
        # The parser is slow to load, and most runners have no recurring entry.
        from bgops.planning import recurring

        return recurring.enqueue(connection, self.entry, self.imported, self.database)
