"""The pacing state that all of an operation's slots share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bgops.db.session import Session
from bgops.store.operations import Record


@dataclass(frozen=True)
class SlotState:
    """What a slot reads before each batch. The defaults suit work that runs with no slot, such as `verify`."""

    running: bool = True
    is_probing: bool = False  # whether the operation is held, and this slot is finding out if it can go on
    options: Mapping[str, str] = field(default_factory=dict)
    bad_rows: int = 0
    canary_passed: int | None = None
    vacuumed_at_rows: int = 0
    now: float = 0.0  # by the database's clock
    paced_for: float = 0.0  # seconds until --rate and --sleep allow the next batch
    deadlock_timeout: float = 1.0
    sends_wal: bool = False
    archives_wal: bool = False
    time_slice: float = 0.0
    slot_is_wanted: bool = False
    slots: int = 1
    older_slots: int = 0
    over_capacity: bool = False
    has_slots_at_risk: bool = False
    all_slots: int = 1  # of every operation in the database
    # The other sessions that have a statement or transaction under way, each as its process and transaction ids.
    busy_sessions: Sequence[str] = ()
    other_batches: int = 0
    activity_error: str | None = None  # why those two cannot be read, if they cannot
    duty: Mapping[str, float] | None = None  # the stored duty cycle, with its `age` in seconds


def slot_state(session: Session, record: Record, slot: str) -> SlotState | None:
    """None once the slot is gone."""
    seen = session.value("operations.slot_state", slot=slot, **record.where)
    return SlotState(**seen) if seen else None


def save(
    session: Session, record: Record, batch_size: int, rate: float, duty: float, load: float | None
) -> None:
    session.rows(
        "operations.save_pace", batch_size=batch_size, rate=rate, duty=duty, load=load, **record.where
    )


def sample(session: Session, record: Record) -> None:
    """Records the totals so far, for the throughput chart. The operation's row must be locked."""
    session.rows("operations.sample", **record.where)


def seconds_without_progress(session: Session, record: Record) -> float:
    return float(session.value("operations.seconds_without_progress", **record.where) or 0)


def charge(session: Session, record: Record, *, cost: float, credit: float, sleep: float) -> float:
    """Returns the seconds until this slot's next batch."""
    return float(
        session.value("operations.charge", cost=cost, credit=credit, sleep=sleep, **record.where) or 0
    )


def meter_wal(session: Session, record: Record, rate: float) -> tuple[float, float]:
    """Returns the bytes written since the last reading, and the seconds until all is paid for."""
    row = session.one("health.meter_wal", rate=rate, **record.where)
    return row["bytes"], row["debt"]


def pass_canary(session: Session, operation: int, canary: int) -> None:
    session.rows("operations.pass_canary", id=operation, canary=canary)


def begin_vacuum(session: Session, record: Record, slot: str, vacuumed_at_rows: int) -> bool:
    return bool(
        session.value("operations.begin_vacuum", slot=slot, vacuumed_at_rows=vacuumed_at_rows, **record.where)
    )


def end_vacuum(session: Session, record: Record, slot: str, rows: int, xid: str | None) -> None:
    session.rows("operations.end_vacuum", slot=slot, rows=rows, xid=xid, **record.where)


def vacuum_since(session: Session, record: Record, xid: str | None) -> str | None:
    """Returns the stored transaction id, which is this one if there was none."""
    found: str | None = session.value("operations.vacuum_since", xid=xid, **record.where)
    return found


def set_lagging_slots(session: Session, record: Record, slots: Sequence[str]) -> None:
    session.rows("operations.set_lagging_slots", slots=list(slots), **record.where)


def set_duty(session: Session, state: Mapping[str, float], *, unless_within: float) -> None:
    session.rows("operations.set_duty", state=state, fresh=unless_within)


def take_turn(session: Session, length: float) -> float:
    """Takes the next `length` seconds that no other slot has, and returns how long it is until they begin."""
    return float(session.value("operations.take_turn", length=length) or 0)
