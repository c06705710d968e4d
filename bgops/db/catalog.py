"""Looks up the user's tables and indexes in the catalog."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from bgops.db.errors import as_refusal, is_permanent
from bgops.db.keys import KeyColumn
from bgops.db.quoting import identifier, milliseconds, set_local
from bgops.db.session import Row, Session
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

    @property
    def sql_name(self) -> str:
        return identifier(self.schema, self.name)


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
    with as_refusal(f"cannot look up the table {name}"):
        row = session.row("catalog.table", name=name)
    if row is None:
        raise InvalidStatement(
            f"the table {name} does not exist in this database, or is not on the search_path; check the "
            "database, name the schema, and put a name with capitals in double quotes"
        )
    return Table(**row)


def is_schema_dropped(session: Session, schema: str, tables: Mapping[int, str]) -> bool:
    """`tables` has some that it had, by OID, with any known name. If one of those is still there,
    it was only renamed."""
    return bool(
        session.value(
            "catalog.is_schema_dropped", schema=schema, oids=list(tables), names=list(tables.values())
        )
    )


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


def unique_key(
    candidates: Iterable[Index], is_usable: Callable[[KeyColumn], bool] = lambda _: True
) -> Index | None:
    """The unique index that names a row best, of those whose columns are all usable."""
    usable = [index for index in candidates if index.unique and all(map(is_usable, index.columns))]
    return min(usable, key=rank, default=None)


def rank(index: Index) -> tuple[bool, bool, int]:
    return not index.primary, not index.unique, len(index.columns)


def ask(session: Session, text: str, seconds: float) -> Row | None:
    """For a question that can go unanswered. Returns None if it takes too long, or if the server rejects it."""
    try:
        with session.rolled_back():
            session.run(set_local({"statement_timeout": milliseconds(seconds)}))
            return next(iter(session.run(text).rows), None)
    except DatabaseError as error:
        if not is_permanent(error) and error.sqlstate != "57014":
            raise
        return None


def count_up_to(session: Session, table: str, enough: int, seconds: float) -> int | None:
    found = ask(session, f"SELECT count(*) FROM (SELECT FROM {table} LIMIT {enough}) AS found", seconds)
    return found["count"] if found else None


def estimated_rows(session: Session, select: str) -> int:
    (plan,) = session.run(f"EXPLAIN (FORMAT JSON) {select}").rows[0].values()
    return int(plan[0]["Plan"]["Plan Rows"])


def roots_of(session: Session, tables: Iterable[int]) -> dict[int, int]:
    """For each table, the one that it is a partition of, or else itself."""
    return {row["oid"]: row["root"] for row in session.rows("catalog.lineage", tables=sorted(tables))}
