"""The steps of an operation that has several."""

from collections.abc import Mapping, Sequence
from typing import Any

from bgops.db.session import Connection, Session
from bgops.store import layout, operations
from bgops.store.operations import Record


def store(
    session: Session, operation: int, *, work: Mapping[str, Any], walker: Mapping[str, Any], **columns: object
) -> None:
    """Adds a step, or replaces the work of one that has its number."""
    laid_out = layout.to_columns(work, walker, {})
    session.rows("steps.insert", id=operation, statement=work["text"], **laid_out, **columns)


def tables(session: Session, record: Record) -> list[str]:
    return list(session.value("steps.tables", id=record.id))


def schemas(session: Session, operation: int) -> list[str]:
    """Those that --schemas gave it. There are none once its retention has ended."""
    return list(session.value("steps.schemas", id=operation))


def is_dropped(session: Session, record: Record) -> bool:
    """Whether the schema that --schemas gave the step is gone."""
    return record.step_count > 1 and bool(session.value("steps.is_dropped", **record.where))


def skip_if_dropped(connection: Connection, record: Record) -> bool:
    """Leaves such a step with nothing to do, whether or not it has begun."""
    if not is_dropped(connection, record):
        return False
    with connection.transaction():
        row = operations.lock(connection, record)
        if row and row["running"] and row["step"] == record.step:
            connection.rows("steps.skip", later_rows=record.later_rows, **record.where)
    return True


def begin_next(session: Session, record: Record) -> None:
    """The caller holds the operation's row lock."""
    session.rows("steps.next", **record.where)


def amend_request(
    session: Session, record: Record, request: Mapping[str, Any], writes: Sequence[int]
) -> None:
    session.rows("steps.amend_request", request=request, writes=writes, **record.where)


def replace_only(
    session: Session,
    record: Record,
    work: Mapping[str, Any],
    walker: Mapping[str, Any],
    settings: Mapping[str, str],
) -> None:
    """Replaces the work of an operation that has one step. The caller holds its row lock."""
    session.rows(
        "steps.replace_only",
        settings=settings,
        **layout.to_columns(work, walker, record.options),
        **record.where,
    )


def reopen(session: Session, record: Record, method: str) -> None:
    """Lets the present step start again, keeping its counts."""
    session.rows("steps.reopen", method=method, later_rows=record.later_rows, **record.where)


def free(session: Session) -> None:
    session.rows("steps.free")
