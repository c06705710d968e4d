"""The step for CREATE INDEX, and for a unique or primary key."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.catalog import Table, find_table
from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier
from bgops.db.session import Row, Session
from bgops.ddl import naming
from bgops.ddl.online import OnlineStep
from bgops.ddl.transaction import Transaction
from bgops.errors import DatabaseError

PRIMARY = "PRIMARY KEY"


@dataclass(kw_only=True)
class IndexStep(OnlineStep):
    """A partitioned table takes no concurrent index. Each partition gets one, and the plain statement adopts those."""

    kind = "index"

    name: str | None
    definition: str  # what follows the table in CREATE INDEX, or else the constraint without its name
    is_unique: bool = False
    constraint: str | None = None  # UNIQUE or PRIMARY KEY
    key: Sequence[str] = ()  # a constraint's columns
    tablespace: str | None = None
    if_not_exists: bool = False

    # What the server has said of its index, unless it is skipped.
    _built: Row | None = field(init=False, default=None)
    _table: Table = field(init=False)

    def _on(self, table: str, name: str | None = None) -> str:
        if self.constraint:
            return f"ALTER TABLE {table} ADD {f'CONSTRAINT {identifier(name)} ' if name else ''}{self.definition}"
        unique = "UNIQUE " if self.is_unique else ""
        return f"CREATE {unique}INDEX {identifier(name) if name else ''} ON {table} {self.definition}"

    def _is_wanted(self, session: Session, table: Table, *, is_replacing: bool) -> bool:
        if self.name is None or is_replacing:
            return True
        found = session.row("ddl.index_state", name=identifier(table.schema, self.name))
        if found and self.if_not_exists and found["is_valid"] is False:
            raise DatabaseError(f"the index {self.name} exists, but is invalid; drop it first", REFUSED)
        if found and not self.if_not_exists:
            raise DatabaseError(f'relation "{self.name}" already exists', "42P07")
        return not found

    def rehearse(self, session: Session) -> None:
        table = find_table(session, self.tables[0])
        if self._is_wanted(session, table, is_replacing=self.spares is not None):
            self.on_a_copy(session, table, self._on)

    def work(self) -> None:
        with self.reading() as session:
            table = self._table = find_table(session, self.tables[0])
            if not self._is_wanted(session, table, is_replacing=bool(self.items) or self.spares is not None):
                return
            self._built, leaves = self.on_a_copy(session, table, self._on), self.leaves(session, table)
        for leaf in leaves:
            self.build_index(leaf, self._index(self._built), self.tablespace, is_unique=self.is_unique)
        if self.constraint == PRIMARY:
            for column in self._built["columns"]:
                self.prove_not_null(table, column)

    def _index(self, built: Row) -> str:
        """The user's own text is kept, because the server does not always read its own back the same."""
        is_own = not self.constraint and self.spares is None
        return self.definition if is_own else str(built["definition"])

    def finish(self, transaction: Transaction) -> None:
        if (built := self._built) is None:
            return
        table, adopted = self._table, []
        if self.if_not_exists and not self._is_wanted(transaction, table, is_replacing=False):
            return
        if self.constraint == PRIMARY and table.kind == "p":
            for column in built["columns"]:
                transaction.run(f"ALTER TABLE {table.sql_name} ALTER {identifier(column)} SET NOT NULL")
        for leaf in self.leaves(transaction, table):
            private = self.name_for(leaf, self._index(built))
            # A partition that was made meanwhile gets its index from the plain statement.
            if leaf != table and not transaction.row(
                "ddl.index_state", name=identifier(leaf.schema, private)
            ):
                continue
            name = (leaf == table and self.name) or naming.chosen_name(
                transaction.connection, leaf, self._on, is_index=True, is_constraint=bool(self.constraint)
            )
            if self.constraint:
                attaching = f"{self.constraint} USING INDEX {private}{built['timing']}"
                transaction.run(f"ALTER TABLE {leaf.sql_name} ADD CONSTRAINT {identifier(name)} {attaching}")
            else:
                transaction.run(
                    f"ALTER INDEX {identifier(leaf.schema, private)} RENAME TO {identifier(name)}"
                )
                adopted.append(identifier(leaf.schema, name))
        if table.kind == "p":
            transaction.run(self._on(table.sql_name, self.name))
            for index in adopted:
                # The partition had such an index already.
                if not transaction.one("ddl.index_state", name=index)["is_attached"]:
                    transaction.run(f"DROP INDEX {index}")
