"""What the dashboard and the metrics read from bgops's own tables."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Row, Session
from bgops.store.operations import Status
from bgops.waits import WaitKind

# Active and failed operations are listed first.
ORDER = (
    Status.ACTIVE,
    Status.FAILED,
    Status.HELD,
    Status.PAUSED,
    Status.QUEUED,
    Status.FINISHED,
    Status.CANCELLED,
)
MOST_MARKS = 10_000
# A bitmap scan reads every row that matches, where an index scan stops at the query's LIMIT.
PLANNING = {"enable_bitmapscan": "off", "jit": "off"}


@dataclass(frozen=True)
class Vitals:
    now: float
    paused_by: str | None
    runner_seen_age: float | None
    runners: int
    pools: dict[str, dict[str, int]]  # each one's `capacity`, and the slots `used`


@dataclass(frozen=True)
class Sample:
    at: float
    rows_examined: int
    rows_changed: int


def vitals(session: Session) -> Vitals:
    return Vitals(**session.one("overview.vitals"))


def counts(session: Session, most: int | None = None) -> dict[str, int]:
    """Counts the operations in each status, up to `most` for each."""
    found = {row["name"]: row["count"] for row in session.rows("overview.counts", most=most)}
    return {str(status): found[str(status)] for status in ORDER}


def page(
    session: Session, statuses: Sequence[Status], after: tuple[Status, int] | None, limit: int
) -> list[Row]:
    """Lists operations by status: oldest first for unfinished statuses, and newest first for final ones."""
    first, last_seen = after or (statuses[0], None)
    arms = (
        query(
            "overview.newest_first" if status.is_final else "overview.oldest_first",
            place=place,
            status=int(status),
            after=last_seen if status is first else None,
            limit=limit,
        )
        for place, status in enumerate(statuses[statuses.index(first) :])
    )
    return session.rows("overview.page", statuses=Sql("\nUNION ALL\n".join(arms)), limit=limit)


def samples(session: Session, operations: Collection[int]) -> dict[int, list[Sample]]:
    found: dict[int, list[Sample]] = {operation: [] for operation in operations}
    for row in session.rows("overview.samples", ids=list(operations)):
        found[row.pop("id")].append(Sample(**row))
    return found


def recurring(session: Session) -> list[Row]:
    return session.rows("overview.recurring")


def targets(session: Session) -> list[Row]:
    """Registries and reconcilers, with their marks counted no further than `MOST_MARKS`."""
    return session.rows("overview.targets", most=MOST_MARKS)


def totals(session: Session) -> Row:
    return session.one("overview.totals")


def holds(session: Session) -> dict[str, int]:
    """Held operations by kind of wait. A kind that this version does not know counts as `other`."""
    held = dict.fromkeys([*(kind.label for kind in WaitKind), "other"], 0)
    for row in session.rows("overview.holds"):
        held[row["waiting_kind"] if row["waiting_kind"] in held else "other"] += row["count"]
    return held
