"""A key, and the conditions that select a range of it.

A key's value is a tuple of texts. Only the server compares values, with the index's own operators and
collation, so a range means the same rows to the walk and to the statement.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.quoting import identifier, literal

Value = tuple[str, ...]

# Under these, every type prints in a form that reads back exactly, whatever the reader's settings.
EXACT_TEXT = {"datestyle": "ISO", "intervalstyle": "iso_8601", "extra_float_digits": "3"}

_MIRROR = {"<": ">", "<=": ">=", "=": "=", ">=": "<=", ">": "<"}
_STRATEGIES = tuple(_MIRROR)


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # the base type, with no length: a cast must never cut or round a value
    is_domain: bool
    nullable: bool
    collation: str | None
    own_collation: bool
    operators: Sequence[str]  # the index's <, <=, =, >= and >
    default_order: bool
    descending: bool
    nulls_first: bool

    def reference(self, qualifier: str) -> str:
        name = f"{qualifier}.{identifier(self.name)}"
        # A domain over an enum has no operators until it is cast.
        cast = f"{name}::{self.type}" if self.is_domain else name
        return cast if self.own_collation else f"{cast} COLLATE {self.collation}"

    def constant(self, value: str) -> str:
        return f"{literal(value)}::{self.type}"

    def compare(self, qualifier: str, sign: str, value: str) -> str:
        """`sign` is meant in the order of the walk."""
        operator = self.operators[_STRATEGIES.index(_MIRROR[sign] if self.descending else sign)]
        return f"{self.reference(qualifier)} {operator} {self.constant(value)}"

    def same(self, left: str, right: str) -> str:
        collate = f" COLLATE {self.collation}" if self.collation else ""
        return f"{self.constant(left)}{collate} {self.operators[2]} {self.constant(right)}"

    def order(self, qualifier: str, *, backward: bool) -> str:
        down = self.descending != backward
        direction = "DESC" if down else "ASC"
        if not self.default_order:
            direction = f"USING {self.operators[4 if down else 0]}"
        return f"{self.reference(qualifier)} {direction} NULLS {'FIRST' if self.nulls_first != backward else 'LAST'}"


@dataclass(frozen=True)
class Range:
    """The keys above `low`, up to and including `high`. An operation's first range includes `low` too."""

    low: Value
    high: Value
    includes_low: bool = False


def conditions(columns: Sequence[Column], qualifier: str, span: Range, shared: int) -> list[str]:
    """Conditions that between them select the range, in key order and with no overlap.

    `shared` is how many leading columns are equal at both ends. Each condition pins some columns and bounds
    the next, so it is one tight index scan, and prunes partitions. A row comparison does neither: it reads
    on to the end of its first column's value.
    """
    last = len(columns) - 1

    def piece(pinned: Value, *bounds: tuple[str, str]) -> str:
        terms = [
            column.compare(qualifier, "=", value) for column, value in zip(columns, pinned, strict=False)
        ]
        return " AND ".join(terms + [columns[len(pinned)].compare(qualifier, *bound) for bound in bounds])

    def above(at: int) -> tuple[str, str]:
        return ">=" if at == last and span.includes_low else ">", span.low[at]

    def below(at: int) -> tuple[str, str]:
        return "<=" if at == last else "<", span.high[at]

    return [
        *(piece(span.low[:at], above(at)) for at in range(last, shared, -1)),
        piece(span.low[:shared], above(shared), below(shared)),
        *(piece(span.high[:at], below(at)) for at in range(shared + 1, last + 1)),
    ]
