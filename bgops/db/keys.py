"""Keys, their columns, and ranges of them.

A key's value is a tuple of texts. Only the server compares values, with the index's own operators and
collation, so a range means the same rows to the walk and to the statement.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.quoting import identifier, literal

Key = tuple[str, ...]

_MIRROR = {"<": ">", "<=": ">=", "=": "=", ">=": "<=", ">": "<"}
_STRATEGIES = tuple(_MIRROR)


@dataclass(frozen=True)
class KeyColumn:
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

    @classmethod
    def plain(cls, name: str, type: str, *, nullable: bool = False) -> "KeyColumn":
        """A column that no index describes."""
        return cls(name, type, False, nullable, None, True, _STRATEGIES, True, False, False)

    @property
    def ordering(self) -> tuple[object, ...]:
        """What gives a stored value its meaning, and its place among the others."""
        return self.name, self.type, self.collation, tuple(self.operators), self.descending

    def reference(self, qualifier: str) -> str:
        name = f"{qualifier}.{identifier(self.name)}"
        # A domain over an enum has no operators until it is cast.
        cast = f"{name}::{self.type}" if self.is_domain else name
        return cast if self.own_collation else f"{cast} COLLATE {self.collation}"

    def constant(self, value: str) -> str:
        return f"{literal(value)}::{self.type}"

    def compare(self, qualifier: str, sign: str, value: str) -> str:
        """Returns a SQL comparison. `sign` is in walk order, so it is flipped for a descending column."""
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


@dataclass(kw_only=True)
class FromItem:
    """A table as a statement names it."""

    table: str
    only: bool = False
    alias: str | None = None

    @property
    def qualifier(self) -> str:
        return self.alias or self.table

    @property
    def source(self) -> str:
        return ("ONLY " if self.only else "") + self.table + (f" AS {self.alias}" if self.alias else "")


@dataclass(frozen=True)
class Range:
    """The keys above `low`, up to and including `high`. An operation's first range includes `low` too."""

    low: Key
    high: Key
    includes_low: bool = False


@dataclass(frozen=True)
class Chunk:
    """The first part of a range, which one batch covers."""

    span: Range
    rows: int
    is_last: bool  # whether it reaches the end of the range

    def rest_of(self, span: Range) -> Range | None:
        return None if self.is_last else Range(self.span.high, span.high)


def format_key(key: Sequence[str]) -> str:
    return key[0] if len(key) == 1 else f"({', '.join(map(str, key))})"


@dataclass(frozen=True)
class RowName:
    """How a row is named to the user."""

    columns: Sequence[str]
    key: Sequence[str]
    table: str | None = None  # if it may not be the step's own

    def __str__(self) -> str:
        name = f"{format_key(self.columns)} = {format_key(self.key)}"
        return f"{name} in {self.table}" if self.table else name
