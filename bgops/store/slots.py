"""Slots: leases on a pool's capacity. They decide who tries; a job's cursor decides what has been done."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Row, Session
from bgops.errors import DatabaseError
from bgops.store import operations
from bgops.store.operations import Ending, Status

OPERATIONS = "operations"
LEASE_SECONDS = 10
RENEW_EVERY = LEASE_SECONDS / 4


@dataclass(frozen=True)
class Slot:
    id: str
    operation: int
    starts_work: bool = False  # whether taking it made the operation active

    @property
    def tag(self) -> str:
        """The `application_name` of its transactions."""
        return f"bgops operation {self.operation} slot {self.id[-12:]}"


@dataclass(frozen=True)
class Survey:
    now: float
    paused: bool
    partitions: Sequence[int]
    capacity: int
    used_slots: int
    any_expired: bool


def survey(session: Session) -> Survey:
    return Survey(**session.one("scheduling.survey"))


def pick_query(partitions: Sequence[int], limit: int, handlers: Collection[str] = ()) -> str:
    arms = (
        query("scheduling.pick_from_partition", partition=number, limit=limit, handlers=sorted(handlers))
        for number in partitions
    )
    return query("scheduling.pick", partitions=Sql("\nUNION ALL\n".join(arms)), limit=limit)


def pick(
    session: Session, partitions: Sequence[int], limit: int, handlers: Collection[str] = ()
) -> list[int]:
    """The operations that have been due for longest."""
    return [row["id"] for row in session.run(pick_query(partitions, limit, handlers)).rows]


def missing_handlers(session: Session, handlers: Collection[str]) -> list[Row]:
    return session.rows("scheduling.missing_handlers", handlers=sorted(handlers))


def could_use_more(session: Session, handlers: Collection[str]) -> list[Row]:
    return session.rows("scheduling.could_use_more", handlers=sorted(handlers))


def claim(session: Session, operation: int, *, most_slots: int = 1) -> Slot | None:
    """A due operation's first slot or, with `most_slots` above 1, one more for a running operation."""
    if not session.value("scheduling.lock_pool", pool=OPERATIONS):
        return None
    found = session.row("scheduling.lock_claimable", id=operation, most_slots=most_slots)
    if found is None or (found["is_new"] and not session.value("operations.line_up", id=operation)):
        return None
    if found["status"] == Status.QUEUED:
        operations.transition(session, operation, Ending(Status.ACTIVE))
    elif found["status"] == Status.HELD:
        session.rows("scheduling.begin_trial", id=operation, partition=found["partition"])
    slot = Slot(str(uuid.uuid4()), operation, starts_work=found["status"] == Status.QUEUED)
    session.rows(
        "scheduling.insert_slot",
        slot=slot.id,
        pool=OPERATIONS,
        runner=operations.client(),
        operation=operation,
        lease=LEASE_SECONDS,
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
    handlers: Collection[str],
    only: Collection[int] | None,
) -> set[str]:
    """Renews the runner's own lease and its slots', and returns those that it still has a use for."""
    held = session.value(
        "scheduling.renew",
        runner=runner,
        name=operations.client(),
        slots=sorted(slots),
        handlers=sorted(handlers),
        operations=None if only is None else sorted(only),
        lease=LEASE_SECONDS,
    )
    return set(held)


def sign_off(session: Session, runner: str) -> None:
    session.rows("scheduling.sign_off", runner=runner)


def terminate(session: Session, slot: Slot) -> None:
    """Ends a transaction that a lost slot still has open. Another role's is left to its idle timeout."""
    try:
        with session.probing():
            session.rows("scheduling.terminate", tag=slot.tag)
    except DatabaseError as error:
        if error.sqlstate != "42501":
            raise


def take_away_expired(session: Session) -> list[Row]:
    expired = session.rows("scheduling.delete_expired")
    for row in expired:
        terminate(session, Slot(row["id"], row["operation_id"]))
    return expired


def requeue_abandoned(session: Session) -> None:
    for row in session.rows("scheduling.abandoned"):
        # A claim may have committed between that query's snapshot and its lock.
        if not session.value("scheduling.has_slot", id=row["id"]):
            operations.transition(session, row["id"], Ending(Status.QUEUED, "its runner stopped answering"))


def release_stragglers(session: Session) -> None:
    session.rows("scheduling.release_stragglers", client=operations.client())


def want(session: Session) -> None:
    """Asks whoever has had a full time slice to give up a slot."""
    session.rows("scheduling.want_slot", pool=OPERATIONS)


def grant_wish(session: Session) -> bool:
    return bool(session.value("scheduling.grant_wish", pool=OPERATIONS))
