"""What the executor needs from any way of walking rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from bgops.db.catalog import estimated_rows
from bgops.db.keys import Chunk, Key, KeyColumn, Range, RowName
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.db.settings import EXACT_TEXT, INDEX_ORDER
from bgops.store.operations import Record
from bgops.stored import Versioned

# What `Walker.next_chunk` and `conditions` need, on top of the statement's own settings.
WALKING = {**EXACT_TEXT, **INDEX_ORDER}


def after_walking(settings: Mapping[str, object]) -> str:
    """SQL that undoes WALKING, and the row security that staged rows are read under."""
    return set_local({name: settings.get(name) for name in (*WALKING, "row_security")})


class Walker(Versioned, ABC):
    table: str  # as the statement names it
    only: bool
    alias: str | None
    columns: Sequence[KeyColumn]  # by which a row is named to the user
    index: str  # the index that it follows
    bounding: Sequence[str]  # terms of the filter that fix where the walk starts and ends
    is_ordered: bool  # whether the rows must be worked in order, and so by one slot

    @abstractmethod
    def bounds(self, session: Session) -> Range | None:
        """The whole range to walk, or None if it is empty. The statement's settings must be in force."""

    @abstractmethod
    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        """The first `rows` rows of the range."""

    @abstractmethod
    def conditions(self, session: Session, span: Range) -> list[str]:
        """Pieces of SQL that between them select the range, in order and with no overlap."""

    def open(self, record: Record) -> None:
        """Called when it has been loaded from an operation."""

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns] or ["row number"]

    @property
    def qualifier(self) -> str:
        return self.alias or self.table

    @property
    def source(self) -> str:
        """The table as a FROM item, under the name that the conditions use."""
        return ("ONLY " if self.only else "") + self.table + (f" AS {self.alias}" if self.alias else "")

    def order(self, *, backward: bool = False) -> str:
        return ", ".join(column.order(self.qualifier, backward=backward) for column in self.columns)

    def estimate(self, session: Session, span: Range, family: Sequence[int]) -> int:
        """About how many rows the range has. `family` is the table with its partitions and children."""
        return estimated_rows(session, f"SELECT FROM {self.source}")

    def from_first_row(self, session: Session, span: Range) -> Range:
        """The range without whatever lies before its first row, if that can be slow to cross."""
        return span

    def example(self, session: Session, span: Range, rows: int) -> tuple[list[str], Range]:
        """The conditions and the range of a first batch, before the operation exists."""
        with session.rolled_back():
            session.run(set_local(WALKING))
            first = self.next_chunk(session, span, rows).span
            return self.conditions(session, first), first

    def probe_condition(self) -> str:
        """A condition that rules out no partition, for a statement that is only planned."""
        return "NULL IS NULL"

    def name_of(self, session: Session, key: Key) -> Key:
        """The values of `columns` in the row at that cursor."""
        return key

    def rows_in(self, condition: str) -> str | None:
        """FROM and WHERE for the table's rows that one of `conditions` selects, if it selects any."""
        return f"FROM {self.source} WHERE {condition}"

    def row_name(self, session: Session, key: Key) -> RowName:
        return RowName(self.names, self.name_of(session, key))

    def unchanged(self, relation: int) -> str:
        """An SQL condition that is true for as long as stored cursors keep their meaning."""
        return "true"

    def unreachable(self) -> str:
        """An SQL condition for the rows that no range includes."""
        return "false"

    def for_verifying(self, *, is_filtered: bool) -> "Walker":
        """A walker over today's rows. Unless `is_filtered`, it is not narrowed by the statement's filter."""
        return self
