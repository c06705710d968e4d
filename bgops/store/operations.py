"""The operation's row: reading it, and every change to it."""

import getpass
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from bgops.db.session import Row, Session
from bgops.errors import Conflict, DatabaseError, UnknownOperation
from bgops.keys.key import Range, Value
from bgops.keys.walk import Walk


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
        """Whether it will get further with no person's help."""
        return self <= Status.HELD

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
    handler: str | None
    definition: Mapping[str, Any]
    walk: Walk
    settings: Mapping[str, str]
    options: Mapping[str, str]
    defaults: Mapping[str, Any]  # from the config that it was queued under
    bounded: bool
    first_key: Value | None
    estimated_rows: int | None
    batch_size: int | None
    paused_by: str | None

    @property
    def where(self) -> dict[str, int]:
        return {"id": self.id, "partition": self.partition}


@dataclass(frozen=True)
class Glance:
    """What a slot looks at before each batch. `now` is the database's clock."""

    running: bool
    on_trial: bool
    options: Mapping[str, str]
    bad_rows: int
    canary_passed: int | None
    vacuumed_at_rows: int
    now: float
    paced_for: float
    deadlock_timeout: float
    sends_wal: bool
    archives_wal: bool
    time_slice: float
    slot_is_wanted: bool
    slots: int
    older_slots: int
    over_capacity: bool


@dataclass(frozen=True)
class Ending:
    """A change of status, with its reason."""

    status: Status
    why: str | None = None
    hold: float | None = None
    pauser: str = "person"
    canary: int | None = None  # the --canary that this pause uses up
    logged: str | None = None  # the reason less any row's values, where that differs


@cache
def _user_and_host() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def client() -> str:
    """Who is at this end of the connection, for the history."""
    return f"{_user_and_host()} pid {os.getpid()}"


def insert(session: Session, **columns: object) -> tuple[int, bool]:
    """Returns the id, and whether the operation is due, which it is not behind a predecessor."""
    operation: int = session.value("operations.insert", **columns)
    note(session, operation, "enqueued")
    return operation, session.value("operations.line_up", id=operation)


def load(session: Session, operation: int) -> Record:
    row = session.row("operations.load", id=operation)
    if row is None:
        raise unknown(operation)
    row.update(status=Status(row["status"]), walk=Walk.from_json(row["walk"]))
    row.update(first_key=row["first_key"] and tuple(row["first_key"]))
    return Record(**row)


def unknown(reference: object) -> UnknownOperation:
    return UnknownOperation(
        f"there is no operation {reference} in this database; bgops list shows those there are"
    )


def lock(session: Session, record: Record) -> Row | None:
    return session.row("operations.lock", **record.where)


def set_bounds(session: Session, operation: int, span: Range | None, estimate: int) -> None:
    """Fixes the key range, as one job that the orchestrator then carves. Only the first call counts."""
    partition = session.value(
        "operations.set_bounds",
        id=operation,
        first_key=span and span.low,
        estimated_rows=estimate,
    )
    if partition is not None and span is not None:
        session.rows("jobs.insert", partition=partition, operation=operation, after=None, last=span.high)


def transition(session: Session, operation: int, to: Ending) -> bool:
    values = {"status": int(to.status), "why": to.why, "hold": to.hold, "pauser": to.pauser}
    return bool(session.value("operations.transition", id=operation, client=client(), **values))


def steer(session: Session, operation: int, command: str) -> str:
    """Carries out `pause`, `resume`, `cancel` or `retry`, and returns the status after it."""
    try:
        return str(session.value("operations.steer", id=operation, command=command, client=client()))
    except DatabaseError as error:
        if error.sqlstate != "P0001":
            raise
        raise Conflict(f"{error}; {error.hint}") from None


def note(
    session: Session, operation: int, event: str, detail: str | None = None, *, routine: bool = False
) -> None:
    session.rows(
        "operations.note", id=operation, event=event, detail=detail, client=client(), routine=routine
    )


def tune(session: Session, operation: int, options: Mapping[str, str]) -> None:
    partition = session.value("operations.tune", id=operation, options=options)
    if partition is not None:
        session.rows("jobs.wake", partition=partition, operation=operation)
        note(session, operation, "tuned", ", ".join(f"{name} = {text}" for name, text in options.items()))


def line(session: Session, operation: int) -> dict[int, tuple[Status, bool]]:
    """The operation and those that it waits for: each one's status, and whether it is due."""
    return {
        row["id"]: (Status(row["status"]), row["is_due"])
        for row in session.rows("operations.line", id=operation)
    }


def can_go_on(line: Mapping[int, tuple[Status, bool]]) -> bool:
    """Whether a line has anything left, and none of it needs a person."""
    return bool(line) and all(status.goes_on for status, _ in line.values())


def glance(session: Session, record: Record, slot: str) -> Glance | None:
    """None once the slot is gone."""
    seen = session.value("operations.glance", slot=slot, **record.where)
    return Glance(**seen) if seen else None


def save_pace(session: Session, record: Record, batch_size: int, rate: float) -> None:
    session.rows("operations.save_pace", batch_size=batch_size, rate=rate, **record.where)


def sample(session: Session, record: Record) -> None:
    """Records the totals so far, for the throughput chart. The operation's row must be locked."""
    session.rows("operations.sample", **record.where)


def charge(session: Session, record: Record, *, cost: float, credit: float, sleep: float) -> float:
    """Returns the seconds until this slot's next batch."""
    return float(
        session.value("operations.charge", cost=cost, credit=credit, sleep=sleep, **record.where) or 0
    )


def meter_wal(session: Session, record: Record, rate: float) -> tuple[float, float]:
    """Returns the bytes written since the last reading, and the seconds until all is paid for."""
    row = session.one("operations.meter_wal", rate=rate, **record.where)
    return row["bytes"], row["debt"]


def pass_canary(session: Session, operation: int, canary: int) -> None:
    session.rows("operations.pass_canary", id=operation, canary=canary)


def begin_vacuum(session: Session, record: Record, slot: str, vacuumed_at_rows: int) -> bool:
    return bool(
        session.value("operations.begin_vacuum", slot=slot, vacuumed_at_rows=vacuumed_at_rows, **record.where)
    )


def end_vacuum(session: Session, record: Record, slot: str, rows: int) -> None:
    session.rows("operations.end_vacuum", slot=slot, rows=rows, **record.where)


def set_misfit(session: Session, operation: int, why: str) -> None:
    session.rows("operations.set_misfit", id=operation, why=why)
