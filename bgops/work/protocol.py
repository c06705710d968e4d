"""What the executor needs from any kind of work."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

from bgops.config import Database
from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk, Range
from bgops.db.session import Connection
from bgops.log import Log
from bgops.store.operations import Record
from bgops.store.saved_tables import SavedTable
from bgops.stored import Versioned
from bgops.walkers.protocol import Walker
from bgops.work.saving import Saver

# A query for the rows that still match a filter: its text before the range, and after it.
Recheck: TypeAlias = tuple[str, str]
# The handlers and reconcilers that a runner has imported, by the names that `Work.requires` uses.
Code: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class WorkContext:
    connection: Connection
    record: Record
    walker: Walker
    database: Database
    log: Log
    code: Code
    batch_size: Callable[[], int]  # the size of a whole batch at present


@dataclass(kw_only=True)
class Work(Versioned, ABC):
    """The fields are stored with the operation. Each slot loads its own copy, and opens and closes it."""

    first_size: ClassVar[int | None] = None  # the size of a slot's first batch, if not the usual one
    limits_count_every_table: ClassVar[bool] = False  # for --rate and --canary, instead of the rows changed

    text: str  # how it is shown to people
    requires: str | None = None  # the application's code that a runner must have imported
    recheck: Recheck | None = None
    # What else `verify` counts. Each has a stored `walker`, a `query` like `recheck`, and the words for a `finding`.
    further_checks: Sequence[Mapping[str, Any]] = ()
    side_effects: Sequence[str] = ()  # what else each row sets off, to explain a row that is too slow
    if_too_slow: str | None = None  # advice for such a row
    tables: Mapping[str, str] = field(
        default_factory=dict
    )  # those whose writes are recorded: full names by label
    verb: str | None = None  # what it does to each changed row, if it writes nothing else
    # With --schemas, the tables that it names. If one is gone, its name may mean a table in another schema.
    must_exist: Sequence[str] = ()
    saves: Sequence[Mapping[str, Any] | None] = ()  # with --keep-undo, a SavedTable for each of its writes

    saver: Saver = field(init=False, default_factory=Saver, compare=False)

    @cached_property
    def saved_tables(self) -> list[Any]:
        return [each and SavedTable.from_json(each) for each in self.saves]

    @abstractmethod
    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        """Does the work on the rows that the conditions select between them, and returns the rows changed."""

    @abstractmethod
    def sql(self, walker: Walker, condition: str, span: Range | None = None) -> str:
        """The statement that `plan` shows. Planning it must take the table locks that the work takes."""

    def incompatibility(self, code: Code) -> str | None:
        """Why a runner that has the required code still cannot do this work, if it cannot."""
        return None

    def open(self, context: WorkContext) -> None:
        """Called before a slot's first batch."""

    def close(self) -> None:
        """Called after a slot's last batch."""

    def look_ahead(self, span: Range, rows: int) -> Chunk | None:
        """Work that reads from another server does so here, before the transaction, and says how far it got."""
        return None

    def stuck_after(self, deadline: float) -> float:
        """How long a batch may spend outside the server, where no timeout applies, before it is given up."""
        return math.inf
