"""How the rows that one kind of write changes in one table are saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bgops.db.values import as_text
from bgops.dry_run.findings import Change

INSERT, UPDATE, DELETE = "INSERT", "UPDATE", "DELETE"
ROWS_IN_A_CHUNK = 1000


@dataclass(frozen=True)
class SavedColumn:
    name: str
    type: str
    equals: str = "="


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
    # Whether the rows of one statement can refer to each other, and so must be undone together.
    is_atomic: bool
    oid: int  # which tells a schema that was renamed from one that was dropped
    # The links from and to it that --follow named, and that are no foreign key.
    links: Sequence[Mapping[str, Any]] = ()

    @property
    def cells(self) -> list[SavedColumn]:
        return [*self.key, *self.columns, *self.columns] if self.verb == UPDATE else list(self.columns)

    @property
    def key_places(self) -> list[int]:
        names = [column.name for column in self.cells]
        return [names.index(column.name) for column in self.key]

    def text(self, value: str, column: SavedColumn) -> str:
        return as_text(value, column.type, has_exact_settings=self.prints_exactly)

    def change(self, cells: Sequence[str | None]) -> Change:
        names, key = [column.name for column in self.columns], [cells[place] for place in self.key_places]
        last = dict(zip(names, cells[len(cells) - len(names) :], strict=True))
        if self.verb == UPDATE:
            return Change(self.label, key, dict(zip(names, cells[len(key) :], strict=False)), last)
        return Change(self.label, key, *((None, last) if self.verb == INSERT else (last, None)))
