"""A derived table's columns, and the scopes that limit them.

A scope maps key columns to a list of values, or to a range with any of `after`, `from` and `to`. Values are
text in the form of `to_jsonb`, which reads the same under any `DateStyle` or `TimeZone`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.db.catalog import Table
from bgops.db.quoting import identifier, literal
from bgops.db.session import Session

Limit = Sequence[str] | Mapping[str, str]
Scope = Mapping[str, Limit]

_BOUNDS = {"after": ">", "from": ">=", "to": "<="}


@dataclass(frozen=True)
class DerivedColumn:
    name: str
    alias: str  # its name inside bgops's queries, where it can clash with nothing
    bare_type: str
    stored_type: str
    collate: str  # a COLLATE clause, or nothing
    compared: str  # a cast that gives it an equality operator, or nothing
    is_required: bool

    @property
    def quoted(self) -> str:
        return identifier(self.name)

    @property
    def is_integer(self) -> bool:
        return self.bare_type in ("smallint", "integer", "bigint")

    def array(self, texts: Sequence[str]) -> str:
        return f"{literal(list(texts))}::{self.bare_type}[]"

    def within(self, scope: Scope, expression: str) -> str:
        """Returns SQL that tests whether the expression is in the scope.

        Ranges always use the table's collation, or the query and the table would disagree about what is in
        range.
        """
        limit = scope.get(self.name, {})
        if not isinstance(limit, Mapping):
            return f"({expression}) = ANY ({self.array(limit)})"
        # A sweep's bounds come from the owner's column, which may have a wider integer type.
        cast = "bigint" if self.is_integer else self.bare_type + self.collate
        terms = [f"({expression}) {_BOUNDS[end]} {literal(at)}::{cast}" for end, at in limit.items()]
        return " AND ".join(terms) or "true"


def columns_of(session: Session, table: Table) -> dict[str, DerivedColumn]:
    """Reads only the catalog, so it needs no privileges on the table and waits for no lock on it."""
    return {row["name"]: DerivedColumn(**row) for row in session.rows("reconciler.columns", table=table.oid)}
