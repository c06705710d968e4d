"""What the dashboard and the metrics read from bgops's own tables."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Row, Session
from bgops.statuses import Status
from bgops.waits import WaitKind

# The order of a listing. Operations that share the slots change status every few seconds, so those statuses are one
# group, in which an operation keeps its place.
GROUPS = (
    (Status.FAILED,),
    (Status.ACTIVE, Status.HELD, Status.QUEUED),
    (Status.PAUSED,),
    (Status.FINISHED,),
    (Status.CANCELLED,),
)
ORDER = tuple(status for group in GROUPS for status in group)
MOST_MARKS = 10_000
# A bitmap scan reads every row that matches, where an index scan stops at the query's LIMIT.
PLANNING = {"enable_bitmapscan": "off", "jit": "off"}


@dataclass(frozen=True)
class Vitals:
    now: float
    paused_by: str | None
    runner_seen_age: float | None
    runners: int
    abandoned: list[int]  # operations that are stored as active, but whose runner has stopped answering
    pools: dict[str, dict[str, int]]  # each one's `capacity`, and the slots `used`


@dataclass(frozen=True)
class Sample:
    at: float
    rows_examined: int
    rows_changed: int
    application_load: float | None = None


def vitals(session: Session) -> Vitals:
    return Vitals(**session.one("overview.vitals"))


def counts(session: Session, most: int | None = None, search: str | None = None) -> dict[str, int]:
    """Counts the operations in each status, up to `most` for each."""
    found = {
        row["name"]: row["count"]
        for row in session.rows("overview.counts", most=most, matches=matches(search))
    }
    return {str(status): found[str(status)] for status in ORDER}


def matches(search: str | None) -> Sql:
    """A condition on an operation `w`: that it has this id, or this text in its name, tables or statement."""
    if not search:
        return Sql("true")
    longest_word = max(search.split(), key=len, default="")
    return Sql(query("overview.matches", longest_word=longest_word, **_sought(search)))


def archived(session: Session, search: str, limit: int | None) -> list[Row]:
    return [row["report"] for row in session.rows("overview.archived", limit=limit, **_sought(search))]


def _sought(search: str) -> dict[str, str]:
    return {"text": " ".join(search.split()), "id": search.strip().rpartition(":")[2]}


def page(
    session: Session,
    statuses: Collection[Status],
    limit: int,
    *,
    search: str | None = None,
    beyond: tuple[Status, int] | None = None,
    backwards: bool = False,
) -> list[int]:
    """Lists ids by group: oldest first if unfinished, and newest first if ended. `backwards` reverses it all."""
    groups = GROUPS[::-1] if backwards else GROUPS
    first = next(n for n, group in enumerate(groups) if beyond is None or beyond[0] in group)
    arms = (
        query(
            "overview.oldest_first" if status.is_final == backwards else "overview.newest_first",
            place=place,
            status=int(status),
            after=beyond[1] if beyond and place == 0 else None,
            matches=matches(search),
            limit=limit,
        )
        for place, group in enumerate(groups[first:])
        for status in group
        if status in statuses
    )
    return list(session.value("overview.page", statuses=Sql("\nUNION ALL\n".join(arms)), limit=limit))


def latest_ended(session: Session, limit: int, search: str | None) -> list[int]:
    return list(session.value("overview.latest_ended", limit=limit, matches=matches(search)))


def summaries(session: Session, operations: Sequence[int]) -> list[Row]:
    return session.rows("overview.summaries", ids=list(operations))


def circumstances(session: Session, operations: Collection[int]) -> dict[int, Row]:
    return {row["id"]: row for row in session.rows("overview.circumstances", ids=list(operations))}


def step_tables(session: Session, operation: int) -> list[Row]:
    return session.rows("overview.step_tables", id=operation)


def lock_holders(session: Session, operations: Collection[int]) -> list[Row]:
    return session.rows("overview.lock_holders", ids=list(operations)) if operations else []


def registry_table(session: Session, name: str) -> str | None:
    table: str | None = session.value("overview.registry_table", name=name)
    return table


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
    """Held operations by kind of wait. The upgrade from revision 0001 calls a wait `other` if it cannot tell."""
    held = dict.fromkeys([*(kind.label for kind in WaitKind), "other"], 0)
    return held | {row["waiting_kind"]: row["count"] for row in session.rows("overview.holds")}
