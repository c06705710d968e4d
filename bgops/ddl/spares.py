"""The spare column that stands beside one whose type is to change, until the two are swapped."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.catalog import find_table
from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.ddl.keeping import Fill, KeepFilled
from bgops.ddl.silencing import Silence
from bgops.ddl.transaction import Transaction
from bgops.errors import DatabaseError
from bgops.store import leftovers

# Removing the leftovers that have the first tag removes the others too.
TAG, TWINS = "spares", "spares twins"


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
            leftovers.remove(transaction, operation, TAG)
        for each in self.conversions:
            removal = "ALTER TABLE ", f" DROP IF EXISTS {identifier(each.spare)}"
            leftovers.add(transaction, operation, TAG, f"{self.table} {each.spare}", table.oid, *removal)
        self.rehearse(transaction)
        self._keeper(is_on=True).apply(transaction)
        Silence(self.table, None, is_on=True, tag=TAG).apply(transaction)

    def catch_up(self, transaction: Transaction) -> None:
        """Converts the rows on which the trigger has failed, and lets the user's triggers fire again.
        It needs the lock."""
        table, keeper = find_table(transaction, self.table), self._keeper(is_on=False)
        if not transaction.value(
            "columns.has_trigger", table=table.oid, name=keeper.name(transaction, table)
        ):
            raise DatabaseError(
                f"the trigger that bgops put on {table.label} was disabled or dropped, "
                "so the spare column may be out of "
                f"date; run bgops cancel {transaction.record.id}, and repeat the command with --again",
                REFUSED,
            )
        keeper.catch_up(transaction, table)
        Silence(self.table, None, is_on=False, tag=TAG).apply(transaction)

    def stop_filling(self, transaction: Transaction) -> None:
        self._keeper(is_on=False).apply(transaction)

    def _keeper(self, *, is_on: bool) -> KeepFilled:
        fills = [each.fill for each in self.conversions]
        return KeepFilled(self.table, fills if is_on else [], fills, spares_tag=TAG)


def by_table(conversions: Sequence[Conversion]) -> list[Spares]:
    tables = dict.fromkeys(each.table for each in conversions)
    return [
        Spares([each for each in conversions if each.table == table], is_first=not place)
        for place, table in enumerate(tables)
    ]
