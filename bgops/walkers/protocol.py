"""What the executor needs from any way of walking rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

from bgops.db.keys import Chunk, Range
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.db.settings import EXACT_TEXT, INDEX_ORDER
from bgops.stored import Versioned

# What `Walker.next_chunk` needs, on top of the statement's own settings.
WALKING = {**EXACT_TEXT, **INDEX_ORDER}


def after_walking(settings: Mapping[str, object]) -> str:
    """SQL that undoes WALKING: back to the statement's own settings, or to the server's where it has none."""
    return set_local({name: settings.get(name) for name in WALKING})


class Walker(Versioned, ABC):
    table: str  # as the statement names it
    index: str  # the index that it follows
    bounding: Sequence[str]  # terms of the filter that fix where the walk starts and ends

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns by which a row is named to the user."""

    @property
    @abstractmethod
    def source(self) -> str:
        """The table as a FROM item, under the name that the conditions use."""

    @abstractmethod
    def order(self) -> str:
        """The ORDER BY list that puts rows in the order of the walk."""

    @abstractmethod
    def bounds(self, session: Session) -> Range | None:
        """The whole range to walk, or None if it is empty. The statement's settings must be in force."""

    @abstractmethod
    def estimate(self, session: Session, span: Range, family: Sequence[int]) -> int:
        """About how many rows the range has. `family` is the table with its partitions and children."""

    @abstractmethod
    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        """The first `rows` rows of the range. The WALKING settings must be in force."""

    @abstractmethod
    def conditions(self, session: Session, span: Range) -> list[str]:
        """SQL conditions that between them select the range, in order and with no overlap."""

    @abstractmethod
    def unreachable(self) -> str:
        """An SQL condition for the rows that no range includes."""

    @abstractmethod
    def unfiltered(self) -> Self:
        """The same walk over the whole table, whatever the statement's filter is."""

    @abstractmethod
    def unchanged(self, relation: int) -> str:
        """An SQL condition that is true for as long as stored cursors keep their meaning."""
