"""Database-wide state: the stored settings, the pause switch, partitions and recurring entries."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from bgops.config import STORED, Recurring
from bgops.db.encoding import storable
from bgops.db.session import Connection, Session
from bgops.statuses import Status
from bgops.store import operations


@dataclass(frozen=True)
class LastTick:
    ticked_at: float
    now: float
    operation_id: int | None
    status: Status | None
    error: str | None


def configure(session: Session, stored: Mapping[str, float]) -> None:
    if stored:
        session.rows("control.configure", **{name: stored.get(name) for name in STORED})


def switch(session: Session, *, paused: bool) -> None:
    session.rows("control.switch", paused=paused, client=operations.client())


def paused_by(session: Session) -> str | None:
    who: str | None = session.value("control.paused_by")
    return who


def time_slice(session: Session) -> float:
    return float(session.value("control.time_slice"))


def open_partition(session: Session) -> tuple[int | None, float]:
    """Opens a partition if one is due. Returns it, and the shorter of `partition_age` and `retention`."""
    row = session.one("control.open_partition")
    return row["opened"], row["shortest"]


def drop_partition(session: Session) -> int | None:
    dropped: int | None = session.value("control.drop_partition")
    return dropped


def delete_expired(session: Session) -> int:
    return int(session.value("control.delete_expired"))


def free_staged_rows(connection: Connection) -> None:
    """Deletes the staged rows of every operation that has ended, in short transactions."""
    while True:
        with connection.transaction():
            if not connection.value("control.free_staged_rows"):
                return


def free_saved_rows(connection: Connection) -> None:
    """Deletes the saved rows that are no longer kept, resting for as long as it works."""
    while True:
        began = time.monotonic()
        with connection.transaction():
            if not connection.value("control.free_saved_rows"):
                return
        time.sleep(time.monotonic() - began)


def lock_recurring(session: Session, entry: Recurring) -> LastTick:
    row = session.one("control.lock_recurring", name=entry.name, cron=entry.cron, timezone=entry.zone.key)
    row.update(status=None if row["status"] is None else Status(row["status"]))
    return LastTick(**row)


def record_tick(
    session: Session, entry: Recurring, now: float, operation: int | None, error: str | None
) -> None:
    session.rows(
        "control.record_tick",
        name=entry.name,
        now=now,
        operation=operation,
        error=error and storable(session, error),
    )
