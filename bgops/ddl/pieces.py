"""A change together with how it is to run. A file is arranged as a list of these, and then cut into steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.session import Row
from bgops.ddl import effects
from bgops.ddl.changes import Change
from bgops.ddl.effects import Named
from bgops.ddl.keeping import KeepFilled
from bgops.ddl.online import OnlineStep
from bgops.ddl.silencing import Silence
from bgops.ddl.survey import Known

QUICK, ALONE, BATCHES = "transaction", "alone", "batches"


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
    is_put_back: bool = False  # whether a later piece makes again what this one drops
    scans: bool = False  # whether it reads the whole table under its lock
    is_checkable: bool = False  # whether it means the same before the file starts
    added: dict[str, str] = field(default_factory=dict)  # `Known.added` of its table, by that line
    drops: Sequence[
        tuple[Named, Row, Sequence[Known]]
    ] = ()  # each with what the catalog says, and its tables
    # With one of these it is bgops's own work, and `change` is only what has called for it.
    keeps: KeepFilled | None = None
    silences: Silence | None = None

    @property
    def is_own(self) -> bool:
        return bool(self.keeps or self.silences)

    @property
    def is_quick(self) -> bool:
        return self.kind == QUICK

    @property
    def ends_transaction(self) -> bool:
        """A new value of an enum cannot be used until it is committed."""
        return not self.is_own and self.change.action == "AlterEnumStmt"

    def may_write(self, table: Known) -> bool:
        return not self.is_own and (
            table in self.writes or (effects.is_opaque(self.change) and table.name in self.change.words)
        )

    def own(
        self, *, keeps: KeepFilled | None = None, silences: Silence | None = None, table: Known
    ) -> "Piece":
        """Work of bgops's that goes next to this piece."""
        return Piece(
            self.change,
            table=table,
            tables=[table],
            is_done=self.is_done,
            is_bound=self.is_quick,
            is_attached=self.is_attached,
            keeps=keeps,
            silences=silences,
        )


def are_together(pieces: Sequence[Piece]) -> bool:
    """Whether these neighbours share one transaction."""
    first, *rest = pieces
    if first.is_attached or first.step:
        return all(each.is_attached for each in rest)
    return all(each.is_quick for each in pieces) and not any(each.ends_transaction for each in pieces[:-1])
