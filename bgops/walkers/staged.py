"""Walks rows that were listed once and numbered. Jobs tile the numbers as they tile keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from bgops.db.keys import Chunk, Key, KeyColumn, Range
from bgops.db.quoting import literal
from bgops.db.session import Session
from bgops.store import staged
from bgops.store.operations import Record
from bgops.stored import from_fields
from bgops.walkers.key_ranges import KeyWalker
from bgops.walkers.protocol import Walker
from bgops.walkers.whole_table import WholeTableWalker

_LONG_FILTER = 20_000


@dataclass(frozen=True)
class StagedColumn:
    name: str  # in the listing query, and in `bgops_staged`
    type: str
    collation: str | None = None
    prunes: str | None = None  # the target's column that it equals, if that is part of a partition key

    def read(self, text: str) -> str:
        """SQL that turns staged text back into the value."""
        return f"{text}::{self.type}" + (f" COLLATE {self.collation}" if self.collation else "")


@dataclass(kw_only=True)
class StagedWalker(Walker):
    """Its condition is a FROM item named `bgops_staged`, followed by the WHERE that joins it to the target."""

    kind = "staged"

    table: str
    only: bool
    alias: str | None
    columns: Sequence[KeyColumn]  # what a row is called in messages; if there are none, it goes by its number
    index: str = ""
    # A runner of the first release cannot read the operation without these two.
    unique: bool = True
    signature: str = ""
    bounding: Sequence[str] = ()

    listing: tuple[str, str]  # the query that is staged, before and after a further condition on the target
    unfiltered_listing: tuple[str, str] | None = None  # what to stage instead, if a row makes the filter fail
    planner_settings: Mapping[str, str] = field(default_factory=dict)
    staged: Sequence[StagedColumn]
    named_by: Sequence[int]  # the positions of `columns` among the staged ones
    match: str = "true"
    sources: Sequence[str]  # whoever reads the staged rows must be able to read these tables
    estimated_rows: int
    is_keyless: bool = False
    is_ordered: bool = False
    inserts: bool = False  # whether the staged rows are inserted into the table, and not found in it
    key: Mapping[str, Any] | None = None  # the KeyWalker that `range` would have used
    given_key: Sequence[str] = ()
    # The column that says how many rows of a row's cycle come before it and after it. A cycle is never split.
    cycle_place: int | None = None

    _record: Record = field(init=False)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        columns = [from_fields(KeyColumn, each) for each in stored["columns"]]
        staged_columns = [from_fields(StagedColumn, each) for each in stored["staged"]]
        return from_fields(cls, {**stored, "columns": columns, "staged": staged_columns})

    def open(self, record: Record) -> None:
        self._record = record

    @property
    def key_walker(self) -> KeyWalker | None:
        return KeyWalker.from_json(self.key) if self.key else None

    def listings(self, session: Session, record: Record, batch_size: float) -> list[str]:
        """The query to stage now and, if a row can make its filter fail, the one to stage instead."""
        condition = f"({self._restriction(session, record)})"
        return [condition.join(parts) for parts in (self.listing, self.unfiltered_listing) if parts]

    def weight(self, session: Session, first: int, last: int) -> int:
        """How many rows these staged ones stand for."""
        return last - first + 1

    def _restriction(self, session: Session, record: Record) -> str:
        if record.bounded and not self.is_keyless:
            keys = [self.staged[place] for place in self.named_by]
            columns = ", ".join(f"{each.read(f'key[{n}]')} AS {each.name}" for n, each in enumerate(keys, 1))
            return f"EXISTS (SELECT FROM ({staged.due_keys(record, columns)}) AS bgops_staged WHERE {self.match})"
        if record.key_bounds and (walker := self.key_walker):
            span = Range(tuple(record.key_bounds["low"]), tuple(record.key_bounds["high"]), includes_low=True)
            # IS TRUE keeps the listing off the key's index, which would give the rows in key order.
            return f"({' OR '.join(walker.conditions(session, span))}) IS TRUE"
        return "true"

    def bounds(self, session: Session) -> Range | None:
        return Range(("1",), (str(max(self.estimated_rows, 1)),), includes_low=True)

    def estimate(self, session: Session, span: Range, family: Sequence[int]) -> int:
        return self.estimated_rows

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        first, last = numbers(span)
        end = min(first + rows - 1, last)
        if self.cycle_place is not None and end < last:
            ((cycle,),) = staged.names(session, self._record, [end], [self.cycle_place])
            before, after = map(int, (cycle or "0 0").split())
            if after:
                end = end - before - 1 if end - before > first else end + after
        return Chunk(Range(span.low, (str(end),), span.includes_low), end - first + 1, is_last=end == last)

    def conditions(self, session: Session, span: Range) -> list[str]:
        first, last = numbers(span)
        pruning = [place for place, column in enumerate(self.staged) if column.prunes]
        # This locks the table's name, so that it means the same table until the batch ends.
        lock = (
            f"LOCK ONLY {self.table} IN ROW EXCLUSIVE MODE"
            if self.inserts
            else f"SELECT FROM ONLY {self.table} LIMIT 0"
        )
        arrays = staged.read(session, self._record, first, last, distinct=pruning, after=lock)
        # Partitions are pruned only by constants, which the planner cannot see in the FROM item.
        constants = [
            f" AND {column.prunes} = ANY ({literal(row['distinct_items'])}::{column.type}[])"
            for column, row in zip(self.staged, arrays, strict=True)
            if column.prunes
        ]
        if first == last and self.named_by and not self.inserts:
            constants += self._only_this_row(session, first)
        return [self._from_item(first) + "".join(constants)]

    def _only_this_row(self, session: Session, number: int) -> list[str]:
        """A small table is filtered before it is joined, so one row's error would be blamed on every other."""
        (values,) = staged.names(session, self._record, [number], self.named_by)
        return [
            f" AND {column.compare(self.qualifier, '=', value)}"
            for column, value in zip(self.columns, values, strict=True)
            if value is not None
        ]

    def example(self, session: Session, span: Range, rows: int) -> tuple[list[str], Range]:
        return [self.probe_condition()], span

    def probe_condition(self) -> str:
        return self._from_item(1)

    def rows_in(self, condition: str) -> str | None:
        return f"FROM {self.source}, {condition}" if self.named_by and not self.inserts else None

    def name_of(self, session: Session, key: Key) -> Key:
        if not self.named_by:
            return key
        (values,) = staged.names(session, self._record, [int(key[0])], self.named_by)
        return tuple("NULL" if value is None else value for value in values)

    def unchanged(self, relation: int) -> str:
        return f"to_regclass({literal(self.table)})::oid = {relation}"

    def for_verifying(self, *, is_filtered: bool) -> Walker:
        # A snapshot's filter, or one with a long list, costs as much for one range as for the whole table.
        is_costly = self._record.method == "snapshot" or len("".join(self.listing)) > _LONG_FILTER
        if (keys := self.key_walker) and not (is_filtered and is_costly):
            return keys.for_verifying(is_filtered=is_filtered)
        return WholeTableWalker(table=self.table, only=self.only, alias=self.alias)

    def _from_item(self, first: int) -> str:
        """Each array is in a subquery, so the planner expects ten rows and looks each one up by index."""
        values = ", ".join(f"{column.read(column.name)} AS {column.name}" for column in self.staged)
        lists = ", ".join(f"(SELECT {staged.loaded(place)})" for place in range(len(self.staged)))
        names = ", ".join(column.name for column in self.staged)
        return (
            f"(SELECT {values}, bgops_place + {first - 1} AS bgops_number "
            f"FROM unnest({lists}) WITH ORDINALITY AS bgops_texts ({names}, bgops_place)) AS bgops_staged "
            f"WHERE {self.match}"
        )


def numbers(span: Range) -> tuple[int, int]:
    return int(span.low[0]) + (not span.includes_low), int(span.high[0])
