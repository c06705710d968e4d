"""A change together with how it is to run. A file is arranged as a list of these, and then cut into steps."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from bgops.ddl import effects
from bgops.ddl.changes import Change
from bgops.ddl.online import OnlineStep
from bgops.ddl.spares import Conversion
from bgops.ddl.step import Action
from bgops.ddl.survey import Dropped, Known

QUICK, ALONE, BATCHES = "transaction", "alone", "batches"
# It ends the id of each step that only prepares a swap.
PREPARATION_SUFFIX = "/spare"


@dataclass(eq=False)
class Piece:
    change: Change
    kind: str = QUICK  # or that of its `step`
    table: Known | None = None  # that it alters or writes
    table_name: str = ""  # as SQL, by that line
    tables: Sequence[Known] = ()  # all that it names
    writes: Sequence[Known] = ()  # those whose rows it changes
    ids: Sequence[str] = ()  # of the changes that are done once it is
    step: OnlineStep | None = None
    is_done: bool = False  # by the failed operation that this file corrects
    is_bound: bool = False  # whether it must share its transaction with the piece before it
    is_attached: bool = False  # whether it runs in the last transaction of the long step before it
    is_silent: bool = False  # whether triggers that are silenced stay so for it
    put_back_by: "Piece | None" = None  # the later one that makes again what this one drops
    scans: bool = False  # whether it reads the whole table under its lock
    is_checkable: bool = False  # whether it means the same before the file starts
    added: dict[str, str] = field(default_factory=dict)  # `Known.added` of its table, by that line
    also_reads: Set[str] = frozenset()  # the names in the functions and views that it uses
    also_writes: Set[str] = frozenset()  # the names of the tables that it may write indirectly
    drops: Sequence[Dropped] = ()
    action: Action | None = None  # bgops's own work, for which `change` has only called
    is_added: bool = False  # whether it is a whole step of bgops's own
    conversion: Conversion | None = None
    is_twin: bool = (
        False  # whether its index or constraint is built on spare columns, and comes with their swap
    )

    @property
    def needs_swap(self) -> bool:
        return self.conversion is not None or self.is_twin

    @property
    def is_own(self) -> bool:
        return self.action is not None or self.is_added

    @property
    def uses_rows(self) -> bool:
        return not self.is_own and effects.uses_rows(self.change)

    @property
    def words(self) -> Set[str]:
        return frozenset() if self.is_own else self.change.words | self.also_reads

    @property
    def changed_names(self) -> set[str]:
        return set() if self.is_own else effects.changed_names(self.change)

    @property
    def line(self) -> int:
        return self.change.written.line

    @property
    def reads_whole_table(self) -> bool:
        node = self.change.node
        is_copy = not self.is_own and bool(node.tag == "CreateTableAsStmt" or node.intoClause)
        return is_copy and any(each.is_large for each in self.tables)

    @property
    def is_quick(self) -> bool:
        return self.kind == QUICK

    @property
    def ends_transaction(self) -> bool:
        """A new value of an enum cannot be used until it is committed."""
        return not self.is_own and self.change.action == "AlterEnumStmt"

    def may_write(self, table: Known) -> bool:
        return table in self.writes or table.name in self.also_writes

    def needs_gone(self, earlier: "Piece") -> bool:
        """Whether it drops or alters something that what the earlier piece drops depends on."""
        command = self.change.command
        if self.is_own or effects.renamed(self.change):
            return False
        if command and self.change.action == "AT_DropNotNull":
            return any(each.type == "p" and command.name in each.columns for each in earlier.drops)
        names = self.changed_names if effects.is_destructive(self.change) else set()
        return any(
            names & each.needs and (command is None or self.table in each.tables) for each in earlier.drops
        )

    def own(self, action: Action, table: Known) -> "Piece":
        """Work of bgops's that goes next to this piece."""
        return Piece(
            self.change,
            table=table,
            tables=[table],
            is_done=self.is_done,
            is_bound=self.is_quick,
            is_attached=self.is_attached,
            action=action,
        )


def are_together(pieces: Sequence[Piece]) -> bool:
    """Whether these neighbours share one transaction."""
    first, *rest = pieces
    if first.is_attached or first.step:
        return all(each.is_attached for each in rest)
    return all(each.is_quick for each in pieces) and not any(each.ends_transaction for each in pieces[:-1])
