"""A transaction that changes the schema, and statements that can have no transaction."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

from bgops.db.deadline import DeadlineSession
from bgops.db.quoting import literal, set_local
from bgops.db.session import Connection, Result, Session
from bgops.db.settings import for_reading
from bgops.errors import DatabaseError
from bgops.steps.protocol import Worker
from bgops.store.operations import Record
from bgops.waits import Hold, MustWait, WaitKind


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


def run_alone(worker: Worker, record: Record, text: str) -> None:
    """Only a session's settings reach such a statement. Behind a pooler those would reach another client instead."""
    connection = worker.connection
    is_direct = connection.value("health.is_direct", pid=connection.driver.info.backend_pid)
    if not is_direct:
        with connection.transaction(for_reading(record.settings), read_only=True):
            wanted = connection.value("ddl.meaning_of_names")
        if connection.value("ddl.meaning_of_names") != wanted:
            raise MustWait(
                Hold(WaitKind.POOLER, f"it has no transaction, and needs the settings {wanted}", 30.0)
            )
        if timeouts := connection.rows("health.timeouts"):
            raise MustWait(Hold(WaitKind.POOLER, f"the role's {timeouts[0]['name']} would cancel it", 30.0))
    with (
        _for_the_session(worker, record) if is_direct else nullcontext(),
        worker.long_statement(WaitKind.INTERRUPTED),
        connection.without_transaction_role(),
        connection.interruptible(),
    ):
        connection.run(text)


@contextmanager
def _for_the_session(worker: Worker, record: Record) -> Iterator[None]:
    connection = worker.connection
    with connection.transaction({**record.settings, "application_name": worker.slot.tag, "lock_timeout": 0}):
        connection.rows("staging.lift_limits")
        names = [
            *record.settings,
            "application_name",
            "lock_timeout",
            "statement_timeout",
            "transaction_timeout",
        ]
        wanted = connection.rows(
            "ddl.present_settings", names=[*names, "client_connection_check_interval", "role"]
        )
    with connection.without_transaction_role():
        usual = connection.rows("ddl.present_settings", names=[row["name"] for row in wanted])
        connection.run(_setting(wanted))
    try:
        yield
    finally:
        with suppress(DatabaseError), connection.without_transaction_role():
            connection.run(_setting(usual))


def _setting(rows: list[dict[str, str]]) -> str:
    return "SELECT " + ", ".join(
        f"set_config({literal(row['name'])}, {literal(row['value'])}, false)" for row in rows
    )
