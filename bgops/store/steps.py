"""The rows of an operation's steps. `bgops.planning.kinds` turns a step into one, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from bgops.db.session import Row, Session
from bgops.store.operations import Record


def tables(session: Session, record: Record) -> list[str]:
    return list(session.value("steps.tables", id=record.id))


def schemas(session: Session, operation: int) -> list[str]:
    """Those that --schemas gave it. There are none once its retention has ended."""
    return list(session.value("steps.schemas", id=operation))


def unfinished_scripts(session: Session, changes: Sequence[str]) -> list[Row]:
    return session.rows("steps.unfinished_scripts", changes=changes)


# For the rest, the caller holds the operation's row lock.


def skip(session: Session, record: Record) -> None:
    """Leaves a step whose schema was dropped with nothing to do, whether or not it has begun."""
    session.rows("steps.skip", later_rows=record.later_rows, schema=record.schema, **record.where)


def begin_next(session: Session, record: Record) -> None:
    session.rows("steps.next", **record.where)


def amend(
    session: Session,
    record: Record,
    request: Mapping[str, Any],
    relation: int,
    writes: Sequence[int],
    reads: Sequence[int],
) -> None:
    """`relation` is the table that the present step walks."""
    session.rows(
        "steps.amend", request=request, relation=relation, writes=writes, reads=reads, **record.where
    )


def outdate(session: Session, record: Record, trigger_writes: Mapping[str, Sequence[str]]) -> None:
    """Has the present step compiled again before a slot next works it, with what its triggers were seen to write."""
    session.rows("steps.outdate", writes=trigger_writes, **record.where)


def note_progress(session: Session, record: Record, **progress: object) -> None:
    session.rows("steps.note_progress", progress=progress, **record.where)


def fix_write_time(session: Session, record: Record) -> None:
    session.rows("steps.fix_write_time", **record.where)


def restart(session: Session, record: Record, *, keeps_range: bool, slot: str | None = None) -> None:
    """Lets the present step start again, keeping its counts. Every slot but this one is taken away."""
    bounds = record.key_bounds if keeps_range else None
    values = {"bounds": bounds, "slot": slot, "later_rows": record.later_rows}
    session.rows("steps.restart", **values, **record.where)
