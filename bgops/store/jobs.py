"""Jobs: key ranges that cover an operation's range, with no gap and no overlap at any commit.

An operation begins as one job. `split` is used both to leave work for another slot and to isolate a failing
key. It also merges jobs that have succeeded, so that their number stays bounded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from bgops.db.encoding import storable
from bgops.db.keys import Chunk, Key, Range, RowName
from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Row, Session
from bgops.errors import DatabaseError
from bgops.statuses import JobStatus
from bgops.store.operations import Record

# An operation's counts are sums over its jobs, and are read at every split.
_SUCCEEDED_KEPT = 50
MOST_CANARY_KEYS = 1000


class Lost(Exception):
    """The job has changed or now belongs to another slot, or the operation was stopped."""


@dataclass(frozen=True)
class Job:
    operation: Record
    slot: str
    id: int
    cursor: Key | None
    last: Key
    was_waiting: bool
    attempts: int  # how many times in a row its key has missed the deadline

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
class Remaining:
    """The jobs that are still to be done."""

    pending: int
    waiting: int
    sqlstate: str | None  # this and the error say why the first of them is waiting
    error: str | None
    wait: float  # seconds until the first of them is tried again


def _of(operation: Record) -> dict[str, int]:
    return {"partition": operation.partition, "operation": operation.id}


def _rest(operation: Record, cursor: Sequence[str] | None, last: Sequence[str]) -> Range:
    return Range(tuple(cursor or operation.first_key or ()), tuple(last), includes_low=cursor is None)


def take(session: Session, operation: Record, slot: str, statuses: list[JobStatus]) -> Job | None:
    """The caller holds the operation's row lock."""
    row = session.row("jobs.take", slot=slot, statuses=statuses, **_of(operation))
    if row is None:
        return None
    cursor = row["cursor_key"] and tuple(row["cursor_key"])
    return Job(
        operation, slot, row["id"], cursor, tuple(row["last_key"]), row["was_waiting"], row["attempts"]
    )


def split(session: Session, job: Job, at: Key) -> Job:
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


def move_cursor(session: Session, job: Job, chunk: Chunk, *, first: str) -> None:
    """In one message: runs the SQL `first`, and moves the cursor by compare-and-set."""
    move = query(
        "jobs.move_cursor",
        cursor=job.cursor,
        last=job.last,
        new_cursor=chunk.span.high,
        status=JobStatus.SUCCEEDED if chunk.is_last else JobStatus.PENDING,
        rows=chunk.rows,
        **job.where,
    )
    if not session.run(f"{first}; {move}").rows[0]["has_moved"]:
        raise Lost


def count_written(job: Job, changed: int, total: int, tables: Mapping[str, Sequence[int]]) -> str:
    """A batch's last statement. It returns `seconds`, the time that its message has taken so far."""
    return query("jobs.count_written", rows=changed, total=total, tables=tables or None, **job.where)


def set_aside(session: Session, job: Job, error: DatabaseError, *, rows: int, name: RowName) -> None:
    """Fails the job, which covers one key and that many rows."""
    _stop(session, job, JobStatus.FAILED, error, wait=None, attempts=0)
    session.rows("jobs.count_bad_rows", rows=rows, bad_row=asdict(name), **job.where)


def postpone(session: Session, job: Job, error: DatabaseError, *, wait: float, attempts: int) -> None:
    _stop(session, job, JobStatus.WAITING, error, wait=wait, attempts=attempts)


def _stop(
    session: Session, job: Job, status: JobStatus, error: DatabaseError, *, wait: float | None, attempts: int
) -> None:
    values = {"status": status, "sqlstate": error.sqlstate, "error": storable(session, str(error))}
    if not session.value("jobs.set_aside", wait=wait, attempts=attempts, owned=job.owned, **values):
        raise Lost


def give_back(session: Session, job: Job) -> None:
    session.rows("jobs.give_back", owned=job.owned)


def give_back_all(session: Session, operation: Record, slot: str) -> None:
    session.rows("jobs.give_back_all", slot=slot, **_of(operation))


def step_has_committed(session: Session, operation: Record, *, counts_idle: bool = True) -> bool:
    """Whether a batch of the present step has committed. Unless `counts_idle`, it must have written something."""
    return bool(session.value("jobs.step_has_committed", counts_idle=counts_idle, **_of(operation)))


def remaining(session: Session, operation: Record) -> Remaining:
    return Remaining(**session.one("jobs.remaining", **_of(operation)))


def ranges_left(session: Session, operation: Record) -> list[Range]:
    rows = session.rows("jobs.ranges_left", **_of(operation))
    return [_rest(operation, row["cursor_key"], row["last_key"]) for row in rows]


def last_key(session: Session, operation: Record) -> Key:
    return tuple(session.value("jobs.last_key", **_of(operation)) or ())


def latest_failure(session: Session, operation: Record) -> Row | None:
    return session.row("jobs.latest_failure", **_of(operation))


def totals(session: Session, operation: Record) -> tuple[int, int]:
    """Rows examined, and rows changed."""
    row = session.one("jobs.totals", **_of(operation))
    return row["examined"], row["changed"]


def rows_written(session: Session, operation: Record) -> int:
    """The rows that limits count."""
    return int(session.value("jobs.rows_written", **_of(operation)))


def add_canary_keys(session: Session, job: Job, keys: Sequence[str]) -> None:
    session.rows(
        "jobs.add_canary_keys", keys=list(keys[:MOST_CANARY_KEYS]), most=MOST_CANARY_KEYS, **job.where
    )


def canary_keys(session: Session, operation: Record) -> list[str]:
    return list(session.value("jobs.canary_keys", **_of(operation)))


def lock_all(session: Session, operation: Record) -> None:
    """Waits for any batch that is in flight, and keeps others from starting."""
    session.rows("jobs.lock_all", **_of(operation))


def await_batches(session: Session, operation: int | None) -> None:
    session.rows("jobs.await_batches", operation=operation)
