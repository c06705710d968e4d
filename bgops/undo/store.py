"""The rows that `--keep-undo` has saved, and the conflicts that an undo has met."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from bgops.db.keys import Key
from bgops.db.queries import query
from bgops.db.quoting import Sql, set_local
from bgops.db.session import Connection, Reply, Row, Session
from bgops.dry_run.findings import RowChange
from bgops.errors import Conflict, DatabaseError
from bgops.steps.saved_tables import SavedTable
from bgops.store.operations import Record
from bgops.stored import from_fields

_NUMBERS_IN_A_CHUNK = 1024
_GONE = {"expired": "have expired", "discarded": "were discarded"}


@dataclass(frozen=True)
class Slice:
    """Some of a chunk's rows, by their positions in it, which count from 1."""

    statement: int
    chunk: int
    step: int
    table: SavedTable
    low: int
    high: int
    bytes: int  # of the whole chunk

    @property
    def numbers(self) -> range:
        return range(
            self.chunk * _NUMBERS_IN_A_CHUNK + self.low, self.chunk * _NUMBERS_IN_A_CHUNK + self.high + 1
        )


@dataclass(frozen=True)
class Summary:
    table: SavedTable
    rows: int
    steps: int
    is_readable: bool


def find_record(session: Session, operation: int, *, lock: bool = False) -> Row:
    row = session.row("undo.record", id=operation, locking=Sql("FOR UPDATE" if lock else ""))
    if row is None:
        raise Conflict(f"operation {operation} has no saved rows, because it was not given --keep-undo")
    return row


def why_gone(operation: int, record: Row, *, is_in_use: bool = False) -> str | None:
    """Rows that are past their time are gone to a user, whether or not a runner has freed them yet."""
    state = (
        "expired" if record["state"] == "kept" and record["is_overdue"] and not is_in_use else record["state"]
    )
    return f"the saved rows of operation {operation} {_GONE[state]}" if state in _GONE else None


def discard(session: Session, operation: int) -> None:
    session.rows("undo.discard", id=operation)


def set_undone_by(session: Session, operation: int, undo: int) -> None:
    session.rows("undo.set_undone_by", id=operation, undo=undo)


def amend(session: Session, undo: Record, *, force: bool, allow: Sequence[str]) -> None:
    session.rows("undo.amend", force=force, allow=list(allow), **undo.where)


def layouts_by_step(session: Session, operation: int) -> list[tuple[int, SavedTable]]:
    return [
        (row["step"], from_fields(SavedTable, row["layout"]))
        for row in session.rows("undo.layouts_by_step", id=operation)
    ]


def of_statements(session: Session, operation: int, statements: Sequence[int]) -> list[Slice]:
    """What these statements have saved, backward."""
    found = chunks(
        session, operation, [max(statements), 2**62], [min(statements), 0], due_in=None, limit=None
    )
    return [each for each in found if each.statement in statements]


def due(session: Session, undo: Record, numbers: Sequence[int]) -> list[int]:
    return list(session.value("undo.due", id=undo.id, numbers=list(numbers)))


def take_over(session: Session, undo: Record, cancelled: int) -> bool:
    """Returns False if the cancelled undo is past its retention."""
    return bool(session.value("undo.take_over", cancelled=cancelled, **undo.where))


def summaries(session: Session, operation: int) -> list[Summary]:
    with session.rolled_back():
        return [
            Summary(
                from_fields(SavedTable, row["layout"]),
                row["rows"],
                row["steps"],
                session.value("undo.is_readable", chunk=row["example"]),
            )
            for row in session.rows("undo.layouts", id=operation)
        ]


def ends(session: Session, operation: int) -> tuple[Key, Key] | None:
    """The last saved row and the first, each as its statement, chunk and position."""
    row = session.one("undo.ends", id=operation)
    return (tuple(map(str, row["last"])), tuple(map(str, row["first"]))) if row["last"] else None


def chunks(
    session: Session,
    operation: int,
    start: Sequence[int],
    end: Sequence[int],
    *,
    due_in: int | None,
    limit: int | None,
) -> list[Slice]:
    """Whole chunks, backward from `start` to `end`. With `due_in`, only those that this undo is to try again."""
    record = session.later(query("undo.record", id=operation, locking=Sql("")))
    rows = session.rows(
        "undo.chunks_between",
        id=operation,
        from_statement=start[0],
        from_id=start[1],
        to_statement=end[0],
        to_id=end[1],
        only_due=due_in is not None,
        undo=due_in,
        limit=limit,
    )
    if why := why_gone(operation, record.rows[0], is_in_use=True):
        raise DatabaseError(f"{why}, so the undo cannot go on; cancel it", "55000")
    return [
        Slice(
            r["statement"], r["id"], r["step"], from_fields(SavedTable, r["layout"]), 1, r["rows"], r["bytes"]
        )
        for r in rows
    ]


def load(session: Session, undo: Record, slices: Sequence[Slice], prefix: str) -> Reply:
    """Puts each column of the slices' cells in a setting, whose name is the prefix and a number from 1.

    The reply's value is the number of slices that the role could read.
    """
    reply = session.later(
        query(
            "undo.load",
            chunks=[each.chunk for each in slices],
            lows=[each.low for each in slices],
            highs=[each.high for each in slices],
            width=len(slices[0].table.cells),
            prefix=prefix,
        )
    )
    session.later(set_local({"row_security": undo.settings["row_security"]}))
    return reply


def units(slices: Iterable[Slice]) -> list[list[Slice]]:
    """The slices that are undone in one statement."""
    return [
        list(unit)
        for _, unit in groupby(slices, lambda s: s.statement if s.table.is_atomic else (s.step, s.table))
    ]


def key_of(session: Session, row: Slice) -> Key:
    places = [place + 1 for place in row.table.key_places]
    return tuple(session.value("undo.cells", chunk=row.chunk, position=row.high, places=places) or ())


def changes(connection: Connection, operation: int, table: str | None) -> Iterator[RowChange]:
    """Reads one chunk at a time, each in a transaction of its own, so a slow reader holds no snapshot."""
    statement = chunk = 0
    while row := connection.row(
        "undo.chunks_after", id=operation, statement=statement, chunk=chunk, table=table
    ):
        statement, chunk, layout = row["statement"], row["id"], from_fields(SavedTable, row["layout"])
        if row["cells"] is None:
            raise DatabaseError(
                f"this role may no longer read {layout.label}, so the list is incomplete", "42501"
            )
        yield from map(layout.change, zip(*row["cells"], strict=True))
    if why := why_gone(operation, find_record(connection, operation), is_in_use=True):
        raise DatabaseError(f"{why} meanwhile, so the list is incomplete", "55000")


def take_due(session: Session, undo: Record, numbers: Sequence[int]) -> list[int]:
    """Those of the rows that are to be tried again. They are no longer conflicts, unless they are added again."""
    return list(session.value("undo.take_due", id=undo.id, numbers=list(numbers)))


def add_conflicts(session: Session, undo: Record, table: str, found: str, sqlstate: str) -> Reply:
    """`found` is a query such as `Segment.conflicts`. The reply's value is the numbers that have a reason."""
    return session.later(
        query("undo.add_conflicts", id=undo.id, table=table, sqlstate=sqlstate, found=Sql(found))
    )


def blocked(undo: Record, after: int = 0) -> Callable[[str], str]:
    """Gives the condition that a conflict has a hash. Those up to `after` that are to be tried again do not count."""
    return lambda value: query("undo.blocked", id=undo.id, after=after, hash=Sql(value))


def first_conflict(session: Session, undo: Record) -> Row:
    return session.one("undo.first_conflict", id=undo.id)


def begin_retry(session: Session, undo: Record, last: Key) -> None:
    """Adds a job over all the saved rows, which does only the conflicts. The caller holds the operation's lock."""
    session.rows("undo.begin_retry", last=last, **undo.where)


def count_conflicts(session: Session, undo: Record, *, is_due: bool) -> int:
    return int(session.value("undo.count_conflicts", id=undo.id, is_due=is_due))
