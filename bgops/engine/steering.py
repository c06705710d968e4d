"""What people do to an operation that exists."""

import time
from collections.abc import Callable, Mapping

from bgops.config import Database
from bgops.db.failures import is_mistake, unless_busy
from bgops.db.session import BOOKKEEPING, Connection, Session
from bgops.engine.scheduler import OUTAGE
from bgops.errors import Conflict, DatabaseError
from bgops.pacing.governor import effective
from bgops.store import control, jobs, operations
from bgops.store.operations import Ending, Status

# A person's command waits out a frozen runner's transaction.
PATIENT = {**BOOKKEEPING, "lock_timeout": "8s", "statement_timeout": "30s"}


def steer(connection: Connection, operation: int, command: str) -> str:
    """`pause`, `resume`, `cancel` or `retry`. Returns the status after it."""
    with connection.transaction(PATIENT):
        status = operations.steer(connection, operation, command)
    if command in ("pause", "cancel"):
        _await_batches(connection, operation)
    return status


def switch(connection: Connection, *, paused: bool) -> None:
    with connection.transaction(PATIENT):
        control.switch(connection, paused=paused)
    if paused:
        _await_batches(connection, None)


def _await_batches(connection: Connection, operation: int | None) -> None:
    """So that, as a rule, nothing more changes once the command has returned."""
    with unless_busy(), connection.transaction():
        jobs.await_batches(connection, operation)


def tune(session: Session, operation: int, options: Mapping[str, str], database: Database) -> list[str]:
    """Returns warnings about the options."""
    from bgops.engine.planning import check_pacing

    record = operations.load(session, operation)
    if record.status.is_final:
        raise Conflict(f"operation {operation} is {record.status}, so it has no pace to tune")
    pacing = effective(record.defaults, database.defaults, {**record.options, **options})
    warnings = list(check_pacing(session, pacing, record.relation, record.table_name, database))
    operations.tune(session, operation, options)
    return warnings


def take_up(session: Session, operation: int) -> None:
    """Readies an operation to be worked here: after a failure or a Ctrl-C, but not after another pause."""
    record = operations.load(session, operation)
    if record.status is Status.FAILED:
        operations.steer(session, operation, "retry")
    elif (
        record.paused_by == "interrupt"
        and (operations.lock(session, record) or {}).get("paused_by") == "interrupt"
    ):
        operations.steer(session, operation, "resume")
    if obstacle := obstacle_ahead(session, operation):
        raise Conflict(obstacle)


def obstacle_ahead(session: Session, operation: int) -> str | None:
    for ahead, (status, _) in operations.line(session, operation).items():
        if ahead != operation and not status.goes_on:
            command = "retry" if status is Status.FAILED else "resume"
            return (
                f"it would wait for operation {ahead}, which is {status}; first run bgops {command} {ahead} or "
                f"bgops cancel {ahead}, or give --unordered if their order does not matter"
            )
    return None


def wait(database: Database, operation: int, seconds: float, watch: Callable[[Connection], None]) -> None:
    """Returns when the operation will get no further by itself, or the time is up. Rides out a failover."""
    began = well_at = time.monotonic()
    while time.monotonic() - began < seconds:
        try:
            with Connection(database.url or "") as connection:
                while time.monotonic() - began < seconds:
                    if not operations.can_go_on(operations.line(connection, operation)):
                        return
                    watch(connection)
                    well_at = time.monotonic()
                    time.sleep(0.2)
        except DatabaseError as error:
            if is_mistake(error) or time.monotonic() - well_at > OUTAGE:
                raise
            time.sleep(1)


def interrupt(connection: Connection, operation: int) -> None:
    with connection.transaction(PATIENT):
        operations.transition(connection, operation, Ending(Status.PAUSED, "Ctrl-C", pauser="interrupt"))
