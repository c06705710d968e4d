"""What the catalog says today of a table whose rows were saved."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bgops.db import routines
from bgops.db.catalog import Index, Table, find_table, indexes, is_schema_dropped, roots_of
from bgops.db.quoting import name_parts, set_local
from bgops.db.session import Row, Session
from bgops.errors import Conflict
from bgops.steps.saved_tables import DELETE, INSERT, SavedColumn, SavedTable


@dataclass(frozen=True)
class UndoTable:
    saved: SavedTable  # with the names that the table and its columns have now
    oid: int
    root: int  # the table that it is a partition of, or else itself
    family: Sequence[int]
    source: str  # as a FROM item
    generated: frozenset[str]
    added: Sequence[Row]  # the columns that were not saved
    # The next two are only for deleted rows, whose values another row can have taken.
    unique: Sequence[Index]
    other_indexes: Sequence[Row]  # those with an expression, a condition or an operator of their own
    links: Sequence[Row]  # from it and to it
    triggers: Sequence[routines.Trigger]


def look_up(session: Session, saved: SavedTable, *, force: bool, lock: bool = False) -> UndoTable | None:
    """Refuses a table that its saved rows no longer fit, and returns None if its whole schema was dropped.

    It leaves the saved rows' search_path in force. With `lock`, the table's columns stay as they are until COMMIT, and
    no foreign key comes to refer to rows that are to go. With `force`, a name means whatever has it now.
    """
    session.run(set_local({"search_path": saved.search_path}))
    has_same_oids = saved.catalog is not None and saved.catalog == session.value("undo.catalog")
    if not session.value("catalog.exists", name=saved.name):
        schema, name = name_parts(saved.name, "a table", (2,))
        if is_schema_dropped(session, schema, {saved.oid: name}):
            return None
        if not (renamed := has_same_oids and session.value("catalog.topmost", tables=[saved.oid])):
            raise incompatibility(saved, "it has been dropped or renamed")
        saved = replace(saved, name=renamed)
    if lock:
        session.later(locking(saved))
    table = find_table(session, saved.name)
    if has_same_oids and table.oid != saved.oid:
        if not force:
            raise _taken(saved, "another table has taken its name")
        has_same_oids = False
    columns = {row["name"]: row for row in session.rows("undo.columns", table=table.oid)}
    saved = replace(
        saved,
        key=[
            _as_it_is_now(saved, each, columns, has_same_oids=has_same_oids, force=force)
            for each in saved.key
        ],
        columns=[
            _as_it_is_now(saved, each, columns, has_same_oids=has_same_oids, force=force)
            for each in saved.columns
        ],
    )
    names = {column.name for column in saved.cells}
    for name, row in columns.items():
        if saved.verb == DELETE and row["needs_value"] and name not in names:
            raise incompatibility(saved, f"its new column {name} is NOT NULL and has no default")
    family = session.value("catalog.reach", table=table.oid, only=table.kind != "p")
    unique = [each for each in indexes(session, table, only=True) if each.unique]
    if saved.verb != DELETE and not _is_key(
        session, table, family, unique, {column.name for column in saved.key}
    ):
        raise incompatibility(
            saved, f"({', '.join(column.name for column in saved.key)}) is no longer a unique key"
        )
    links = session.rows("undo.foreign_keys", table=table.oid, tables=family)
    for link in links:
        may_set_off = (
            link["is_incoming"] and saved.verb != DELETE and (saved.verb == INSERT or link["acts_on_update"])
        )
        if may_set_off and not link["can_read_child"]:
            raise Conflict(
                f"undoing rows of {saved.label} could set off the foreign key {link['name']}, and this role cannot "
                f"read all of {link['child']} to check; use a role that can"
            )
    others = session.rows("catalog.exclusive_indexes", table=table.oid) if saved.verb == DELETE else []
    plain = [each for each in unique if saved.verb == DELETE and names >= set(each.names)]
    unsaved = columns.keys() - names
    return UndoTable(
        saved=saved,
        oid=table.oid,
        root=roots_of(session, [table.oid])[table.oid],
        family=family,
        source=saved.name if table.kind == "p" else f"ONLY {saved.name}",
        generated=frozenset(name for name, row in columns.items() if row["is_generated"]),
        added=[row for name, row in columns.items() if name not in names and not row["is_generated"]],
        unique=plain,
        other_indexes=[
            each
            for each in others
            if (each["nulls_are_equal"] or each["name"] not in [index.name for index in plain])
            and unsaved.isdisjoint(routines.names_in(" ".join([*each["expressions"], each["predicate"]])))
        ],
        links=[*links, *map(dict, saved.links)],
        triggers=routines.triggers(session, family),
    )


def locking(saved: SavedTable) -> str:
    """LOCK needs a right on the whole table, which a role that only updates some columns lacks."""
    return (
        f"LOCK {saved.name} IN ROW EXCLUSIVE MODE"
        if saved.verb == INSERT
        else f"SELECT FROM {saved.name} LIMIT 0"
    )


def _as_it_is_now(
    saved: SavedTable, column: SavedColumn, columns: Mapping[str, Row], *, has_same_oids: bool, force: bool
) -> SavedColumn:
    now = columns.get(column.name)
    if has_same_oids and now and now["number"] != column.number and not force:
        raise _taken(saved, f"another column has taken the name {column.name}")
    if has_same_oids and not now:
        now = next((row for row in columns.values() if row["number"] == column.number), None)
    if now is None:
        raise incompatibility(saved, f"its column {column.name} has been dropped or renamed")
    if _without_width(now["type"]) != _without_width(column.type):
        raise incompatibility(
            saved, f"the type of its column {column.name} has changed from {column.type} to {now['type']}"
        )
    return replace(column, name=now["name"])


def _without_width(type_name: str) -> str:
    """A value of one of these types keeps its text in a wider one, and is rejected by a narrower one."""
    return re.sub(
        r"^character varying(\(\d+\))?$", "text", re.sub("^(smallint|integer)$", "bigint", type_name)
    )


def _is_key(
    session: Session, table: Table, family: Sequence[int], unique: Sequence[Index], key: set[str]
) -> bool:
    if any(key >= set(index.names) for index in unique):
        return True
    shared = session.rows("catalog.keys_of_every_partition", tables=family) if table.kind == "p" else []
    return any(key >= set(row["names"]) for row in shared)


def _taken(saved: SavedTable, cause: str) -> Conflict:
    return Conflict(f"{incompatibility(saved, cause)}. If it is meant to take the saved values, give --force")


def incompatibility(saved: SavedTable, cause: str) -> Conflict:
    return Conflict(
        f"the saved rows no longer fit {saved.label}, because {cause}; change that back, or read the rows with "
        "bgops changes"
    )
