"""Finds the table that a statement walks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bgops.db.catalog import Table, find_table
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.statement import shape, tree
from bgops.statement.shape import Shape
from bgops.statement.source import Edit
from bgops.statement.tree import Node


@dataclass(frozen=True)
class Located:
    """The parsed statement and its table, which are enough to tell whether it has been queued before."""

    text: str
    shape: Shape
    walked: Node
    table: Table

    @property
    def fingerprint(self) -> str:
        return self.shape.fingerprint(self.walked)

    def edited(self, edits: Sequence[Edit]) -> "Located":
        """The edits must neither add nor remove the mention of a table."""
        was = self.shape
        now = shape.of(was.source.edited(edits), has_placeholder=was.has_placeholder)
        place = list(was.root.find("RangeVar")).index(self.walked)
        return replace(self, shape=now, walked=list(now.root.find("RangeVar"))[place])


def find_named(session: Session, table: str | None) -> Table | None:
    return None if table is None else find_table(session, table)


def locate(session: Session, text: str, table: str | None) -> Located:
    found = shape.read(text)
    # In a pasted INSERT or MERGE, --table names the table that drives it. That does not make it other work.
    wanted = find_named(session, table) if found.marker else None
    mentions = {
        mention: find_table(session, tree.sql_name(mention))
        for mention in shape.candidates(found, named=wanted is not None)
    }
    matching = [mention for mention, candidate in mentions.items() if wanted in (None, candidate)]
    if not matching:
        raise InvalidStatement(
            f"--table names {table}, which is not a table of the query that the range applies to; "
            "write :batch in the WHERE of the query that reads it"
        )
    if len(matching) > 1 and matching[0] is not found.scope.relation:
        raise InvalidStatement(
            f"{table} is joined to itself, so :batch could mean either; "
            "put the walked one in a subquery of its own, with :batch"
        )
    return Located(text, found, matching[0], mentions[matching[0]])
