"""The spare column that stands beside one whose type is to change, until the two are swapped."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.catalog import find_table
from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.db.settings import FILLING_SPARES
from bgops.ddl.fills import Fill
from bgops.ddl.keeping import KeepFilled, TriggerKind
from bgops.ddl.silencing import Silence
from bgops.ddl.transaction import Transaction
from bgops.errors import DatabaseError
from bgops.store import leftovers

# Removing the leftovers that have the first tag removes the others too.
SPARES_TAG = "spares"
TWINS_TAG, SILENCE_TAG, TRIGGER_TAG = (f"{SPARES_TAG} {each}" for each in ("twins", "silence", "trigger"))
# It fires after any other of bgops's, and for bgops's other writes too.
_TRIGGER = TriggerKind(TRIGGER_TAG, "~~", FILLING_SPARES, "on", is_forced=True)


@dataclass(frozen=True)
class Conversion:
    """ALTER COLUMN ... TYPE."""

    table: str  # as SQL
    column: str
    spare: str
    type: str  # with any COLLATE
    fill: Fill
    dropped: Sequence[
        str
    ] = ()  # what the swap drops before it, by the names in `goes_with` of columns.dependents
    turn: int = 0  # those that follow each other in the file have the same, and are swapped at once

    @property
    def value(self) -> str:
        return self.fill.values[self.spare]

    @property
    def is_plain(self) -> bool:
        """Whether it has no USING clause."""
        return self.value == identifier(self.column)


@dataclass(frozen=True)
class Spares:
    """Those of one table."""

    conversions: Sequence[Conversion]
    is_first: bool = False  # whether to remove what an earlier form of the file has left

    @property
    def table(self) -> str:
        return self.conversions[0].table

    def describe(self, label: str) -> str:
        return f"{label} gets a spare column for {', '.join(each.column for each in self.conversions)}"

    def rehearse(self, session: Session) -> None:
        # A domain's default would make the old rows look filled.
        added = (f"ADD {identifier(each.spare)} {each.type} DEFAULT NULL" for each in self.conversions)
        session.run(f"ALTER TABLE {self.table} {', '.join(added)}")

    def apply(self, transaction: Transaction) -> None:
        operation, table = transaction.record.id, find_table(transaction, self.table)
        if self.is_first:
            leftovers.remove(transaction, operation, SPARES_TAG)
        for each in self.conversions:
            removal = "ALTER TABLE ", f" DROP IF EXISTS {identifier(each.spare)}"
            leftovers.add(
                transaction, operation, SPARES_TAG, f"{self.table} {each.spare}", table.oid, *removal
            )
        self.rehearse(transaction)
        self.keeper.apply(transaction)
        Silence(self.table, None, is_on=True, tag=SILENCE_TAG).apply(transaction)

    @property
    def keeper(self) -> KeepFilled:
        fills = [each.fill for each in self.conversions]
        return KeepFilled(self.table, fills, fills, _TRIGGER)


def listed(conversions: Sequence[Conversion]) -> dict[str, list[str]]:
    return {"tables": [each.table for each in conversions], "columns": [each.column for each in conversions]}


def catch_up(transaction: Transaction, conversions: Sequence[Conversion]) -> None:
    """Converts the rows on which the triggers have failed. The tables must be locked."""
    operation = transaction.record.id
    keepers = {each.keeper.name(operation): each.keeper for each in by_table(conversions)}
    tables = [each.table for each in keepers.values()]
    if label := transaction.value("columns.without_trigger", tables=tables, functions=list(keepers)):
        raise DatabaseError(
            f"the trigger that bgops put on {label} was disabled or dropped, so the spare column may be out of date",
            REFUSED,
            f"To be able to begin again, run: bgops cancel {operation}",
        )
    for name in keepers.keys() & transaction.value("ddl.fillers_that_failed", id=operation):
        keepers[name].catch_up(transaction, find_table(transaction, keepers[name].table))


def by_table(conversions: Sequence[Conversion]) -> list[Spares]:
    tables = dict.fromkeys(each.table for each in conversions)
    return [
        Spares([each for each in conversions if each.table == table], is_first=not place)
        for place, table in enumerate(tables)
    ]
