"""Slots: leases on a pool's capacity. They decide who may work; only a job's cursor records progress."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Row, Session
from bgops.errors import DatabaseError
from bgops.statuses import Status
from bgops.store import operations

OPERATIONS = "operations"


@dataclass(frozen=True)
class Slot:
    id: str
    operation: int

    @property
    def tag(self) -> str:
        """The `application_name` of its transactions."""
        return f"bgops operation {self.operation} slot {self.id[-12:]}"


@dataclass(frozen=True)
class QueueState:
    now: float
    paused: bool
    partitions: Sequence[int]
    capacity: int
    used_slots: int
    any_expired: bool

    @property
    def free_slots(self) -> int:
        return self.capacity - self.used_slots


@dataclass(frozen=True)
class Renewal:
    held: Sequence[str]  # the slots whose operations should keep running
    renew_in: float  # seconds
    standby_wait: str | None  # says so if a COMMIT is waiting for a synchronous standby


def survey(session: Session) -> QueueState:
    return QueueState(**session.one("scheduling.survey"))


def pick_query(partitions: Sequence[int], limit: int, code: Collection[str] = ()) -> str:
    arms = (
        query("scheduling.pick_from_partition", partition=number, limit=limit, handlers=sorted(code))
        for number in partitions
    )
    return query("scheduling.pick", partitions=Sql("\nUNION ALL\n".join(arms)), limit=limit)


def pick(session: Session, partitions: Sequence[int], limit: int, code: Collection[str] = ()) -> list[int]:
    """The operations that have been due for longest."""
    return [row["id"] for row in session.run(pick_query(partitions, limit, code)).rows]


def missing_code(session: Session, code: Collection[str]) -> dict[int, str]:
    """Returns the first few due operations that need code not in `code`, and what each needs."""
    rows = session.rows("scheduling.missing_handlers", handlers=sorted(code))
    return {row["id"]: row["handler"] for row in rows}


def could_use_more(session: Session, code: Collection[str]) -> list[Row]:
    return session.rows("scheduling.could_use_more", handlers=sorted(code))


def lock_claimable(session: Session, operation: int, *, most_slots: int) -> tuple[Status, int] | None:
    """Locks the pool and the operation. Returns its status and partition if it may have another slot.

    With `most_slots` of 1 that is a due operation's first slot, and otherwise one more for a running operation.
    """
    if not session.value("scheduling.lock_pool", pool=OPERATIONS):
        return None
    found = session.row("scheduling.lock_claimable", id=operation, most_slots=most_slots)
    if found is None or (found["is_new"] and not session.value("operations.line_up", id=operation)):
        return None
    return Status(found["status"]), found["partition"]


def insert(session: Session, operation: int) -> Slot:
    slot = Slot(str(uuid.uuid4()), operation)
    session.rows(
        "scheduling.insert_slot",
        slot=slot.id,
        pool=OPERATIONS,
        runner=operations.client(),
        operation=operation,
    )
    return slot


def delete(session: Session, slot: Slot) -> tuple[bool, int]:
    """Returns whether the slot was still held, and how many others its operation has."""
    row = session.one("scheduling.delete_slot", slot=slot.id, operation=slot.operation)
    return row["was_held"], row["others"]


def renew(
    session: Session,
    runner: str,
    slots: Collection[str],
    code: Collection[str],
    only: Collection[int] | None,
) -> Renewal:
    """Renews the leases of a runner and its slots."""
    row = session.one(
        "scheduling.renew",
        runner=runner,
        name=operations.client(),
        slots=sorted(slots),
        handlers=sorted(code),
        operations=None if only is None else sorted(only),
    )
    return Renewal(**row)


def sign_off(session: Session, runner: str) -> None:
    session.rows("scheduling.sign_off", runner=runner)


def terminate(session: Session, slot: Slot) -> None:
    """Terminates a lost slot's open transaction. Another role's transaction is left to its idle timeout."""
    try:
        with session.rolled_back():
            session.rows("scheduling.terminate", tag=slot.tag)
    except DatabaseError as error:
        if error.sqlstate != "42501":
            raise


def should_stop(session: Session, slot: Slot) -> bool:
    return bool(session.value("scheduling.should_stop", id=slot.operation, tag=slot.tag))


def blocked_by(session: Session, slot: Slot) -> int | None:
    """A process outside bgops that is waiting for a lock which the slot's transaction holds."""
    pid: int | None = session.value("scheduling.blocked_by", tag=slot.tag)
    return pid


def take_away_expired(session: Session) -> list[Row]:
    expired = session.rows("scheduling.delete_expired")
    for row in expired:
        terminate(session, Slot(row["id"], row["operation_id"]))
    return expired


def lock_abandoned(session: Session) -> list[int]:
    """Running operations that no longer have a slot."""
    found = [row["id"] for row in session.rows("scheduling.abandoned")]
    # A claim may have committed between that query's snapshot and its lock.
    return [operation for operation in found if not session.value("scheduling.has_slot", id=operation)]


def release_late_followers(session: Session) -> None:
    session.rows("scheduling.release_late_followers", client=operations.client())


def request_slot(session: Session) -> None:
    """Asks an operation that has used a full time slice to give up a slot."""
    session.rows("scheduling.request_slot", pool=OPERATIONS)


def take_slot_request(session: Session) -> bool:
    return bool(session.value("scheduling.take_slot_request", pool=OPERATIONS))


def exists(session: Session, slot: Slot) -> bool:
    return bool(session.value("scheduling.slot_exists", slot=slot.id))
