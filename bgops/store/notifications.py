"""Events that wait to be sent to the receiver in `[notify]`."""

from collections.abc import Collection
from dataclasses import dataclass

from bgops.db.session import Session

STALLED_AFTER_MINUTES = 20


@dataclass(frozen=True)
class Notification:
    operation_id: int  # 0 for a recurring entry
    event: str
    happened_at: str
    name: str | None
    attempts: int


def record_stalls(session: Session, code: Collection[str]) -> None:
    """`code` is what this runner has imported."""
    session.rows("notifications.record_stalls", seconds=60 * STALLED_AFTER_MINUTES, handlers=sorted(code))


def claim(session: Session, events: Collection[str], seconds: float) -> Notification | None:
    """Takes the next that is due, and keeps other runners from it for so many seconds."""
    row = session.row("notifications.claim", events=list(events), seconds=seconds)
    return Notification(**row) if row else None


def settle(session: Session, claimed: Notification, *, retry_in: float | None, problem: str | None) -> None:
    """Records that it was sent, or else when to try again."""
    session.rows(
        "notifications.settle",
        id=claimed.operation_id,
        event=claimed.event,
        happened_at=claimed.happened_at,
        seconds=retry_in,
        problem=problem,
    )


def postpone_all(session: Session, seconds: float) -> None:
    session.rows("notifications.postpone_all", seconds=seconds)


def record_refusal(session: Session, entry: str, missing_code: str | None = None) -> None:
    """Call it before the entry's error is stored."""
    session.rows("notifications.record_refusal", name=entry, code=missing_code)


def undelivered(session: Session) -> dict[str, int]:
    """How many wait to be sent again, by what went wrong."""
    return {row["problem"]: row["count"] for row in session.rows("notifications.undelivered")}
