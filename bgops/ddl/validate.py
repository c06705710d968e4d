"""The step for a check, a foreign key, NOT NULL and VALIDATE CONSTRAINT."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.catalog import Table, find_table
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.ddl import naming
from bgops.ddl.online import OnlineStep
from bgops.ddl.transaction import Transaction


@dataclass(kw_only=True)
class ValidateStep(OnlineStep):
    """It has a `clause` or a `column`, or else only validates the constraint with that name."""

    kind = "validate"

    name: str | None = None
    clause: str | None = None  # a check or a foreign key, without its name
    referring: Sequence[str] = ()  # a foreign key's own columns
    column: str | None = None  # that is to be NOT NULL
    only: bool = False

    def _holders(self, session: Session, table: Table) -> list[Table]:
        """A partitioned table takes no foreign key that is NOT VALID. It adopts those of its partitions."""
        return self.leaves(session, table) if self.referring else [table]

    def rehearse(self, session: Session) -> None:
        table = find_table(session, self.tables[0])
        if self.column:
            session.run(f"EXPLAIN SELECT {identifier(self.column)} FROM {table.sql_name}")
        elif self.clause and not (self.referring and table.kind == "p"):
            session.run(f"{self.text} NOT VALID")

    def work(self) -> None:
        with self.reading() as session:
            table = find_table(session, self.tables[0])
            holders = self._holders(session, table)
        if self.column:
            self.prove_not_null(table, self.column, only=self.only)
        elif self.clause:
            for holder in holders:
                self.add_constraint(holder, self.clause, self.clause, self.tables[1:])
        elif self.name:
            self.validate(table, self.name, self.name)

    def finish(self, transaction: Transaction) -> None:
        if self.column:
            transaction.run(self.text)
        if not self.clause:
            return
        table = find_table(transaction, self.tables[0])
        name = self.name or naming.chosen_name(
            transaction.connection, table, self._on, is_index=False, is_constraint=True
        )
        for holder in self._holders(transaction, table):
            private = self.name_for(holder, self.clause)
            if transaction.row("ddl.constraint_state", table=holder.oid, name=private):
                rename_constraint(transaction, holder, private, name)
        if self.referring and table.kind == "p":
            transaction.run(f"ALTER TABLE {table.sql_name} ADD CONSTRAINT {identifier(name)} {self.clause}")

    def _on(self, copy: str) -> str:
        """A temporary table can refer only to another, but a key's name depends on nothing but its own columns."""
        if not self.referring:
            return f"ALTER TABLE {copy} ADD {self.clause}"
        columns = ", ".join(map(identifier, self.referring))
        return f"ALTER TABLE {copy} ADD UNIQUE ({columns}), ADD FOREIGN KEY ({columns}) REFERENCES {copy} ({columns})"


def rename_constraint(session: Session, table: Table, private: str, name: str) -> None:
    for old in [
        private,
        *(row["name"] for row in session.rows("ddl.copies_of_constraint", table=table.oid, name=private)),
    ]:
        session.run(
            f"ALTER TABLE {table.sql_name} RENAME CONSTRAINT {old} TO {identifier(name + old.removeprefix(private))}"
        )
