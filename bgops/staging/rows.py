"""Which rows a step stages, and how a batch finds them again. They are numbered, and jobs tile the numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bgops.db.keys import Chunk, FromItem, Key, KeyColumn, Range
from bgops.db.quoting import literal
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.staging.store import Store
from bgops.steps.key_walk import KeyWalker

# The last staged column of rows that refer to each other. It says how many rows of a row's cycle come before it and
# after it, as a cycle is never split between batches.
CYCLE = "bgops_cycle"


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
class StagedRows(FromItem):
    columns: Sequence[KeyColumn]  # what a row is called in messages; if there are none, it goes by its number
    staged: Sequence[StagedColumn]
    named_by: Sequence[int] = ()  # the places of `columns` among the staged ones
    is_keyless: bool = False
    inserts: bool = False  # whether the staged rows are inserted into the table, and not found in it
    range_key: KeyWalker | None = None  # the walk that the method range would have had
    estimated_rows: int = 0
    sources: Sequence[str] = ()  # whoever reads the staged rows must be able to read these tables
    planner_settings: Mapping[str, str] = field(default_factory=dict)
    match: str = "true"  # the condition that joins a staged row, `bgops_staged`, to the table

    listing: Template = field(default_factory=Template)  # the query that is staged
    unfiltered_listing: Template | None = None  # what to stage instead, if a row makes the filter fail
    ordering: Template | None = None  # takes the listing, and puts children before their parents
    joined: Template = field(default_factory=Template)  # FROM and WHERE for a batch's staged rows

    @property
    def key(self) -> Sequence[KeyColumn]:
        """The columns by which a row is found again."""
        return () if self.is_keyless or self.inserts else self.columns

    @property
    def lock(self) -> str:
        """With the table locked first, a wait for it is not taken for a wait for a row."""
        return (
            f"LOCK ONLY {self.table} IN ROW EXCLUSIVE MODE"
            if self.inserts
            else f"SELECT FROM ONLY {self.table} LIMIT 0"
        )

    def next_chunk(self, session: Session, store: Store, span: Range, rows: int) -> Chunk:
        first, last = numbers(span)
        end = min(first + rows - 1, last)
        if self.staged[-1].name == CYCLE and end < last:
            cycle = store.texts(session, first, end, len(self.staged) - 1)[-1]
            before, after = map(int, (cycle or "0 0").split())
            if after:
                end = end - before - 1 if end - before > first else end + after
        return Chunk(Range(span.low, (str(end),), span.includes_low), end - first + 1, is_last=end == last)

    def load(self, session: Session, store: Store, span: Range) -> str:
        """Loads a batch's rows on the server, and returns a condition that helps the planner to find them."""
        first, last = numbers(span)
        pruning = {place: column for place, column in enumerate(self.staged) if column.prunes}
        distinct = store.load(session, first, last, distinct=list(pruning), after=self.lock)()
        # Partitions are pruned only by constants, which the planner cannot see in the staged rows.
        terms = [
            f"{pruning[place].prunes} = ANY ({literal(values)}::{pruning[place].type}[])"
            for place, values in distinct.items()
        ]
        if first == last and self.named_by and not self.inserts:
            # A small table is filtered before it is joined, so one row's error would be blamed on every other.
            (values,) = store.values(session, [first], self.named_by)
            terms += [
                column.compare(self.qualifier, "=", value)
                for column, value in zip(self.columns, values, strict=True)
                if value is not None
            ]
        return " AND ".join(terms) or "true"

    def name_of(self, session: Session, store: Store, cursor: Key) -> Key:
        if not self.named_by:
            return cursor
        (values,) = store.values(session, [int(cursor[0])], self.named_by)
        return tuple("NULL" if value is None else value for value in values)


def numbers(span: Range) -> tuple[int, int]:
    return int(span.low[0]) + (not span.includes_low), int(span.high[0])
