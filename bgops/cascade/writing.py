"""The statements with which a cascade's batch changes rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

from bgops.cascade import triggers
from bgops.cascade.graph import ROOT, Graph
from bgops.cascade.late import Closure
from bgops.cascade.triggers import Suspect
from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.steps import capture
from bgops.steps.capture import Saver
from bgops.steps.saved_tables import SavedTable


class PartWriter:
    def __init__(
        self,
        session: Session,
        graph: Graph,
        saver: Saver,
        saved: Sequence[SavedTable | None],
        suspects: Sequence[Suspect],
    ) -> None:
        """`saved` says for each part how its rows are saved. It is empty if they are not."""
        self._session, self._graph, self._saver, self._saved = session, graph, saver, saved
        self._suspects = suspects
        self.written: Counter[int] = Counter()  # by table
        self.by_part: Counter[int] = Counter()

    def write(self, conditions: Mapping[int, str]) -> list[int]:
        """Writes the rows of each part that pass its condition, in one statement, and returns their counts.

        Foreign keys are checked at the end of a statement, so the rows of a cycle can go in this way.
        """
        tables = {part: self._graph.place_of(part) for part in conditions}
        with triggers.watching(
            self._session, [each for each in self._suspects if each.table in tables.values()]
        ):
            counts = self._run(
                {part: self._statement(part, condition) for part, condition in conditions.items()}
            )
        for part, count in zip(conditions, counts, strict=True):
            self.written[tables[part]] += count
            self.by_part[part] += count
        return counts

    def _run(self, statements: Mapping[int, str]) -> list[int]:
        if len(statements) == 1 and not self._saved:
            return [self._session.run(*statements.values()).count]
        tables = [table for part in statements if self._saved and (table := self._saved[part])]
        returning = [capture.outputs(table, "c") for table in tables] or ["1"] * len(statements)
        queries = [f"w{n} AS ({text} RETURNING {returning[n]})" for n, text in enumerate(statements.values())]
        items = [f"(SELECT count(*) FROM w{n}) AS n{n}" for n in range(len(statements))]
        if tables:
            writes = [(f"w{n}", table) for n, table in enumerate(tables)]
            more_queries, more_items = capture.collecting(writes, only_shows=self._saver.only_shows)
            queries, items = [*queries, more_queries], [*items, more_items]
        (row,) = self._saver.run(
            self._session, f"WITH {', '.join(queries)} SELECT {', '.join(items)}", tables
        ).rows
        return [row[f"n{n}"] for n in range(len(statements))]

    def finish(self, closure: Closure) -> int:
        """Writes the closure, children first. Returns how many rows of the root's table a trigger has kept."""
        graph, kept = self._graph, 0
        for part, ids in closure.updates.items():
            self.write({part: graph.table_of(part).among("c", ids)})
        for part, parents in closure.emptied.items():
            link = graph.links[part - len(graph.tables)]
            self.write({link.child: graph.has_parent_among(link, parents)})
        for group in reversed(graph.groups):
            if tables := [table for table in group if closure.deletes[table]]:
                counts = self.write(
                    {table: graph.tables[table].among("c", closure.deletes[table]) for table in tables}
                )
                kept += self._count_kept(closure, tables, counts)
        return kept

    def _count_kept(self, closure: Closure, tables: Sequence[int], counts: Sequence[int]) -> int:
        """A row that is missing from the count may also have been deleted by a trigger of one of its children."""
        for table, count in zip(tables, counts, strict=True):
            found, ids = self._graph.tables[table], closure.deletes[table]
            if count < len(ids):
                left = self._session.run(
                    f"SELECT count(*) FROM {found.source} c WHERE {found.among('c', ids)}"
                )
                if left.rows[0]["count"] and table != ROOT:
                    raise DatabaseError(
                        f"a trigger or rule kept a row of {found.label} from being deleted, which would leave it "
                        "with no parent; disable that, or deal with these rows first",
                        "23000",
                    )
        return len(closure.deletes[ROOT]) - counts[0] if tables[0] == ROOT else 0

    def _statement(self, part: int, condition: str) -> str:
        table, link = self._graph.table_of(part), self._graph.link_of(part)
        if link:
            return f"UPDATE {table.source} c SET {link.assignments} WHERE {condition}"
        return f"DELETE FROM {table.source} c WHERE {condition}"
