"""Finds a table in the catalog, and the index that an operation will walk."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from bgops.db.failures import is_mistake, with_hint
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidStatement
from bgops.keys.key import Column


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
    columns: Sequence[Column]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


def find_table(session: Session, name: str) -> Table:
    """`name` is SQL, so unquoted letters are folded to lower case."""
    try:
        row = session.row("catalog.table", name=name)
    except DatabaseError as error:
        if not is_mistake(error):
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
    """The B-tree indexes that cover every row, each as far as its columns are plain."""
    found = []
    for row in session.rows("catalog.indexes", table=table.oid, only=only):
        columns = [Column(**column) for column in row.pop("columns")]
        if columns[0].descending:
            columns = [
                replace(c, descending=not c.descending, nulls_first=not c.nulls_first) for c in columns
            ]
        found.append(Index(columns=columns, **row))
    return found


def column_named(table: Table, given: str) -> str:
    quoted = len(given) > 1 and given[0] == given[-1] == '"'
    spellings = [given[1:-1].replace('""', '"')] if quoted else [given, given.lower()]
    for name in spellings:
        if name in table.columns:
            return name
    raise InvalidStatement(f"--key names {given}, but {table.label} has only {', '.join(table.columns)}")


def choose(
    table: Table, candidates: Sequence[Index], given: Sequence[str], not_null: Collection[str]
) -> Index:
    """The key: what `--key` names, else the primary key, else a unique index that has no NULLs to miss."""

    def may_be_null(index: Index) -> list[str]:
        return [column.name for column in index.columns if column.nullable and column.name not in not_null]

    if given:
        names = [column_named(table, name) for name in given]
        fitting = [
            replace(index, columns=index.columns[: len(names)], unique=index.unique and index.names == names)
            for index in candidates
            if index.names[: len(names)] == names
        ]
        if not fitting:
            existing = " or ".join(sorted({",".join(index.names) for index in candidates}))
            raise InvalidStatement(
                f"no B-tree index on all of {table.label} begins with ({', '.join(names)}); create one"
                + (f", or use --key {existing}" if existing else "")
            )
    elif not (fitting := [index for index in candidates if index.unique]):
        raise InvalidStatement(
            f"{table.label} has no primary key or unique index; name an indexed column with --key"
        )
    best = min(fitting, key=lambda i: (bool(may_be_null(i)), not i.primary, not i.unique, len(i.columns)))
    if nullable := may_be_null(best):
        raise InvalidStatement(
            f"the key column {nullable[0]} of {table.label} may be NULL, and no range would reach such rows; "
            f"add AND {nullable[0]} IS NOT NULL to the filter, or name another column with --key"
        )
    return best
