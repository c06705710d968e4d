"""An operation's row. Its status is changed in `transitions`, and its pacing columns in `pace`."""

import getpass
import json
import os
import socket
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from bgops.db.encoding import storable
from bgops.db.keys import Key, Range
from bgops.db.session import Row, Session
from bgops.errors import UnknownOperation
from bgops.store import layout
from bgops.stored import from_fields


class Status(IntEnum):
    QUEUED = 0
    ACTIVE = 1
    HELD = 2
    FINISHED = 3
    FAILED = 4
    PAUSED = 5
    CANCELLED = 6

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def goes_on(self) -> bool:
        """Whether it will get further without anyone's help."""
        return self in (Status.QUEUED, Status.ACTIVE, Status.HELD)

    @property
    def is_final(self) -> bool:
        return self in (Status.FINISHED, Status.CANCELLED)


@dataclass(frozen=True)
class Record:
    id: int
    partition: int
    status: Status
    name: str | None
    table_name: str
    relation: int
    family: Sequence[int]
    requires: str | None  # the application's code that a runner must have imported
    work: Mapping[str, Any]  # `bgops.planning.kinds` turns this and the walker into objects
    walker: Mapping[str, Any]
    settings: Mapping[str, str]
    options: Mapping[str, str]
    defaults: Mapping[str, Any]  # from the config that it was queued under
    bounded: bool
    first_key: Key | None
    estimated_rows: int | None
    batch_size: int | None
    paused_by: str | None
    has_started: bool
    method: str
    key_bounds: Mapping[str, Key] | None
    staging_rounds: int
    staged_rows: int
    ordered: bool
    after_ids: Sequence[int]
    step: int  # counted from 1
    step_count: int
    other_rows: int  # the part of `estimated_rows` that belongs to other steps
    later_rows: int
    request: Mapping[str, Any]  # options such as --cascade, with which a repeat is compared
    undone_by: int | None
    lagging_slots: Sequence[str]  # of the standbys that it was held for

    @property
    def key_names(self) -> list[str]:
        """Every kind of walker stores these, so they can be read even if its kind is unknown."""
        return [column["name"] for column in self.walker["columns"]] or ["row number"]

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


def insert(
    session: Session,
    *,
    work: Mapping[str, Any],
    walker: Mapping[str, Any],
    options: Mapping[str, str],
    step_count: int,
    **columns: object,
) -> tuple[int, bool]:
    """Returns the id, and whether the operation is due. It is not due while it has a predecessor."""
    step = layout.to_columns(work, walker, options, has_steps=step_count > 1)
    operation: int = session.value(
        "operations.insert", options=options, step_count=step_count, **step, **columns
    )
    note(session, operation, "enqueued")
    return operation, session.value("operations.line_up", id=operation)


def load(session: Session, operation: int, step: int | None = None) -> Record:
    """By default, with the step that is being worked."""
    row = session.row("operations.load", id=operation, step=step)
    if row is None:
        raise unknown(operation)
    row.update(status=Status(row["status"]), first_key=row["first_key"] and tuple(row["first_key"]))
    return from_fields(Record, row | layout.from_columns(row))


def unknown(reference: object) -> UnknownOperation:
    return UnknownOperation(
        f"there is no operation {reference} in this database; bgops list shows all operations"
    )


def lock(session: Session, record: Record) -> Row | None:
    return session.row("operations.lock", **record.where)


def set_bounds(session: Session, record: Record, span: Range | None, estimate: int) -> None:
    """Fixes the step's key range, as one job that the orchestrator then splits. Only the first call counts."""
    partition = session.value(
        "operations.set_bounds",
        first_key=span and span.low,
        estimated_rows=estimate,
        method=record.method,
        columns=json.dumps(record.walker["columns"], ensure_ascii=False),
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
    if layout.has_new_limits(options):
        session.rows("operations.hide", handler=layout.hidden_name(record.requires), **record.where)


def amend(
    session: Session, record: Record, *, settings: Mapping[str, str], ordered: bool, after_ids: Sequence[int]
) -> None:
    session.rows("operations.amend", settings=settings, ordered=ordered, after_ids=after_ids, **record.where)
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
