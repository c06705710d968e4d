"""Walks the staged rows of a DELETE with `--cascade`, which are in an order that has children before their parents."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

from bgops.db.keys import Chunk, Key, Range, RowName
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.store import staged
from bgops.store.operations import Record
from bgops.walkers.graph import Graph
from bgops.walkers.staged import StagedWalker, numbers

_PART, _ID, _ROOT, _WEIGHT = range(4)
# A setting that tells the listing how many children a parent may stand for.
FEW_CHILDREN = "bgops.few_children"
_MOST_FOLDED = 10_000


@dataclass(kw_only=True)
class CascadeWalker(StagedWalker):
    kind = "cascade"

    graph: Graph
    blockers: tuple[str, str] | None  # a query for a row that would make the statement fail, as `reason`
    # The same two queries for roots that are staged again. Between their parts goes a query for those roots.
    listing_again: tuple[str, str]
    blockers_again: tuple[str, str] | None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return super().from_json({**stored, "graph": Graph.from_json(stored["graph"])})

    def listings(self, session: Session, record: Record, batch_size: float) -> list[str]:
        # A root may be staged again because a parent was too slow together with its children.
        few = 0 if record.bounded else int(min(batch_size - 1, _MOST_FOLDED))
        session.run(set_local({FEW_CHILDREN: few}))
        if record.bounded:
            hole = staged.due_keys(record, "key[1] AS bgops_root")
            listing, blockers = self.listing_again, self.blockers_again
        else:
            hole, listing, blockers = self._restriction(session, record), self.listing, self.blockers
        if blockers and (found := session.run(f"({hole})".join(blockers)).rows):
            raise DatabaseError(found[0]["reason"], "23503")
        return [f"({hole})".join(listing)]

    def weight(self, session: Session, first: int, last: int) -> int:
        return staged.total(session, self._record, first, last, _WEIGHT)

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        """A staged row counts for as many rows as it stands for."""
        first, last = numbers(span)
        totals = list(
            accumulate(staged.integers(session, self._record, first, min(first + rows - 1, last), _WEIGHT))
        )
        chunk = super().next_chunk(session, span, max(bisect_right(totals, rows), 1))
        weight = (
            totals[chunk.rows - 1]
            if chunk.rows <= len(totals)
            else self.weight(session, *numbers(chunk.span))
        )
        return replace(chunk, rows=weight)

    def row_name(self, session: Session, key: Key) -> RowName:
        part, row = self._entry(session, int(key[0]))
        table = self.graph.table_of(part)
        columns = table.key or ["ctid"]
        values = ", ".join(f"c.{identifier(name)}::text" for name in columns)
        found = session.run(
            f"SELECT ARRAY[{values}] AS key FROM {table.source} c WHERE {table.among('c', [row])}"
        ).rows
        return RowName(columns, found[0]["key"] if found else [row] * len(columns), table.label)

    def from_first_row(self, session: Session, span: Range) -> Range:
        """Deleted children stay in their index, and may be too many to pass in time. Passing them once marks them."""
        part, row = self._entry(session, int(span.low[0]) + (not span.includes_low))
        for link in self.graph.links:
            if link.parent == part and link.is_indexed:
                child = self.graph.tables[link.child]
                session.run(
                    f"SELECT count(*) FROM {child.source} c WHERE {self.graph.has_parent_among(link, [row])}"
                )
        return span

    def _entry(self, session: Session, number: int) -> tuple[int, str]:
        ((part, row),) = staged.names(session, self._record, [number], [_PART, _ID])
        return int(part), row
