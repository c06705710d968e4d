"""Where staged rows are kept, and those among them that changed before their batch ran."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from bgops.db.errors import is_lock_conflict
from bgops.db.keys import Key, KeyColumn
from bgops.db.queries import query
from bgops.db.quoting import Sql, set_local
from bgops.db.session import Reply, Row, Session
from bgops.db.values import EXACT_TEXT, as_text, is_short
from bgops.errors import DatabaseError
from bgops.store import jobs
from bgops.store.operations import Record

_ROWS_IN_A_CHUNK = 1000
_MOST_READ_AHEAD = 20_000


@dataclass(frozen=True)
class ChangedRow:
    number: int
    key: Key
    rows: int = 1  # rows with no key cannot be named, so they are only counted


@dataclass(frozen=True)
class Changed:
    due: int  # rows to stage again
    bad: int
    example: Sequence[str] | None


class Store(Protocol):
    """What a batch needs of its staged rows. A row has a number, and each of its columns has a place."""

    @property
    def rounds(self) -> int:
        """How many times rows have been staged."""

    def load(
        self, session: Session, first: int, last: int, *, distinct: Sequence[int], after: str
    ) -> Callable[[], dict[int, str]]:
        """Loads those rows for `loaded`, after the SQL `after`.

        The caller must call the result, which checks the load and gives the values at the `distinct` places.
        """

    def values(self, session: Session, numbers: Sequence[int], places: Sequence[int]) -> list[Key]: ...

    def texts(self, session: Session, first: int, last: int, place: int) -> Sequence[str | None]:
        """One of the columns that decide where a batch ends."""

    def add_changed(self, session: Session, rows: Sequence[ChangedRow], *, is_due: bool) -> None: ...


def loaded(place: int) -> str:
    """SQL for the array of texts that `load` has found in a column."""
    return f"nullif(current_setting('bgops.staged{place}', true), '')::text[]"


@dataclass
class ReadAhead:
    """The columns that decide where a batch ends are read for several batches at once."""

    places: Sequence[int] = ()
    first: int = 0
    columns: dict[int, list[str | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredRows:
    record: Record
    ahead: ReadAhead = field(default_factory=ReadAhead)

    @property
    def rounds(self) -> int:
        return self.record.staging_rounds

    def load(
        self, session: Session, first: int, last: int, *, distinct: Sequence[int], after: str
    ) -> Callable[[], dict[int, str]]:
        session.later(after)
        reply = self._read_later(session, "staging.read", first=first, last=last, distinct=list(distinct))

        def checked() -> dict[int, str]:
            if not reply.rows or any(row["count"] != last - first + 1 for row in reply.rows):
                raise _unreadable()
            return {place: reply.rows[place]["distinct_items"] for place in distinct}

        return checked

    def values(self, session: Session, numbers: Sequence[int], places: Sequence[int]) -> list[Key]:
        rows = self.read(session, "staging.names", numbers=list(numbers), places=list(places))
        return [tuple(row["key"]) for row in rows]

    def texts(self, session: Session, first: int, last: int, place: int) -> Sequence[str | None]:
        ahead = self.ahead
        if not ahead.first <= first <= last < ahead.first + len(ahead.columns.get(place, ())):
            end = last + min(8 * (last - first + 1), _MOST_READ_AHEAD)
            rows = self.read(session, "staging.texts", first=first, last=end, places=[place, *ahead.places])
            ahead.first, ahead.columns = first, {row["place"]: row["items"] for row in rows}
        found = ahead.columns.get(place, [])[first - ahead.first : last - ahead.first + 1]
        if len(found) != last - first + 1:
            raise _unreadable()
        return found

    def total(self, session: Session, first: int, last: int, place: int) -> int:
        return int(self.read(session, "staging.total", first=first, last=last, place=place)[0]["result"])

    def run_on_column(self, session: Session, name: str, first: int, last: int, place: int) -> None:
        """Runs a named query on one column of those rows. It must return how many of them it has seen."""
        if self.read(session, name, first=first, last=last, place=place)[0]["seen"] != last - first + 1:
            raise _unreadable()

    def add_changed(self, session: Session, rows: Sequence[ChangedRow], *, is_due: bool) -> None:
        if rows:
            listed = json.dumps([asdict(row) for row in rows], ensure_ascii=False)
            session.rows("staging.add_changed", id=self.record.id, rows=listed, is_due=is_due)

    def changed(self, session: Session) -> Changed:
        return Changed(**session.one("staging.changed", id=self.record.id))

    def read(self, session: Session, name: str, **values: Any) -> list[Row]:
        """Runs a named query on the staged rows."""
        return self._read_later(session, name, **values).rows

    def _read_later(self, session: Session, name: str, **values: Any) -> Reply:
        # Batches run with row security off, which makes reading a table that has a policy an error.
        session.later("SET LOCAL row_security = on")
        reply = session.later(query(name, id=self.record.id, chunk=_ROWS_IN_A_CHUNK, **values))
        session.later(set_local({"row_security": self.record.settings["row_security"]}))
        return reply


def _unreadable() -> DatabaseError:
    return DatabaseError(
        "its staged rows cannot be read; the role needs SELECT on every table that the statement reads",
        "42501",
    )


def begin_round(session: Session, record: Record) -> bool:
    """Returns False if another slot is staging this round, or has done so since the record was read."""
    try:
        session.rows("staging.take_turn", id=record.id)
    except DatabaseError as error:
        if is_lock_conflict(error):
            return False
        raise
    # If it kept its lock on the table of operations, dropping an old partition would cancel a long staging.
    with session.rolled_back():
        return bool(session.value("staging.rounds", **record.where) == record.staging_rounds)


def stage(
    session: Session, record: Record, listing: str, types: dict[str, str], sources: Sequence[str]
) -> int:
    """Runs the listing, and stores its rows after those that are staged already. Returns how many there were.

    `types` has the type of each of its columns. Whoever reads the rows must be able to read the `sources`.
    """
    found = query("staging.found", listing=Sql(listing))
    if not session.value("catalog.prints_exactly"):
        found = query("staging.found_then_set", listing=Sql(listing), settings=Sql(set_local(EXACT_TEXT)))
    wide = [name for name, type_name in types.items() if not is_short(type_name)]
    size = " + ".join(f"coalesce(octet_length({name}::text), 0)" for name in wide)
    arrays = (f"array_agg({as_text(name, type_name)}) AS {name}" for name, type_name in types.items())
    return int(
        session.value(
            "staging.stage",
            id=record.id,
            found=Sql(found),
            before=record.staged_rows,
            chunk=_ROWS_IN_A_CHUNK,
            bytes=Sql(f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING)" if wide else "0"),
            arrays=Sql(", ".join(arrays)),
            places=Sql(", ".join(f"({place}, {name})" for place, name in enumerate(types))),
            sources=list(sources),
        )
    )


def finish_round(
    session: Session, record: Record, slot: str, rows: int, weight: int, key: Sequence[KeyColumn]
) -> None:
    """Adds a job for the rows that were just staged."""
    columns = json.dumps([{"name": column.name} for column in key], ensure_ascii=False)
    values = {
        "slot": slot,
        "rows": rows,
        "weight": weight,
        "rounds": record.staging_rounds,
        "columns": columns,
    }
    if not session.value("staging.finish_round", **values, **record.where):
        raise jobs.Lost
    if rows:
        after, last = (str(record.staged_rows),), (str(record.staged_rows + rows),)
        session.rows("jobs.insert", partition=record.partition, operation=record.id, after=after, last=last)
