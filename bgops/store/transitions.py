"""Changes an operation's status. Only `bgops.executor.statuses` may import this, as it makes those decisions."""

from dataclasses import dataclass

from bgops.db.encoding import storable
from bgops.db.session import Session
from bgops.errors import Conflict, DatabaseError
from bgops.statuses import Status
from bgops.store.operations import client
from bgops.waits import WaitKind


@dataclass(frozen=True)
class Transition:
    status: Status
    reason: str | None = None
    logged: str | None = None  # the reason without any row's values, where that differs
    wait_kind: WaitKind | None = None
    hold: float | None = None  # seconds until a held operation is tried again
    paused_by: str = "person"


def apply(session: Session, operation: int, change: Transition) -> bool:
    """Returns False, and does nothing, if the table `bgops.transitions` does not allow the change."""
    return bool(
        session.value(
            "operations.set_status",
            id=operation,
            status=int(change.status),
            reason=change.reason and storable(session, change.reason),
            kind=change.wait_kind and change.wait_kind.label,
            hold=change.hold,
            paused_by=change.paused_by,
            client=client(),
        )
    )


def steer(session: Session, operation: int, command: str) -> str:
    try:
        return str(session.value("operations.steer", id=operation, command=command, client=client()))
    except DatabaseError as error:
        if error.sqlstate != "P0001":
            raise
        raise Conflict(f"{error}; {error.hint}") from None


def begin_probing(session: Session, operation: int, partition: int) -> None:
    """Takes a held operation out of the queue while a slot finds out whether it can go on."""
    session.rows("scheduling.begin_probing", id=operation, partition=partition)
