"""`--max-slot-lag`: hold while a logical replication slot has much left to decode, or any slot is about to be lost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from bgops.db.session import Session
from bgops.pacing import health
from bgops.pacing.protocol import Review, ServerCheck
from bgops.store.pace import SlotState
from bgops.units import format_size
from bgops.waits import Hold, WaitKind

_UNREADABLE = (
    "the replication slots cannot be read ({}); let this role read them, or set --max-slot-lag to off"
)
# This share of max_slot_wal_keep_size is left for the application's own writes.
_RESERVE = 0.4
# With less room than this, a few batches could use it all up between two ordinary checks.
_LITTLE_ROOM = 1024**3


@dataclass(frozen=True)
class ReplicationSlot:
    name: str
    lag: int  # the WAL that it has yet to decode
    room: int | None  # how much more WAL it can outlast, if the server limits that
    keeps: int


def danger(slot: ReplicationSlot, limit: float | None) -> str | None:
    if limit is not None and slot.lag > limit:
        return f"the slot {slot.name} has more than {format_size(limit)} left to decode"
    if slot.room is not None and slot.room < _RESERVE * slot.keeps:
        return f"more writes would soon invalidate the slot {slot.name}, which is near max_slot_wal_keep_size"
    return None


class SlotLag(ServerCheck):
    @staticmethod
    def review(given: Review) -> Iterator[str]:
        if given.pacing.max_slot_lag not in (None, math.inf):
            try:
                _slots(given.session)
            except health.Unreadable as cause:
                yield health.warning(_UNREADABLE.format(cause), "slots", is_given=True)

    def probe(self, state: SlotState) -> Hold | None:
        limit = self.pacing.max_slot_lag
        if limit == math.inf or not state.has_slots_at_risk:
            return None
        try:
            found = _slots(self.connection)
        except health.Unreadable as cause:
            if limit is not None:
                return Hold(WaitKind.LOGICAL_SLOT, _UNREADABLE.format(cause))
            self.repeat_warning(health.warning(_UNREADABLE.format(cause), "slots", is_given=False))
            return None
        self.is_urgent = any(slot.room is not None and slot.room < _LITTLE_ROOM for slot in found)
        reason = next(filter(None, (danger(slot, limit) for slot in found)), None)
        return Hold(WaitKind.LOGICAL_SLOT, reason) if reason else None


def _slots(session: Session) -> list[ReplicationSlot]:
    return [ReplicationSlot(**row) for row in health.rows(session, "health.slots")]
