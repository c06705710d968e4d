"""An operation's row. Its status is changed in `transitions`, and its pacing columns in `pace`."""

import getpass
import json
import os
import socket
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from bgops.db.encoding import storable
from bgops.db.keys import Key, KeyColumn, Range
from bgops.db.session import Row, Session
from bgops.errors import UnknownOperation
from bgops.statuses import Status
from bgops.stored import from_fields


@dataclass(frozen=True)
class Record:
    id: int
    partition: int
    status: Status
    name: str | None
    relation: int
    requires: str | None  # the application's code that a runner must have imported
    options: Mapping[str, str]
    defaults: Mapping[str, Any]  # from the config that it was queued under
    bounded: bool
    first_key: Key | None
    estimated_rows: int | None
    batch_size: int | None
    paused_by: str | None
    has_started: bool
    bad_rows: int
    key_bounds: Mapping[str, Key] | None
    staging_rounds: int
    staged_rows: int
    ordered: bool
    after_ids: Sequence[int]
    step: int  # counted from 1
    step_count: int
    other_rows: int  # the part of `estimated_rows` that belongs to other steps
    later_rows: int
    request: Mapping[str, Any]  # the options that its steps are compiled with
    writes: Sequence[int]  # the tables that any of its steps write
    undone_by: int | None
    lagging_slots: Sequence[str]  # of the standbys that it was held for

    # The rest is of one step.
    table_name: str
    family: Sequence[int]
    settings: Mapping[str, str]
    schema: str | None  # the one that --schemas gave it
    kind: str | None  # None once its retention has ended, and its steps are erased
    statement: str
    definition: Mapping[str, Any]  # `bgops.planning.kinds` turns this into a `Step`
    # The tables that it names. Unlike the OIDs in its definition, these are still right after a dump and restore.
    relations: Sequence[int]
    compilation: int  # how many times it has been compiled since it started, which is 0 before that
    progress: Mapping[str, Any]

    @property
    def key_range(self) -> Range | None:
        """The keys that its table had when it was queued, unless it had to wait for another operation."""
        bounds = self.key_bounds
        return Range(tuple(bounds["low"]), tuple(bounds["high"]), includes_low=True) if bounds else None

    @property
    def where(self) -> dict[str, int]:
        return {"id": self.id, "partition": self.partition, "step": self.step}


@cache
def _user_and_host() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    # Not every database can store more than ASCII.
    return f"{user}@{socket.gethostname()}".encode("ascii", "replace").decode()


# What the history adds about how a command came, such as " in the dashboard".
CHANNEL = ContextVar("channel", default="")


def client() -> str:
    """Who is at this end of the connection, for the history."""
    return f"{_user_and_host()} pid {os.getpid()}{CHANNEL.get()}"


def insert(session: Session, **columns: object) -> tuple[int, bool]:
    """Returns the id, and whether the operation is due. It is not due while it has a predecessor."""
    operation: int = session.value("operations.insert", **columns)
    note(session, operation, "enqueued")
    return operation, session.value("operations.line_up", id=operation)


def load(session: Session, operation: int, step: int | None = None) -> Record:
    """By default, with the step that is being worked."""
    row = session.row("operations.load", id=operation, step=step)
    if row is None:
        raise unknown(operation)
    row.update(status=Status(row["status"]), first_key=row["first_key"] and tuple(row["first_key"]))
    return from_fields(Record, row)


def unknown(reference: object) -> UnknownOperation:
    return UnknownOperation(
        f"there is no operation {reference} in this database; bgops list shows all operations"
    )


def lock(session: Session, record: Record) -> Row | None:
    return session.row("operations.lock", **record.where)


def set_key_bounds(session: Session, record: Record, span: Range | None, estimate: int) -> None:
    bounds = span and {"low": span.low, "high": span.high}
    session.rows("operations.set_key_bounds", id=record.id, bounds=bounds, rows=estimate)


def set_bounds(
    session: Session, record: Record, span: Range | None, estimate: int, key: Sequence[KeyColumn]
) -> None:
    """Fixes the step's range, as one job that is later split. Only the first call counts."""
    columns = json.dumps(
        [{"name": each.name, "collation": each.collation} for each in key], ensure_ascii=False
    )
    partition = session.value(
        "operations.set_bounds",
        first_key=span and span.low,
        estimated_rows=estimate,
        compilation=record.compilation,
        columns=columns,
        **record.where,
    )
    if partition is not None and span is not None:
        session.rows("jobs.insert", partition=partition, operation=record.id, after=None, last=span.high)


def note(
    session: Session, operation: int, event: str, detail: str | None = None, *, routine: bool = False
) -> None:
    session.rows(
        "operations.note",
        id=operation,
        event=event,
        detail=detail and storable(session, detail),
        client=client(),
        routine=routine,
    )


def tune(session: Session, record: Record, options: Mapping[str, str]) -> None:
    if not session.value("operations.tune", options=options, **record.where):
        return
    session.rows("jobs.wake", partition=record.partition, operation=record.id)
    note(session, record.id, "tuned", ", ".join(f"{name} = {text}" for name, text in options.items()))


def amend(
    session: Session,
    record: Record,
    *,
    settings: Mapping[str, str],
    request: Mapping[str, Any],
    ordered: bool,
    after_ids: Sequence[int],
) -> None:
    session.rows(
        "operations.amend",
        settings=settings,
        request=request,
        ordered=ordered,
        after_ids=after_ids,
        **record.where,
    )
    session.rows("operations.line_up", id=record.id)


def lock_order(session: Session) -> None:
    """Taken before an operation that exists gets a new predecessor, so that two cannot get each other."""
    session.rows("operations.lock_order")


def waits_for(session: Session, operation: int, other: int) -> bool:
    """Whether it is the other operation, or cannot start before that one has finished."""
    return bool(session.value("operations.waits_for", id=operation, other=other))


def set_setbacks(session: Session, record: Record, count: int) -> None:
    session.rows("operations.set_setbacks", count=count, **record.where)


def line(session: Session, operation: int) -> dict[int, tuple[Status, bool]]:
    """The operation and those that it waits for: each one's status, and whether it is due."""
    return {
        row["id"]: (Status(row["status"]), row["is_due"])
        for row in session.rows("operations.line", id=operation)
    }


def can_go_on(line: Mapping[int, tuple[Status, bool]]) -> bool:
    """Whether a line has anything left, and none of it needs a person."""
    return bool(line) and all(status.goes_on for status, _ in line.values())


def set_incompatibility(session: Session, operation: int, why: str) -> None:
    session.rows("operations.set_incompatibility", id=operation, why=storable(session, why))
