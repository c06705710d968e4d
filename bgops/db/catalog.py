"""Looks up the user's tables and indexes in the catalog."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bgops.db.errors import is_permanent, with_hint
from bgops.db.keys import KeyColumn
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidStatement


@dataclass(frozen=True)
class Table:
    oid: int
    schema: str
    name: str
    label: str  # as the user would write it
    kind: str
    temporary: bool
    columns: Sequence[str]


@dataclass(frozen=True)
class Index:
    name: str
    primary: bool
    unique: bool
    columns: Sequence[KeyColumn]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


def find_table(session: Session, name: str) -> Table:
    """Looks up a table. `name` is SQL, so unquoted letters are folded to lower case."""
    try:
        row = session.row("catalog.table", name=name)
    except DatabaseError as error:
        if not is_permanent(error):
            raise
        raise InvalidStatement(f"cannot look up the table {name}: {with_hint(error)}") from None
    if row is None:
        raise InvalidStatement(
            f"the table {name} does not exist in this database, or is not on the search_path; check the "
            "database, name the schema, and put a name with capitals in double quotes"
        )
    return Table(**row)


def require_walkable(table: Table) -> None:
    if table.temporary:
        raise InvalidStatement(f"{table.label} is temporary, so no runner can see it; use an ordinary table")
    if table.kind not in "rpm":
        what = {"v": "a view", "f": "a foreign table"}.get(table.kind, "not a table")
        raise InvalidStatement(
            f"{table.label} is {what}, so it has no indexed key to walk; name the table that holds its rows"
        )


def indexes(session: Session, table: Table, *, only: bool) -> list[Index]:
    """Returns the B-tree indexes that cover every row, each cut off at its first expression column."""
    found = []
    for row in session.rows("catalog.indexes", table=table.oid, only=only):
        columns = [KeyColumn(**column) for column in row.pop("columns")]
        if columns[0].descending:
            columns = [
                replace(c, descending=not c.descending, nulls_first=not c.nulls_first) for c in columns
            ]
        found.append(Index(columns=columns, **row))
    return found


def estimated_rows(session: Session, select: str) -> int:
    (plan,) = session.run(f"EXPLAIN (FORMAT JSON) {select}").rows[0].values()
    return int(plan[0]["Plan"]["Plan Rows"])
