"""The step of a DELETE with `--cascade`: what it stages, and how it goes on when its foreign keys have changed."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

from bgops.cascade import first_look, sampling
from bgops.cascade.batch import ID, PART, ROOT_ID, WEIGHT, CascadeBatches
from bgops.cascade.listing import FEW_CHILDREN, Listing
from bgops.db.keys import Chunk, Key, Range, RowName
from bgops.db.queries import query
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.db.values import as_texts
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings
from bgops.errors import DatabaseError
from bgops.staging.rows import numbers
from bgops.staging.store import StoredRows
from bgops.steps.counts import Count
from bgops.steps.protocol import Fixed, Worker
from bgops.steps.stops import Failure
from bgops.store import jobs
from bgops.stored import to_fields
from bgops.text import plural
from bgops.waits import Hold

_MOST_FOLDED = 10_000


@dataclass(kw_only=True)
class CascadeStep(CascadeBatches):
    """Its `rows.listing` is the query for its roots, from which `Listing` writes the query that is staged."""

    kind = "cascade"

    is_ordered: bool = True
    roots_again: Template = field(default_factory=Template)  # takes a query for the roots that are due
    # The tables whose triggers are tried on a few rows before the first batch.
    tried_first: Sequence[int] = ()
    orphans: Sequence[Count] = ()  # for `verify`, the rows that a link with no foreign key has left behind

    @property
    def fixed(self) -> Fixed:
        fixed = super().fixed
        # Rows that are deleted no longer match, so a filter that is not read once can simply be listed again.
        staged = [*fixed.staged, "checksum"] if self.has_checksum else fixed.staged
        return replace(fixed, staged=staged, is_repeatable=self.method == "list")

    def continue_from(self, session: Session, earlier: Self) -> None:
        """The staged rows follow the links as they were. So all that lies under the remaining roots is listed anew."""
        super().continue_from(session, earlier)
        if not self.record.bounded or to_fields(self.graph) == to_fields(earlier.graph):
            return
        stored = StoredRows(self.record)
        for span in jobs.ranges_left(session, self.record):
            first, last = numbers(span)
            stored.run_on_column(session, "cascade.stage_rest_again", first, last, ROOT_ID)
        session.rows("cascade.end_jobs", **self.record.where)

    @property
    def has_first_look(self) -> bool:
        return bool(self.tried_first)

    def look_first(self, worker: Worker) -> None:
        first_look.try_triggers(worker, self, self.tried_first)

    def why_unfinished(self, session: Session) -> Hold | Failure | None:
        changed = StoredRows(self.record).changed(session)
        if self.record.bad_rows or not changed.bad:
            return super().why_unfinished(session)
        rows = f"{plural(changed.bad, 'row')} of {self.record.table_name}"
        summary = f"the rest is done, but {rows} went missing when partly deleted"
        return Failure(
            f"{summary}, such as the one with the key {', '.join(changed.example or ())}",
            fix="If one has only got another key, delete it under that key",
            logged=summary,
        )

    def listings(self, session: Session, largest_batch: float) -> list[str]:
        if self.record.bounded:
            # A root may be staged again because a parent was too slow together with its children.
            few, roots = 0, self.roots_again.fill(query("cascade.due_roots", id=self.record.id))
        else:
            few, roots = (
                int(min(largest_batch - 1, _MOST_FOLDED)),
                self.rows.listing.fill(self.within_range(session)),
            )
        session.run(set_local({FEW_CHILDREN: _MOST_FOLDED if self.has_deferred else few}))
        listing = Listing(self.graph, roots)
        if (blockers := listing.blockers()) and (found := session.run(blockers).rows):
            raise DatabaseError(found[0]["reason"], "23503")
        return [listing.in_order()]

    @property
    def unordered_listing(self) -> str:
        return Listing(self.graph, self.rows.listing.fill()).unordered()

    def rows_due(self, session: Session) -> int:
        return int(session.value("cascade.count_due", id=self.record.id))

    def forget_due(self, session: Session) -> None:
        session.rows("cascade.forget_due", id=self.record.id)

    def weight(self, session: Session, first: int, last: int) -> int:
        return StoredRows(self.record).total(session, first, last, WEIGHT)

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        """A staged row counts for as many rows as it stands for."""
        first, last = numbers(span)
        self.ahead.places = [WEIGHT, len(self.rows.staged) - 1]
        weights = self.store.texts(session, first, min(first + rows - 1, last), WEIGHT)
        totals = list(accumulate(int(each or 1) for each in weights))
        chunk = super().next_chunk(session, span, max(bisect_right(totals, rows), 1))
        if chunk.rows <= len(totals):
            return replace(chunk, rows=totals[chunk.rows - 1])
        return replace(chunk, rows=self.weight(session, *numbers(chunk.span)))

    def row_name(self, session: Session, key: Key) -> RowName:
        part, row = self._entry(session, int(key[0]))
        table = self.graph.table_of(part)
        columns = table.key or ["ctid"]
        values = as_texts(f"c.{identifier(name)}" for name in columns)
        found = session.run(
            f"SELECT {values} AS key FROM {table.source} c WHERE {table.among('c', [row])}"
        ).rows
        return RowName(columns, found[0]["key"] if found else [row] * len(columns), table.label)

    def from_first_row(self, session: Session, span: Range) -> Range:
        """Deleted children stay in their index, and may be too many to pass in time. Passing them once marks them."""
        part, row = self._entry(session, numbers(span)[0])
        for link in self.graph.links:
            if link.parent == part and link.is_indexed:
                child = self.graph.tables[link.child]
                session.run(
                    f"SELECT count(*) FROM {child.source} c WHERE {self.graph.has_parent_among(link, [row])}"
                )
        return span

    def _entry(self, session: Session, number: int) -> tuple[int, str]:
        ((part, row),) = self.store.values(session, [number], [PART, ID])
        return int(part), row

    def require_runnable(self, session: Session) -> None:
        updated = {link.child for link in self.graph.links if link.updates}
        for number, table in enumerate(self.graph.tables):
            if table.is_deleted or number in updated:
                session.run(f"EXPLAIN SELECT FROM {table.source} FOR UPDATE")

    def counts(self, where: str | None) -> list[Count]:
        return [*super().counts(where), *self.orphans]

    @property
    def captures_rows(self) -> bool:
        return bool(self.saves)

    def try_out(self, bench: Bench) -> Findings:
        return sampling.try_out(bench, self)
