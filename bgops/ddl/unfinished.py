"""A new column whose default has yet to be filled in is not what the file asks for, so a cancel removes it."""

from dataclasses import dataclass

from bgops.db.catalog import find_table
from bgops.db.quoting import identifier
from bgops.ddl.transaction import Transaction
from bgops.store import leftovers


@dataclass(frozen=True)
class Unfinished:
    table: str
    column: str
    is_on: bool

    def describe(self, label: str) -> str:
        return f"{label}.{self.column} is {'not yet' if self.is_on else 'now'} filled"

    def apply(self, transaction: Transaction) -> None:
        operation, tag = transaction.record.id, f"unfinished {self.table}.{identifier(self.column)}"
        if self.is_on:
            removal = "ALTER TABLE ", f" DROP IF EXISTS {identifier(self.column)}"
            leftovers.add(
                transaction, operation, tag, self.column, find_table(transaction, self.table).oid, *removal
            )
        else:
            leftovers.forget(transaction, operation, tag)
