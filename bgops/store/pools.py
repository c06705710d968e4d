"""A registry's pool, whose slots a runner takes and releases several at a time."""

from collections.abc import Collection
from dataclasses import dataclass

from bgops.db.session import Session
from bgops.store import operations


@dataclass(frozen=True)
class Room:
    paused: bool
    room: int  # the most slots that this runner may have, given the others'
    held: Collection[str]


def set_capacity(session: Session, pool: str, capacity: int) -> None:
    session.rows("pools.set_capacity", pool=pool, capacity=capacity)


def room(session: Session, pool: str, slots: Collection[str]) -> Room:
    return Room(**session.one("pools.room", pool=pool, slots=list(slots)))


def take(session: Session, pool: str, count: int) -> list[str]:
    """Takes up to `count` slots, as far as the capacity allows."""
    rows = session.rows("pools.take_slots", pool=pool, count=count, runner=operations.client())
    return [row["id"] for row in rows]


def renew(session: Session, slots: Collection[str]) -> float:
    """Returns the seconds until they should be renewed again."""
    return float(session.value("pools.renew_slots", slots=list(slots)))


def free(session: Session, slots: Collection[str]) -> None:
    if slots:
        session.rows("pools.free_slots", slots=list(slots))
