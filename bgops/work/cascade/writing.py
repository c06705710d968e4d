"""The statements with which a cascade's batch changes rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.walkers.graph import ROOT, Graph
from bgops.work.cascade.late import Closure


class Writer:
    def __init__(self, session: Session, graph: Graph) -> None:
        self._session, self._graph = session, graph
        self.written: Counter[int] = Counter()  # by table

    def write(self, conditions: Mapping[int, str]) -> list[int]:
        """Writes the rows of each part that pass its condition, in one statement, and returns their counts.

        Foreign keys are checked at the end of a statement, so the rows of a cycle can go in this way.
        """
        statements = [self._statement(part, condition) for part, condition in conditions.items()]
        counts = self._run(statements)
        for part, count in zip(conditions, counts, strict=True):
            link = self._graph.link_of(part)
            self.written[link.child if link else part] += count
        return counts

    def _run(self, statements: Sequence[str]) -> list[int]:
        if len(statements) == 1:
            return [self._session.run(statements[0]).count]
        queries = ", ".join(f"w{n} AS ({text} RETURNING 1)" for n, text in enumerate(statements))
        counts = ", ".join(f"(SELECT count(*) FROM w{n}) AS n{n}" for n in range(len(statements)))
        return list(self._session.run(f"WITH {queries} SELECT {counts}").rows[0].values())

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
