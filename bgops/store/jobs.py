"""Jobs: key ranges that tile an operation's range, with no gap and no overlap at any commit.

An operation begins as one job. `split` serves both to carve work for another slot and to cut out a key that
is in trouble, and merges jobs that have succeeded so that their number stays bounded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Connection, Row, Session
from bgops.errors import DatabaseError
from bgops.keys.key import Range, Value
from bgops.keys.walk import Step
from bgops.store.operations import Record

PENDING, WAITING, SUCCEEDED, FAILED = 0, 2, 3, 4
# An operation's counts are sums over its jobs, and are read at every carve.
_SUCCEEDED_KEPT = 50


class Lost(Exception):
    """The job is no longer this slot's as it knew it, or the operation was stopped."""


@dataclass(frozen=True)
class Job:
    operation: Record
    slot: str
    id: int
    cursor: Value | None
    last: Value
    was_waiting: bool

    @property
    def rest(self) -> Range:
        return _rest(self.operation, self.cursor, self.last)

    @property
    def where(self) -> dict[str, object]:
        return {**_of(self.operation), "job": self.id, "slot": self.slot}

    @property
    def owned(self) -> Sql:
        return Sql(query("jobs.owned", cursor=self.cursor, last=self.last, **self.where))


@dataclass(frozen=True)
class Left:
    pending: int
    waiting: int
    reason: str | None
    wait: float


def _of(operation: Record) -> dict[str, int]:
    return {"partition": operation.partition, "operation": operation.id}


def _rest(operation: Record, cursor: Sequence[str] | None, last: Sequence[str]) -> Range:
    return Range(tuple(cursor or operation.first_key or ()), tuple(last), includes_low=cursor is None)


def take(session: Session, operation: Record, slot: str, statuses: list[int]) -> Job | None:
    """The caller holds the operation's row lock."""
    row = session.row("jobs.take", slot=slot, statuses=statuses, **_of(operation))
    if row is None:
        return None
    cursor = row["cursor_key"] and tuple(row["cursor_key"])
    return Job(operation, slot, row["id"], cursor, tuple(row["last_key"]), row["was_waiting"])


def split(session: Session, job: Job, at: Value) -> Job:
    """Ends the job at a key inside it. The rest becomes a new job that nobody owns.

    The caller holds the operation's row lock.
    """
    if at == job.last:
        return job
    if not session.value("jobs.shorten", new_last=at, owned=job.owned):
        raise Lost
    session.rows("jobs.insert", after=at, last=job.last, **_of(job.operation))
    session.rows("jobs.merge", keep=_SUCCEEDED_KEPT, **_of(job.operation))
    return replace(job, last=at)


def advance(session: Session, job: Job, step: Step, first: str, also: str) -> bool:
    """In one message: runs the SQL `first`, and moves the cursor by compare-and-set.

    Returns the value of the SQL expression `also`.
    """
    move = query(
        "jobs.advance",
        cursor=job.cursor,
        last=job.last,
        new_cursor=step.span.high,
        status=SUCCEEDED if step.is_last else PENDING,
        rows=step.rows,
        also=Sql(also),
        **job.where,
    )
    (row,) = session.run(f"{first}; {move}").rows
    if not row["has_moved"]:
        raise Lost
    return bool(row["also"])


def commit(connection: Connection, job: Job, changed: int, first: str) -> float:
    """In one message: runs the SQL `first`, counts the changed rows, and commits. Returns what `first` took."""
    count = query("jobs.count_changed", rows=changed, **job.where)
    return float(connection.commit_after(f"{first}; {count}")["seconds"])


def set_aside(session: Session, job: Job, error: DatabaseError, *, wait: float | None) -> None:
    """The job waits that long; with no `wait`, it has failed."""
    status = FAILED if wait is None else WAITING
    if not session.value(
        "jobs.set_aside", status=status, sqlstate=error.sqlstate, error=str(error), wait=wait, owned=job.owned
    ):
        raise Lost
    if wait is None:
        session.rows("jobs.count_bad_row", **_of(job.operation))


def give_back(session: Session, job: Job) -> None:
    session.rows("jobs.give_back", owned=job.owned)


def left(session: Session, operation: Record) -> Left:
    return Left(**session.one("jobs.left", **_of(operation)))


def ranges_left(session: Session, operation: Record) -> list[Range]:
    rows = session.rows("jobs.ranges_left", **_of(operation))
    return [_rest(operation, row["cursor_key"], row["last_key"]) for row in rows]


def last_key(session: Session, operation: Record) -> Value:
    return tuple(session.value("jobs.last_key", **_of(operation)) or ())


def latest_failure(session: Session, operation: Record) -> Row | None:
    return session.row("jobs.latest_failure", **_of(operation))


def totals(session: Session, operation: Record) -> tuple[int, int]:
    """Rows examined, and rows changed."""
    row = session.one("jobs.totals", **_of(operation))
    return row["examined"], row["changed"]


def await_batches(session: Session, operation: int | None) -> None:
    session.rows("jobs.await_batches", operation=operation)
