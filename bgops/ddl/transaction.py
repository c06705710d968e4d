"""A transaction that changes the schema."""

import hashlib
from collections.abc import Mapping

from bgops.db.deadline import DeadlineSession
from bgops.db.quoting import set_local
from bgops.db.session import Connection, Result, Session
from bgops.store.operations import Record


class Transaction(Session):
    """Its deadline begins with the first statement that could keep the application waiting."""

    def __init__(self, connection: Connection, record: Record, deadline: float) -> None:
        self.connection, self.record, self._deadline = connection, record, deadline
        self._session: Session = connection
        self._settings: Mapping[str, str] = {}
        self.rows_changed = 0

    def start_clock(self) -> None:
        if self._session is self.connection:
            self._session = DeadlineSession(self.connection, self._deadline)

    def switch_to(self, settings: Mapping[str, str]) -> None:
        """Takes up what the file has SET by some line."""
        if text := switching(self.record.settings, self._settings, settings):
            self.run(text)
        self._settings = settings

    def run(self, text: str) -> Result:
        return self._session.run(text)


def switching(usual: Mapping[str, str], before: Mapping[str, str], after: Mapping[str, str]) -> str | None:
    return None if before == after else set_local({**{name: usual.get(name) for name in before}, **after})


def private_name(operation: int, *about: object) -> str:
    """For what an operation makes before it has its own name. Whatever has this name has the same definition."""
    return f"bgops_{operation}_{hashlib.sha256(repr(about).encode()).hexdigest()[:8]}"
