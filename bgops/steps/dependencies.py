"""The tables that a step was compiled against, and how it notices that they have changed.

A step stores what the catalog said of each table. A slot compares that with the catalog once, before its first batch.
It also takes a signature, which is a hash of the same catalog rows and is cheap enough for every batch to check.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bgops.db.queries import query
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.stored import from_fields

# The SQLSTATE with which bgops.require_signature fails.
SIGNATURE_DIFFERS = "BG001"


@dataclass(frozen=True)
class Column:
    number: int
    type: str  # with its collation, and with no length or width, as values keep their meaning when that grows
    details: str


@dataclass(frozen=True)
class TableState:
    oid: int
    name: str  # with its schema
    is_view: bool
    columns: Mapping[str, Column]
    # A version of each trigger, rule, foreign key and inheritance child, and of its keys. An upgrade leaves it None.
    attached: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Mention:
    """A table that the user has named."""

    name: str  # as it was written
    oid: int
    schema: str
    relname: str
    columns: Sequence[str] = ()  # those that the statement names
    by_position: Sequence[str] = ()  # those that it reaches by their order, as `SELECT *` does


@dataclass(frozen=True)
class Signature:
    settings: Mapping[str, str]
    names: Sequence[str]
    tables: Sequence[int]
    value: str

    @property
    def check(self) -> str:
        """SQL that fails if a table has changed. It belongs after the writes, whose locks keep it true until COMMIT."""
        required = query("steps.require_signature", names=self.names, tables=self.tables, value=self.value)
        return f"{set_local(self.settings)}; {required}"

    def holds(self, session: Session) -> bool:
        now = query("steps.signature", names=self.names, tables=self.tables)
        return bool(session.run(f"{set_local(self.settings)}; {now}").rows[0]["value"] == self.value)


def describe(session: Session, tables: Collection[int]) -> list[TableState]:
    return [from_fields(TableState, row) for row in session.rows("steps.describe", tables=sorted(tables))]


@dataclass(frozen=True)
class Dependencies:
    mentions: Sequence[Mention] = ()
    tables: Sequence[TableState] = ()  # those, and the ones that it reaches through views and foreign keys

    def sign(self, session: Session, search_path: str) -> Signature | None:
        """Returns None if a table has changed. The step's settings must be in force."""
        names, tables = [each.name for each in self.mentions], [each.oid for each in self.tables]
        # The signature comes first, so a change between the two queries makes a batch look again.
        now = session.one("steps.signature", names=names, tables=tables)
        if now["named"] != [each.oid for each in self.mentions] or self.changes(session):
            return None
        return Signature({"search_path": search_path}, names, tables, now["value"])

    def changes(self, session: Session) -> list[str]:
        """Everything that has happened to the tables since, in words."""
        present = {each.oid: each for each in describe(session, [each.oid for each in self.tables])}
        return [change for was in self.tables for change in _changes(was, present.get(was.oid))]

    def state(self, name: str) -> TableState | None:
        oids = [each.oid for each in self.mentions if each.name == name]
        return next((each for each in self.tables if each.oid in oids), None)

    def lost_columns(self, later: "Dependencies") -> Iterator[str]:
        """The names that have come to mean another table's column, which changes what the statement does."""
        named = {each.name: each.columns for each in later.mentions}
        for was in self.mentions:
            if (before := self.state(was.name)) and (after := later.state(was.name)):
                for column in sorted(set(was.columns) - after.columns.keys()):
                    yield f"{was.relname} no longer has a column {column}, so that name means something else"
                for column in sorted(set(named[was.name]) - before.columns.keys()):
                    yield f"{was.relname} now has a column {column}, so that name means something else"

    def altered_columns(self, later: "Dependencies", table: str, columns: Collection[str]) -> Iterator[str]:
        was, now = self.state(table), later.state(table)
        if was is None or now is None:
            return
        for name in sorted(was.columns.keys() & columns):
            before, after = was.columns[name], now.columns.get(name)
            if after is None:
                yield f"the column {name} of {was.name} was dropped or renamed"
            elif before.type != after.type:
                yield f"the column {name} of {was.name} has changed from {before.type} to {after.type}"
            # A restore gives the table another OID, and closes the gaps that dropped columns have left.
            elif after.number > before.number or (was.oid == now.oid and after.number != before.number):
                yield f"another column of {was.name} has taken the name {name}"


def _changes(was: TableState, now: TableState | None) -> Iterator[str]:
    if now is None:
        yield f"{was.name} was dropped or replaced"
        return
    if now.name != was.name:
        yield f"{was.name} was renamed to {now.name}"
    before: dict[str, object] = {f"column {name}": column for name, column in was.columns.items()}
    after: dict[str, object] = {f"column {name}": column for name, column in now.columns.items()}
    if was.attached is not None:
        before, after = {**before, **was.attached}, {**after, **(now.attached or {})}
    for part in sorted(before.keys() | after.keys()):
        if part not in after:
            yield f"the {part} of {was.name} was dropped or renamed"
        elif part not in before:
            yield f"{was.name} has a new {part}"
        elif before[part] != after[part]:
            yield f"the {part} of {was.name} was changed"
