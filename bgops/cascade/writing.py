"""The statements with which a cascade's batch changes rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.cascade import triggers
from bgops.cascade.graph import ROOT, Graph
from bgops.cascade.late import Closure
from bgops.cascade.triggers import Suspect
from bgops.db.session import Reply, Session
from bgops.errors import DatabaseError
from bgops.steps import capture
from bgops.steps.capture import Saver
from bgops.steps.saved_tables import SavedTable


class KeptRow(DatabaseError):
    """A child was not deleted, as under a soft delete."""


@dataclass(frozen=True)
class PartWrite:
    """One statement."""

    parts: Sequence[int]
    reply: Reply
    saves: Sequence[SavedTable]
    suspects: Sequence[Suspect]
    scans: tuple[Reply | None, Reply | None]

    @property
    def counts(self) -> list[int]:
        result = self.reply.result
        return [result.rows[0][f"n{n}"] for n in range(len(self.parts))] if result.rows else [result.count]


class PartWriter:
    """Its statements wait for the next message. `settle` sends them, and checks what they did."""

    def __init__(
        self,
        session: Session,
        graph: Graph,
        saver: Saver,
        saved: Sequence[SavedTable | None],
        suspects: Sequence[Suspect],
        *,
        has_triggers: bool,
    ) -> None:
        """`saved` says for each part how its rows are saved. It is empty if they are not."""
        self._session, self._graph, self._saver, self._saved = session, graph, saver, saved
        self._suspects, self._has_triggers = suspects, has_triggers
        self._unsettled: list[PartWrite] = []
        # By a table's label, whether rows that were to go are still there.
        self._left: list[tuple[str, Reply]] = []
        self.by_part: Counter[int] = Counter()

    def write(self, conditions: Mapping[int, str]) -> PartWrite:
        """Writes the rows of each part that pass its condition, in one statement.

        Foreign keys are checked at the end of a statement, so the rows of a cycle can go in this way.
        """
        tables = {self._graph.place_of(part) for part in conditions}
        suspects = [each for each in self._suspects if each.table in tables]
        saves = [table for part in conditions if self._saved and (table := self._saved[part])]
        before = triggers.scans(self._session, suspects)
        reply = self._session.later(self._sql([self._statement(*each) for each in conditions.items()], saves))
        scans = before, triggers.scans(self._session, suspects)
        self._unsettled.append(PartWrite(list(conditions), reply, saves, suspects, scans))
        return self._unsettled[-1]

    def settle(self) -> Counter[int]:
        """Returns all the rows that it has written, by table."""
        for each in self._unsettled:
            self._saver.take(each.reply.result, each.saves)
            before, after = each.scans
            self.by_part.update(dict(zip(each.parts, each.counts, strict=True)))
            if before and after:
                triggers.require_innocent(each.suspects, before, after)
        self._unsettled = []
        if label := next((label for label, is_left in self._left if is_left.value), None):
            raise KeptRow(
                f"a trigger or rule kept a row of {label} from being deleted, which would leave it with no parent; "
                "disable that, or deal with these rows first",
                "23000",
            )
        by_table = Counter[int]()
        for part, count in self.by_part.items():
            by_table[self._graph.place_of(part)] += count
        return by_table

    def _sql(self, statements: Sequence[str], saves: Sequence[SavedTable]) -> str:
        if len(statements) == 1 and not saves:
            return statements[0]
        returning = [capture.outputs(table, "c") for table in saves] or ["1"] * len(statements)
        queries = [f"w{n} AS ({text} RETURNING {returning[n]})" for n, text in enumerate(statements)]
        items = [f"(SELECT count(*) FROM w{n}) AS n{n}" for n in range(len(statements))]
        if saves:
            writes = [(f"w{n}", table) for n, table in enumerate(saves)]
            more_queries, more_items = capture.collecting(writes, only_shows=self._saver.only_shows)
            queries, items = [*queries, more_queries], [*items, more_items]
        return f"WITH {', '.join(queries)} SELECT {', '.join(items)}"

    def finish(self, closure: Closure) -> None:
        """Writes the closure, children first."""
        graph = self._graph
        for part, ids in closure.updates.items():
            self.write({part: graph.table_of(part).among("c", ids)})
        for part, parents in closure.emptied.items():
            link = graph.links[part - len(graph.tables)]
            self.write({link.child: graph.has_parent_among(link, parents)})
        for group in reversed(graph.groups):
            rows = {
                table: graph.tables[table].among("c", ids)
                for table in group
                if (ids := closure.deletes[table])
            }
            if rows:
                self.write(rows)
            # A count would not tell, as a trigger of one of its children may have deleted a row.
            for table, condition in rows.items():
                if self._has_triggers and table != ROOT:
                    left = f"SELECT EXISTS (SELECT FROM {graph.tables[table].source} c WHERE {condition})"
                    self._left.append((graph.tables[table].label, self._session.later(left)))

    def _statement(self, part: int, condition: str) -> str:
        table, link = self._graph.table_of(part), self._graph.link_of(part)
        if link:
            return f"UPDATE {table.source} c SET {link.assignments} WHERE {condition}"
        return f"DELETE FROM {table.source} c WHERE {condition}"
