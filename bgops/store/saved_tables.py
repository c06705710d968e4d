"""How the rows that one kind of write changes in one table are saved."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from bgops.stored import from_fields

INSERT, UPDATE, DELETE = "INSERT", "UPDATE", "DELETE"

# These print the same under any settings, and their cast to text loses nothing.
_PLAIN_TYPES = ("bigint", "integer", "smallint", "text", "uuid")
# For these too the cast is the output function, and is quicker than concat().
_CAST_BY_OUTPUT = re.compile(
    r"timestamp(\(\d\))? with(out)? time zone|(numeric|character varying)(\([\d,]+\))?|date|jsonb?"
)


@dataclass(frozen=True)
class SavedColumn:
    name: str
    type: str
    equals: str = "="


@dataclass(frozen=True)
class Change:
    """One row, as `bgops changes` prints it. A row that is absent is None."""

    table: str
    key: Sequence[str | None]
    before: Mapping[str, str | None] | None
    after: Mapping[str, str | None] | None


@dataclass(frozen=True)
class SavedTable:
    """An UPDATE's cells are the key, the old values and the new ones. Otherwise they are the row's values."""

    name: str  # with its schema
    label: str
    verb: str
    key: Sequence[SavedColumn]
    columns: Sequence[SavedColumn]  # those that an UPDATE assigns, and otherwise all
    search_path: str
    prints_exactly: bool
    is_atomic: (
        bool  # whether the rows of one statement can refer to each other, and so must be undone together
    )
    # The links from and to it that --follow named, and that are no foreign key.
    links: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        lists = {
            name: [from_fields(SavedColumn, each) for each in stored[name]] for name in ("key", "columns")
        }
        return from_fields(cls, {**stored, **lists})

    @property
    def cells(self) -> list[SavedColumn]:
        return [*self.key, *self.columns, *self.columns] if self.verb == UPDATE else list(self.columns)

    @property
    def key_places(self) -> list[int]:
        names = [column.name for column in self.cells]
        return [names.index(column.name) for column in self.key]

    def text(self, value: str, column: SavedColumn) -> str:
        """SQL for the value as its type prints it, which is the only form that every type reads back."""
        if column.type in _PLAIN_TYPES or (self.prints_exactly and _CAST_BY_OUTPUT.fullmatch(column.type)):
            return f'{value}::text COLLATE "C"'
        if self.prints_exactly:
            return f'CASE num_nulls({value}) WHEN 0 THEN concat({value}) END COLLATE "C"'
        return f'bgops.exact_text({value}) COLLATE "C"'

    def change(self, cells: Sequence[str | None]) -> Change:
        names, key = [column.name for column in self.columns], [cells[place] for place in self.key_places]
        last = dict(zip(names, cells[len(cells) - len(names) :], strict=True))
        if self.verb == UPDATE:
            return Change(self.label, key, dict(zip(names, cells[len(key) :], strict=False)), last)
        return Change(self.label, key, *((None, last) if self.verb == INSERT else (last, None)))
