"""`bgops.get`, `pause`, `resume`, `cancel` and `retry`, which work in the caller's transaction."""

from datetime import datetime
from typing import TypeAlias

from bgops.adapters import callers
from bgops.adapters.callers import Connectable
from bgops.db.session import Session
from bgops.errors import Conflict, InvalidOption
from bgops.executor import statuses
from bgops.schema.version import require_schema
from bgops.store import identities
from bgops.store.reports import Operation, report

Reference: TypeAlias = int | str | Operation


def get(conn: Connectable, operation: Reference) -> Operation:
    """Returns the operation with that id or name, as it is now."""
    return _steer(conn, operation, None)


def pause(conn: Connectable, operation: Reference) -> Operation:
    """Stops the operation after its current batch, once the caller commits."""
    return _steer(conn, operation, "pause")


def resume(conn: Connectable, operation: Reference) -> Operation:
    """Continues a paused operation, once the caller commits."""
    return _steer(conn, operation, "resume")


def cancel(conn: Connectable, operation: Reference) -> Operation:
    """Ends the operation for good, once the caller commits. Its changes so far stay."""
    return _steer(conn, operation, "cancel")


def retry(conn: Connectable, operation: Reference) -> Operation:
    """Queues the rest of a failed operation again, once the caller commits."""
    return _steer(conn, operation, "retry")


def _steer(conn: Connectable, reference: Reference, command: str | None) -> Operation:
    session = callers.adapt(conn)
    with session.joined(), session.atomic():
        found = report(session, resolve(session, reference), session.database_name)
        if command is None:
            return found
        statuses.steer(session, found.id, command)
        return report(session, found.id, session.database_name)


def resolve(session: Session, reference: Reference) -> int:
    if isinstance(reference, Operation):
        if not is_here(session, reference):
            raise Conflict(f"operation {reference.id} belongs to another database; connect to that one")
        return reference.id
    if isinstance(reference, bool) or not isinstance(reference, int | str):
        raise InvalidOption(f"{reference!r} cannot stand for an operation; give its id or its name")
    require_schema(session)
    return identities.resolve(session, str(reference))


def is_here(session: Session, operation: Operation) -> bool:
    """Ids are unique only within a database, and a connection does not say which configured database it is for."""
    require_schema(session)
    found = report(session, operation.id, operation.database)
    return datetime.fromisoformat(found.created_at) == datetime.fromisoformat(operation.created_at)
