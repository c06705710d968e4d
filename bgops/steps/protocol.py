"""All that the executor, the gate, `verify`, `show` and the dry run know of a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self, TypeAlias

from bgops.config import Database
from bgops.db.keys import KeyColumn
from bgops.db.session import Connection, Session
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings
from bgops.errors import InvalidStatement
from bgops.log import Log
from bgops.pacing.pacer import Allowance, Pacer
from bgops.pacing.sizing import BatchStats
from bgops.steps.counts import Count
from bgops.steps.dependencies import Dependencies, Signature
from bgops.steps.stops import Ending
from bgops.steps.watch import TryUndo
from bgops.store.operations import Record
from bgops.store.slots import Slot
from bgops.waits import WaitKind

# The handlers and reconcilers that a runner has imported, by the names that `Step.requires` uses.
Code: TypeAlias = Mapping[str, Any]


class Worker(Protocol):
    """What a slot gives the step that it works."""

    connection: Connection
    slot: Slot
    database: Database
    log: Log
    code: Code
    pacer: Pacer
    most_slots: float  # that the operation may have now
    stuck_at: float  # when the scheduler is to give up on the piece in flight

    def wait_for_allowance(self) -> Allowance:
        """Waits for as long as pacing says. Raises `Stop` for a pause, a hold, or another operation's turn."""

    def long_statement(self, kind: WaitKind = WaitKind.STAGING) -> AbstractContextManager[None]:
        """Waits in the same way. The statement inside is cancelled by a pause, or by DDL that waits for it.

        The operation is then held with that kind of wait.
        """

    def note_batch(self, stats: BatchStats, *, is_progress: bool) -> None: ...

    def note_progress(self) -> None:
        """For a piece that is no batch."""

    def offer_work(self) -> None:
        """Tells the scheduler that another slot could help."""


@dataclass(frozen=True)
class Fixed:
    """What a step may not change once it has committed work, because its cursors and staged rows depend on it."""

    kind: str
    method: str | None = None
    table: str | None = None
    key: Sequence[KeyColumn] = ()
    staged: Sequence[str] = ()  # the names of its staged columns
    stages_again: bool = False  # whether rows that change before their batch are evaluated again
    range_key: Sequence[KeyColumn] = ()  # the key on which its first and last row were noted
    is_repeatable: bool = False  # whether it may start again from its first row

    def has_range_key(self, later: "Fixed") -> bool:
        return [column.ordering for column in self.range_key] == [
            column.ordering for column in later.range_key
        ]

    def difference(self, later: "Fixed") -> str | None:
        if (self.kind, self.method, self.table) != (later.kind, later.method, later.table):
            return "it would now need another method"
        if [column.ordering for column in self.key] != [column.ordering for column in later.key]:
            return "it would now need another key"
        if list(self.staged) != list(later.staged):
            return "its staged rows no longer have the columns that it needs"
        return None


@dataclass(kw_only=True)
class Step(ABC):
    """Its fields are stored. Each slot loads a copy of its own, which keeps run-time state in `init=False` fields."""

    kind: ClassVar[str]

    text: str  # how it is shown to people
    method: str | None = None
    requires: str | None = None  # the application's code that a runner must have imported
    is_ordered: bool = False  # whether only one slot may work it at a time
    uses_time: bool = False  # whether it has the operation's one value for now()
    is_outdated: bool = False  # whether it must be compiled again, although its tables are as they were
    dependencies: Dependencies = field(default_factory=Dependencies)
    side_effects: Sequence[str] = ()  # what else each row sets off, to explain a row that is too slow
    if_too_slow: str | None = None  # advice for such a row
    # Queries that give a `reason` if the step could not give the statement's result.
    obstacles: Sequence[str] = ()

    record: Record = field(init=False, repr=False)  # once it is queued
    try_undo: TryUndo = field(init=False, repr=False, compare=False)  # once it is queued
    signature: Signature = field(init=False, repr=False)  # once a slot has it

    @property
    def shown_kind(self) -> str:
        return "batches"

    # Its life. A transaction that writes the user's rows must send `signature.check` before it commits.

    def begin(self, session: Session, rows: int) -> None:  # noqa: B027
        """Called in the transaction that queues it, if nothing is ahead of it. `rows` is the plan's estimate."""

    @abstractmethod
    def prepare(self, worker: Worker) -> None:
        """Called once in each slot, before `do_next`."""

    @abstractmethod
    def do_next(self, worker: Worker) -> bool:
        """Does the next piece, and records it. Returns False if there is none for this slot."""

    def close(self) -> None:  # noqa: B027
        """Called when the slot is done with it."""

    @abstractmethod
    def rows_left(self, connection: Connection, enough: int) -> int:
        """Counts, up to `enough`, the rows that it has yet to examine."""

    @abstractmethod
    def ending(self, session: Session) -> Ending | None:
        """Returns None while it has work left. The caller holds the operation's row lock."""

    # Compiling it again.

    @property
    def fixed(self) -> Fixed:
        return Fixed(self.kind, self.method)

    def continue_from(self, session: Session, earlier: Self) -> None:  # noqa: B027
        """Takes over from an earlier compilation, which has the same `fixed`."""

    # Questions that not every kind has an answer to.

    def incompatibility(self, code: Code) -> str | None:
        """Why a runner that has the required code still cannot work it, if it cannot."""
        return None

    def require_runnable(self, session: Session) -> None:  # noqa: B027
        """Fails if this role could not run it. It takes the table locks that the work takes, and writes nothing."""

    def keys_left(self, connection: Connection) -> list[str]:
        """Conditions that select the rows that it has not done."""
        return []

    def counts(self, where: str | None) -> list[Count]:
        """What `verify` should count. `where` is a condition that the user has given for wrong rows."""
        raise InvalidStatement(
            f"operation {self.record.id} has no filter on a table, so it cannot be verified"
        )

    def try_out(self, bench: Bench) -> Findings:
        return Findings(unknown=["this kind of step cannot be tried"])
