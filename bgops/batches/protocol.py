"""What a step that runs in batches says about its rows. `bgops.batches.step` gives it its life."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk, Key, KeyColumn, Range, RowName
from bgops.db.session import Connection, Session
from bgops.db.template import Template
from bgops.errors import DatabaseError
from bgops.steps.capture import Saver
from bgops.steps.protocol import Code, Step
from bgops.steps.watch import Watch, Writes


@dataclass(frozen=True)
class Selection:
    """The rows of one table that a batch is about to write, for a look at them before and after."""

    qualifier: str
    key: Sequence[KeyColumn]  # by which they are named, which may be none
    is_unique: bool
    clauses: Sequence[str]  # each a FROM and a WHERE


@dataclass(frozen=True)
class BatchContext:
    connection: Connection
    code: Code
    batch_size: Callable[[], int]  # the size of a whole batch at present


@dataclass(kw_only=True)
class Batches(Step):
    first_size: ClassVar[int | None] = None  # the size of a slot's first batch, if not the usual one
    limits_count_every_table: ClassVar[bool] = False  # for --rate and --canary, instead of the rows changed

    tables: Mapping[str, str] = field(default_factory=dict)  # those that it writes: full names by label
    verb: str | None = None  # what it does to each changed row, if it writes nothing else
    watch: Watch | None = None
    without_partner: Template | None = None  # a query for rows that its join has left unfilled
    saver: Saver = field(init=False, default_factory=Saver, repr=False)
    context: BatchContext = field(init=False, repr=False)

    @abstractmethod
    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        """The first `rows` rows of the range."""

    def select(self, session: Session, span: Range) -> list[str]:
        """Returns conditions that between them select a chunk's rows, if its statements need any."""
        return []

    @abstractmethod
    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        """Returns the rows changed."""

    @abstractmethod
    def row_name(self, session: Session, key: Key) -> RowName:
        """How the user knows the row at a cursor."""

    def after_error(self, error: DatabaseError, chunk: Chunk) -> DatabaseError:
        """The error to report for a batch that has been rolled back. It may raise `Again` instead."""
        return error

    def own_writes(self, watch: Watch, changed: int) -> Writes:
        """What its last `write` has written by its own statements."""
        return watch.own_writes(changed)

    def selection(self, chunk: Chunk, conditions: Sequence[str]) -> Selection | None:
        return None

    def look_ahead(self, span: Range, rows: int) -> Chunk | None:
        """A step that reads from another server does so here, before the transaction, and says how far it got."""
        return None

    def from_first_row(self, session: Session, span: Range) -> Range:
        """The range without whatever lies before its first row, if that can be slow to cross."""
        return span

    def stuck_after(self, deadline: float) -> float:
        """How long a batch may spend outside the server, where no timeout applies, before it is given up."""
        return math.inf

    @property
    def if_nothing_fits(self) -> str:
        return "even the smallest batch takes too long"

    @property
    def deletes_in_order(self) -> bool:
        """Whether a batch may fail a foreign key unless the earlier ones have committed."""
        return False

    @property
    def captures_rows(self) -> bool:
        """Whether its statements save or show the rows that they write."""
        return False
