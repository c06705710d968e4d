"""How the rows that one kind of write changes in one table are saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bgops.db.values import as_text
from bgops.dry_run.findings import RowChange

INSERT, UPDATE, DELETE = "INSERT", "UPDATE", "DELETE"
ROWS_IN_A_CHUNK, BYTES_IN_A_CHUNK = 1000, 2_000_000


@dataclass(frozen=True)
class SavedColumn:
    name: str
    type: str
    equals: str = "="
    number: int | None = None  # in the catalog, where it stays the same when the column is renamed
    by_trigger: bool = False  # whether the UPDATE does not assign it, but a trigger may

    @property
    def is_time(self) -> bool:
        return self.type == "date" or (self.type.startswith("timestamp") and self.type.endswith("zone"))

    @property
    def is_trigger_timestamp(self) -> bool:
        """Such as updated_at, which any edit of the row sets."""
        return self.by_trigger and self.is_time


@dataclass(frozen=True)
class SavedTable:
    """An UPDATE's cells are the key, the old values and the new ones. Otherwise they are the row's values."""

    name: str  # with its schema
    label: str
    verb: str
    key: Sequence[SavedColumn]
    columns: Sequence[SavedColumn]  # those that an UPDATE or its triggers may change, and otherwise all
    search_path: str
    prints_exactly: bool
    # Whether the rows of one statement must be undone together.
    is_atomic: bool
    oid: int
    catalog: str | None = None  # what its OID and its columns' numbers are valid in, which a restore changes
    # Whether all that a batch saves must be undone together, because a deferred trigger checks several rows at once.
    is_batch_wide: bool = False
    # If its statement has other writes, the columns whose values a row has in common with those that it belongs with.
    paired_by: Sequence[str] | None = None
    # For each way in which its rows refer to each other, the columns with those that they refer to.
    own_links: Sequence[Mapping[str, str]] = ()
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

    def change(self, cells: Sequence[str | None]) -> RowChange:
        names, key = [column.name for column in self.columns], [cells[place] for place in self.key_places]
        last = dict(zip(names, cells[len(cells) - len(names) :], strict=True))
        if self.verb == UPDATE:
            first = dict(zip(names, cells[len(key) :], strict=False))
            shown = [c.name for c in self.columns if not c.by_trigger or first[c.name] != last[c.name]]
            return RowChange(
                self.label, key, {name: first[name] for name in shown}, {name: last[name] for name in shown}
            )
        return RowChange(self.label, key, *((None, last) if self.verb == INSERT else (last, None)))
