"""Saves the rows that a statement writes, in the statement itself.

An UPDATE's old values come from the statement's own snapshot of the table. If another transaction changed a row in
between, that is not the version that was overwritten, which shows in its `xmax`. The batch is then rolled back and
runs again with its rows locked first. Locking them always would cost a record of WAL for each.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier, literal
from bgops.db.session import Result, Session
from bgops.db.template import Template
from bgops.db.values import is_short
from bgops.dry_run.findings import RowChange
from bgops.errors import DatabaseError
from bgops.steps.ordering import in_order
from bgops.steps.saved_tables import BYTES_IN_A_CHUNK, DELETE, ROWS_IN_A_CHUNK, UPDATE, SavedTable
from bgops.steps.stops import Again
from bgops.stored import to_fields

# For a dry run, which keeps nothing.
_MOST_SHOWN = 500
_IS_OURS = "bgops_old.xmax = (SELECT pg_current_xact_id()::xid)"
# A multixact that was made during the statement could have the transaction's number, if the two counters are close.
_IS_AMBIGUOUS = "(SELECT mxid_age(pg_current_xact_id()::xid) BETWEEN 1 AND 100000)"
_NEXT_STATEMENT = "bgops.next_saved_statement()"
_ONE_FOR_THE_BATCH = (
    "coalesce(nullif(current_setting('bgops.statement', true), ''), "
    f"set_config('bgops.statement', {_NEXT_STATEMENT}::text, true))::bigint"
)


@dataclass(frozen=True)
class Write:
    """A batch's statement."""

    sql: Template = field(default_factory=Template)
    returns_count: bool = False  # whether its row count comes as the value `n0`
    saves: Sequence[SavedTable] = ()  # one for each of its writes, if it saves or shows their rows

    def count(self, result: Result) -> int:
        return int(result.rows[0]["n0"]) if self.returns_count else result.count


def outputs(table: SavedTable, alias: str) -> str:
    """What the write must return."""
    columns = [*table.key, *table.columns] if table.verb == UPDATE else table.columns
    return ", ".join(f"{alias}.{identifier(column.name)} AS bgops_new{n}" for n, column in enumerate(columns))


def collecting(writes: Sequence[tuple[str, SavedTable]], *, only_shows: bool) -> tuple[str, str]:
    """For WITH queries that return `outputs`: the queries to put after them, and the items for the main SELECT."""
    queries, items = [], []
    for n, (name, table) in enumerate(writes):
        rows, cells = f"bgops_saved{n}", ", ".join(f"c{place}" for place in range(len(table.cells)))
        layout = literal(to_fields(table))
        if table.own_links and not only_shows:
            queries.append(f"bgops_ordered{n} AS ({_for_walking_backward(name, table)})")
            name, whole = f"bgops_ordered{n}", literal(to_fields(replace(table, is_atomic=True)))  # noqa: PLW2901
            has_cycle = f"EXISTS (SELECT FROM {name} WHERE bgops_cycle IS NOT NULL)"
            layout = f"CASE WHEN {has_cycle} THEN {whole}::jsonb ELSE {layout}::jsonb END"
        queries.append(f"{rows} ({cells}, is_found, is_ours) AS ({_cells(name, table)})")
        if only_shows:
            shown = f"SELECT json_build_array(is_found, ARRAY[{cells}]) FROM {rows} LIMIT {_MOST_SHOWN}"
            items.append(f"to_json(ARRAY({shown})) AS shown{n}")
            continue
        items.append(
            f"(SELECT count(bgops.save((TABLE bgops_statement), {layout}, cells, current_user)) "
            f"FROM ({_chunks(rows, table)}) AS chunks) AS saved{n}"
        )
        if table.verb == UPDATE:
            key = f"ARRAY[{', '.join(f'c{place}' for place in table.key_places)}]"
            doubtful = f"SELECT FROM {rows} WHERE is_ours IS NOT TRUE"
            keys = f"SELECT json_agg(json_build_array({key}, is_found, is_ours AND NOT {_IS_AMBIGUOUS})) FROM {rows}"
            items.append(f"CASE WHEN EXISTS ({doubtful}) OR {_IS_AMBIGUOUS} THEN ({keys}) END AS doubts{n}")
    if not only_shows:
        number = _ONE_FOR_THE_BATCH if any(table.is_batch_wide for _, table in writes) else _NEXT_STATEMENT
        queries.append(f"bgops_statement AS MATERIALIZED (SELECT {number})")
        items.append("(TABLE bgops_statement) AS statement")
    return ", ".join(queries), ", ".join(items)


def _chunks(rows: str, table: SavedTable) -> str:
    """A chunk ends at a number of rows or of bytes, as the server holds several copies of it at once."""
    wide = [place for place, column in enumerate(table.cells) if not is_short(column.type)]
    size = " + ".join(f"coalesce(octet_length(c{place}), 0)" for place in wide)
    chunk = f"(row_number() OVER so_far - 1) / {ROWS_IN_A_CHUNK}"
    if wide:
        chunk += f" + sum({size}) OVER so_far / {BYTES_IN_A_CHUNK}"
    arrays = ", ".join(f"array_agg(c{place})" for place in range(len(table.cells)))
    return (
        f"SELECT ARRAY[{arrays}] AS cells FROM (SELECT *, {chunk} AS chunk, row_number() OVER so_far AS number "
        f"FROM {rows} WINDOW so_far AS (ROWS UNBOUNDED PRECEDING) ORDER BY chunk, number) AS numbered "
        "GROUP BY chunk ORDER BY chunk"
    )


def _for_walking_backward(name: str, table: SavedTable) -> str:
    """Orders rows that refer to each other, so that an undo can stop after any of them unless they form a cycle."""
    outputs = {column.name: f"bgops_new{n}" for n, column in enumerate(table.columns)}
    child, parent = ("c", "p") if table.verb == DELETE else ("p", "c")
    references = [
        " AND ".join(f"{child}.{outputs[own]} = {parent}.{outputs[other]}" for own, other in link.items())
        for link in table.own_links
    ]
    return in_order(
        f"SELECT *, row_number() OVER () AS bgops_row FROM {name}", [*outputs.values()], references
    )


def _cells(name: str, table: SavedTable) -> str:
    if table.verb != UPDATE:
        return (
            f"SELECT {', '.join(table.text(f'bgops_new{n}', c) for n, c in enumerate(table.columns))}, true, "
            f"true FROM {name}"
        )
    key = [table.text(f"bgops_new{n}", column) for n, column in enumerate(table.key)]
    old = [table.text(f"bgops_old.{identifier(column.name)}", column) for column in table.columns]
    new = [table.text(f"bgops_new{n}", column) for n, column in enumerate(table.columns, len(table.key))]
    same = " AND ".join(f"t.{identifier(c.name)} {c.equals} bgops_new{n}" for n, c in enumerate(table.key))
    columns = ", ".join(["xmax", *(identifier(column.name) for column in table.columns)])
    return (
        f"SELECT {', '.join([*key, *old, *new])}, bgops_old.xmax IS NOT NULL, {_IS_OURS} FROM {name} "
        f"LEFT JOIN LATERAL (SELECT {columns} FROM {table.name} t WHERE {same} OFFSET 0) AS bgops_old ON true"
    )


@dataclass
class Saver:
    """Runs statements that were made with `collecting`. Each slot has one, which lasts from batch to batch."""

    only_shows: bool = False
    shown: list[RowChange] = field(default_factory=list)
    _to_lock: list[tuple[SavedTable, list[Any]]] = field(default_factory=list)
    _locked: list[tuple[SavedTable, list[Any]]] = field(default_factory=list)

    # In this batch: each statement, table and verb.
    _saved: list[tuple[int, str, str]] = field(default_factory=list)
    _tried: set[tuple[str, str]] = field(default_factory=set)

    def untried(self) -> list[int]:
        """This batch's saving statements, if it has saved a kind of row whose undo has not been tried."""
        is_new = any((table, verb) not in self._tried for _, table, verb in self._saved)
        return sorted({statement for statement, _, _ in self._saved}) if is_new else []

    def note_tried(self) -> None:
        self._tried.update((table, verb) for _, table, verb in self._saved)

    def begin_batch(self, session: Session) -> None:
        self._saved = []
        wanted, self._to_lock, self._locked = self._to_lock, [], []
        self._locked = [(table, _lock(session, table, keys)) for table, keys in wanted]

    def run(self, session: Session, text: str, tables: Sequence[SavedTable]) -> Result:
        return self.take(session.run(text), tables)

    def take(self, result: Result, tables: Sequence[SavedTable]) -> Result:
        for n, table in enumerate(tables):
            for is_found, cells in result.rows[0].get(f"shown{n}") or ():
                change = table.change(cells)
                self.shown.append(
                    change if is_found else RowChange(change.table, change.key, None, change.after)
                )
            if result.rows[0].get(f"saved{n}"):
                self._saved.append((result.rows[0]["statement"], table.name, table.verb))
            if doubts := result.rows[0].get(f"doubts{n}"):
                self._require_locked(table, doubts)
        return result

    def _require_locked(self, table: SavedTable, rows: Sequence[Sequence[Any]]) -> None:
        if not all(is_found for _, is_found, _ in rows):
            raise DatabaseError(
                f"a trigger changes the key of {table.label}, so an undo could not find the row; cancel the "
                "operation, and queue it with --again and without --keep-undo",
                REFUSED,
            )
        locked = {tuple(key) for each, keys in self._locked if each.name == table.name for key in keys}
        if any(not is_ours and tuple(key) not in locked for key, _, is_ours in rows):
            self._to_lock = [*self._locked, (table, [key for key, _, _ in rows])]
            raise Again


def _lock(session: Session, table: SavedTable, keys: Sequence[Any]) -> list[Any]:
    same = " AND ".join(
        f"t.{identifier(c.name)} {c.equals} (wanted ->> {n})::{c.type}" for n, c in enumerate(table.key)
    )
    found = session.run(
        f"SELECT wanted FROM jsonb_array_elements({literal(json.dumps(keys, ensure_ascii=False))}) AS wanted, "
        f"LATERAL (SELECT FROM {table.name} t WHERE {same} FOR NO KEY UPDATE) AS locked"
    )
    return [row["wanted"] for row in found.rows]
