"""Staged rows, and those among them that changed before their batch ran."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bgops.db.errors import is_lock_conflict
from bgops.db.keys import Key, Range
from bgops.db.queries import query
from bgops.db.quoting import Sql, set_local
from bgops.db.session import Connection, Row, Session
from bgops.errors import DatabaseError
from bgops.store.operations import Record
from bgops.store.slots import Slot

ROWS_IN_A_CHUNK = 1000
# Batches run with row security off, which makes reading a table that has a policy an error.
_UNDER_POLICY = "SET LOCAL row_security = on"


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


def set_key_bounds(session: Session, operation: int, span: Range, estimate: int) -> None:
    session.rows(
        "staged.set_key_bounds", id=operation, bounds={"low": span.low, "high": span.high}, rows=estimate
    )


def begin_round(session: Session, record: Record) -> bool:
    """Returns False if another slot is staging this round, or has done so since the record was read."""
    try:
        session.rows("staged.take_turn", id=record.id)
    except DatabaseError as error:
        if is_lock_conflict(error):
            return False
        raise
    # If it kept its lock on the table of operations, dropping an old partition would cancel a long staging.
    with session.rolled_back():
        return bool(session.value("staged.rounds", **record.where) == record.staging_rounds)


def should_stop(session: Session, slot: Slot) -> bool:
    return bool(session.value("staged.should_stop", id=slot.operation, tag=slot.tag))


def stage(
    session: Session,
    record: Record,
    listing: str,
    columns: Sequence[str],
    *,
    wide: Sequence[str],
    sources: Sequence[str],
    exact_text: str | None,
) -> int:
    """Runs the listing, and stores its rows after those that are staged already. Returns how many there were.

    `wide` names the columns whose values may be long. `exact_text` is SQL that changes how values are printed.
    """
    found = query("staged.found", listing=Sql(listing))
    if exact_text:
        found = query("staged.found_then_set", listing=Sql(listing), settings=Sql(exact_text))
    size = " + ".join(f"coalesce(octet_length({name}::text), 0)" for name in wide)
    # concat() uses the type's output function. A cast to text can lose something, such as trailing spaces.
    texts = {
        name: f"CASE num_nulls({name}) WHEN 0 THEN concat({name}) END" if name in wide else f"{name}::text"
        for name in columns
    }
    return int(
        session.value(
            "staged.stage",
            id=record.id,
            found=Sql(found),
            before=record.staged_rows,
            chunk=ROWS_IN_A_CHUNK,
            bytes=Sql(f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING)" if wide else "0"),
            arrays=Sql(", ".join(f'array_agg({text} COLLATE "C") AS {name}' for name, text in texts.items())),
            places=Sql(", ".join(f"({place}, {name})" for place, name in enumerate(columns))),
            sources=list(sources),
        )
    )


def finish_round(
    session: Session, record: Record, slot: str, rows: int, weight: int, key_names: Sequence[str]
) -> bool:
    """Adds a job for the rows that were just staged. Returns False if the slot has lost the operation."""
    columns = json.dumps([{"name": name} for name in key_names], ensure_ascii=False)
    values = {
        "slot": slot,
        "rows": rows,
        "weight": weight,
        "rounds": record.staging_rounds,
        "columns": columns,
    }
    if not session.value("staged.finish_round", **values, **record.where):
        return False
    session.rows("staged.forget_due", id=record.id)
    if rows:
        after, last = (str(record.staged_rows),), (str(record.staged_rows + rows),)
        session.rows("jobs.insert", partition=record.partition, operation=record.id, after=after, last=last)
    return True


def read(
    session: Session, record: Record, first: int, last: int, *, distinct: Sequence[int], after: str
) -> list[Row]:
    """Loads those rows for `loaded`, and returns a row for each column. The SQL `after` is sent first."""
    values = {
        "id": record.id,
        "first": first,
        "last": last,
        "chunk": ROWS_IN_A_CHUNK,
        "distinct": list(distinct),
    }
    rows = session.run(f"{after}; {_UNDER_POLICY}; {query('staged.read', **values)}").rows
    if not rows or any(row["count"] != last - first + 1 for row in rows):
        raise _unreadable()
    return rows


def integers(session: Session, record: Record, first: int, last: int, place: int) -> list[int]:
    """Those rows' values in one column."""
    found = _of_column(session, record, first, last, place, "staged.integers")
    if len(found or ()) != last - first + 1:
        raise _unreadable()
    return list(found)


def total(session: Session, record: Record, first: int, last: int, place: int) -> int:
    return int(_of_column(session, record, first, last, place, "staged.total"))


def _of_column(session: Session, record: Record, first: int, last: int, place: int, name: str) -> Any:
    values = {"id": record.id, "first": first, "last": last, "place": place, "chunk": ROWS_IN_A_CHUNK}
    rows = session.run(f"{_UNDER_POLICY}; {query(name, **values)}").rows
    session.run(set_local({"row_security": record.settings["row_security"]}))
    return rows[0]["result"]


def _unreadable() -> DatabaseError:
    return DatabaseError(
        "its staged rows cannot be read; the role needs SELECT on every table that the statement reads",
        "42501",
    )


def loaded(place: int) -> str:
    """SQL for the array of texts that `read` has found in a column."""
    return f"current_setting('bgops.staged{place}', true)::text[]"


def names(session: Session, record: Record, numbers: Sequence[int], places: Sequence[int]) -> list[Key]:
    """Those rows' values in the columns at these places."""
    values = {"id": record.id, "numbers": list(numbers), "places": list(places), "chunk": ROWS_IN_A_CHUNK}
    rows = session.run(f"{_UNDER_POLICY}; {query('staged.names', **values)}").rows
    session.run(set_local({"row_security": record.settings["row_security"]}))
    return [tuple(row["key"]) for row in rows]


def add_changed(session: Session, record: Record, rows: Sequence[ChangedRow], *, is_due: bool) -> None:
    if rows:
        listed = json.dumps([asdict(row) for row in rows], ensure_ascii=False)
        session.rows("staged.add_changed", id=record.id, rows=listed, is_due=is_due)


def changed(session: Session, record: Record) -> Changed:
    return Changed(**session.one("staged.changed", id=record.id))


def due_keys(record: Record, columns: str) -> str:
    """A query for the rows that are to be staged again. `columns` selects from their array `key`."""
    return query("staged.due_keys", id=record.id, columns=Sql(columns))


def free(connection: Connection) -> None:
    """Deletes the staged rows of every operation that has ended, in short transactions."""
    while True:
        with connection.transaction():
            if not connection.value("staged.free"):
                return
