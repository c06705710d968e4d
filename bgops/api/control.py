"""Pausing, resuming, cancelling, retrying and waiting for an operation."""

import time
from collections.abc import Callable

from bgops.config import Database
from bgops.db.errors import is_permanent, skip_if_locked
from bgops.db.session import LOCAL_BOOKKEEPING, Connection, Session
from bgops.errors import Conflict, DatabaseError
from bgops.executor import statuses
from bgops.runner.scheduler import OUTAGE
from bgops.statuses import Status
from bgops.store import control, jobs, leftovers, operations

# A person's command waits for longer than a frozen runner can keep its transaction open.
COMMAND_SETTINGS = {**LOCAL_BOOKKEEPING, "lock_timeout": "8s", "statement_timeout": "30s"}


def steer(connection: Connection, operation: int, command: str) -> str:
    """`pause`, `resume`, `cancel` or `retry`. Returns the status after it."""
    with connection.transaction(COMMAND_SETTINGS):
        status = statuses.steer(connection, operation, command)
    if command in ("pause", "cancel"):
        _await_batches(connection, operation)
    if command == "cancel":
        control.free_staged_rows(connection)
        leftovers.sweep(connection)
    return status


def switch(connection: Connection, *, paused: bool) -> None:
    with connection.transaction(COMMAND_SETTINGS):
        control.switch(connection, paused=paused)
    if paused:
        _await_batches(connection, None)


def _await_batches(connection: Connection, operation: int | None) -> None:
    """So that, as a rule, nothing more changes once the command has returned."""
    with skip_if_locked(), connection.transaction():
        jobs.await_batches(connection, operation)


def resume_for_run(session: Session, operation: int) -> None:
    """Lets `bgops run` continue an operation after a failure or a Ctrl-C, but not after any other pause."""
    record = operations.load(session, operation)
    if record.status is Status.FAILED:
        statuses.steer(session, operation, "retry")
    elif (
        record.paused_by == "interrupt"
        and (operations.lock(session, record) or {}).get("paused_by") == "interrupt"
    ) or (record.status is Status.HELD and not record.bounded):
        statuses.steer(session, operation, "resume")
    if obstacle := obstacle_ahead(session, operation):
        # --unordered does not lift an order that --after has asked for.
        can_leave = not operations.load(session, operation).after_ids
        raise Conflict(obstacle + (". If their order does not matter, give --unordered" if can_leave else ""))


def obstacle_ahead(session: Session, operation: int) -> str | None:
    for ahead, (status, _) in operations.line(session, operation).items():
        if ahead != operation and not status.goes_on:
            waiting = f"it would wait for operation {ahead}, which is {status}"
            if status is Status.FAILED:
                command = statuses.retry_command(operations.load(session, ahead))
                return f"{waiting}; unless you cancel that, first run {command}"
            return f"{waiting}; first run bgops resume {ahead}"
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
            if is_permanent(error) or time.monotonic() - well_at > OUTAGE:
                raise
            time.sleep(1)


def interrupt(connection: Connection, operation: int) -> None:
    with connection.transaction(COMMAND_SETTINGS):
        statuses.interrupt(connection, operation)
