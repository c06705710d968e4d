"""The step for a check, a foreign key, NOT NULL and VALIDATE CONSTRAINT."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.catalog import Table, find_table, indexes
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.ddl import naming
from bgops.ddl.online import OnlineStep
from bgops.ddl.transaction import Transaction


@dataclass(frozen=True)
class Reference:
    """The part of a foreign key that follows the table which it refers to."""

    columns: Sequence[str]  # none stands for the primary key
    actions: str
    nulled: Sequence[str]  # the key's own columns that ON DELETE SET names
    may_be_deferred: bool  # whether it is DEFERRABLE, and INITIALLY IMMEDIATE


@dataclass(kw_only=True)
class ValidateStep(OnlineStep):
    """It has a `clause` or a `column`, or else only validates the constraint with that name."""

    kind = "validate"

    name: str | None = None
    clause: str | None = None  # a check or a foreign key, without its name
    referring: Sequence[str] = ()  # a foreign key's own columns
    column: str | None = None  # that is to be NOT NULL
    only: bool = False
    reference: Reference | None = None

    _built: str = field(init=False, default="")  # the clause that it has validated
    _table: Table = field(init=False)
    _has_copies: bool = field(init=False, default=False)

    def _with_spares(self, session: Session, table: Table, clause: str) -> str:
        if self.spares is None:
            return clause
        if self.reference is None:
            return str(self.on_a_copy(session, table, self._on)["check"])
        parent, reference = find_table(session, self.tables[1]), self.reference
        actions = re.sub(
            r"\(.*\)", lambda _: self._listed(table, reference.nulled), reference.actions, flags=re.DOTALL
        )
        if self._is_deferred_meanwhile:
            actions = (
                re.sub(r"INITIALLY\s+IMMEDIATE", "", actions, flags=re.IGNORECASE) + " INITIALLY DEFERRED"
            )
        referred = self._referred(session, parent, reference)
        return f"FOREIGN KEY {self._listed(table, self.referring)} REFERENCES {parent.sql_name} {referred} {actions}"

    def _listed(self, table: Table, columns: Sequence[str]) -> str:
        return f"({', '.join(identifier(self.in_place_of(table, each)) for each in columns)})"

    def _referred(self, session: Session, parent: Table, reference: Reference) -> str:
        primary = (
            name for each in indexes(session, parent, only=True) if each.primary for name in each.names
        )
        return self._listed(parent, reference.columns or list(primary))

    def _holders(self, session: Session, table: Table) -> list[Table]:
        """A partitioned table takes no foreign key that is NOT VALID. It adopts those of its partitions."""
        return self.leaves(session, table) if self.referring else [table]

    def rehearse(self, session: Session) -> None:
        table = find_table(session, self.tables[0])
        if self.column:
            session.run(f"EXPLAIN SELECT {identifier(self.column)} FROM {table.sql_name}")
        elif self.spares is not None:
            self._rehearse_twin(session, table)
        elif self.clause and not (self.referring and table.kind == "p"):
            session.run(f"{self.text} NOT VALID")

    def _rehearse_twin(self, session: Session, table: Table) -> None:
        """A spare has no unique index yet, so a key is tried between copies."""
        if self.reference is None:
            self.on_a_copy(session, table, self._on)
            return
        parent = find_table(session, self.tables[1])
        own, referred = self._listed(table, self.referring), self._referred(session, parent, self.reference)
        with session.rolled_back():
            session.run(
                f"CREATE TEMP TABLE bgops_parent (LIKE {parent.sql_name}, UNIQUE {referred}); "
                f"CREATE TEMP TABLE bgops_child (LIKE {table.sql_name}, "
                f"CONSTRAINT {identifier(self.name or table.name)} "
                f"FOREIGN KEY {own} REFERENCES bgops_parent {referred})"
            )

    def work(self) -> None:
        with self.reading() as session:
            table = self._table = find_table(session, self.tables[0])
            self._has_copies = any(find_table(session, each).kind == "p" for each in self.tables[1:])
            holders = self._holders(session, table)
            self._built = self._with_spares(session, table, self.clause) if self.clause else ""
        if self.column:
            self.prove_not_null(table, self.in_place_of(table, self.column), only=self.only)
        elif self.clause:
            for holder in holders:
                self.add_constraint(holder, self._built, self.clause, self.tables[1:])
        elif self.name:
            self.validate(table, self.name, self.name)

    def finish(self, transaction: Transaction) -> None:
        if self.column:
            transaction.run(self.text)
        if not self.clause:
            return
        table = self._table
        name = self.name or naming.chosen_name(
            transaction.connection, table, self._on, is_index=False, is_constraint=True
        )
        for holder in self._holders(transaction, table):
            private = self.name_for(holder, self._built)
            if holder == table or transaction.row("ddl.constraint_state", table=holder.oid, name=private):
                self._take_name(transaction, holder, private, name)
        if self.referring and table.kind == "p":
            transaction.run(f"ALTER TABLE {table.sql_name} ADD CONSTRAINT {identifier(name)} {self.clause}")

    def _take_name(self, session: Session, table: Table, private: str, name: str) -> None:
        copies = (
            session.rows("ddl.copies_of_constraint", table=table.oid, name=private)
            if self._has_copies
            else []
        )
        for old in [private, *(row["name"] for row in copies)]:
            new = identifier(name + old.removeprefix(private))
            session.run(f"ALTER TABLE {table.sql_name} RENAME CONSTRAINT {old} TO {new}")
        if self._is_deferred_meanwhile:
            session.run(
                f"ALTER TABLE {table.sql_name} ALTER CONSTRAINT {identifier(name)} DEFERRABLE INITIALLY IMMEDIATE"
            )

    @property
    def _is_deferred_meanwhile(self) -> bool:
        """The application's SET CONSTRAINTS would not reach a twin, which has another name."""
        return self.spares is not None and self.reference is not None and self.reference.may_be_deferred

    def _on(self, copy: str) -> str:
        """A temporary table can refer only to another, but a key's name depends on nothing but its own columns."""
        if not self.referring:
            return f"ALTER TABLE {copy} ADD {self.clause}"
        columns = ", ".join(map(identifier, self.referring))
        return f"ALTER TABLE {copy} ADD UNIQUE ({columns}), ADD FOREIGN KEY ({columns}) REFERENCES {copy} ({columns})"
