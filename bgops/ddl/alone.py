"""Runs a statement that can have no transaction."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from bgops.db.quoting import set_session
from bgops.db.settings import for_reading
from bgops.errors import DatabaseError
from bgops.steps.protocol import Worker
from bgops.store.operations import Record
from bgops.waits import Hold, MustWait, WaitKind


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
        connection.run(set_session({row["name"]: row["value"] for row in wanted}))
    try:
        yield
    finally:
        with suppress(DatabaseError), connection.without_transaction_role():
            connection.run(set_session({row["name"]: row["value"] for row in usual}))
