"""What the catalog says today of a table whose rows were saved."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.catalog import Index, find_table, indexes, is_schema_dropped
from bgops.db.quoting import name_parts, set_local
from bgops.db.session import Row, Session
from bgops.errors import Conflict
from bgops.steps.saved_tables import DELETE, INSERT, SavedTable


@dataclass(frozen=True)
class Target:
    oid: int
    family: Sequence[int]
    source: str  # as a FROM item
    generated: frozenset[str]
    added: Sequence[str]  # the columns that were not saved, and are NULL until something fills them
    unique: Sequence[Index]  # only for deleted rows, whose keys another row can have taken
    links: Sequence[Row]  # from it and to it


def look_up(session: Session, saved: SavedTable, *, lock: bool = False) -> Target | None:
    """Refuses a table that its saved rows no longer fit, and returns None if its whole schema was dropped.

    It leaves the saved rows' search_path in force. With `lock`, the table's columns stay as they are until COMMIT, and
    no foreign key comes to refer to rows that are to go.
    """
    session.run(set_local({"search_path": saved.search_path}))
    if not session.value("catalog.exists", name=saved.name):
        schema, name = name_parts(saved.name, "a table", (2,))
        if is_schema_dropped(session, schema, {saved.oid: name}):
            return None
        raise incompatibility(saved, "it has been dropped or renamed")
    if lock:
        # LOCK needs a right on the whole table, which a role that only updates some columns lacks.
        session.run(
            f"LOCK {saved.name} IN ROW EXCLUSIVE MODE"
            if saved.verb == INSERT
            else f"SELECT FROM {saved.name} LIMIT 0"
        )
    table = find_table(session, saved.name)
    columns = {row["name"]: row for row in session.rows("undo.columns", table=table.oid)}
    for column in saved.cells:
        if column.name not in columns:
            raise incompatibility(saved, f"its column {column.name} has been dropped or renamed")
        if (now := columns[column.name]["type"]) != column.type:
            raise incompatibility(
                saved, f"the type of its column {column.name} has changed from {column.type} to {now}"
            )
    names = {column.name for column in saved.cells}
    for name, row in columns.items():
        if saved.verb == DELETE and row["needs_value"] and name not in names:
            raise incompatibility(saved, f"its new column {name} is NOT NULL and has no default")
    family = session.value("catalog.reach", table=table.oid, only=table.kind != "p")
    links = session.rows("undo.foreign_keys", table=table.oid, tables=family)
    for link in links:
        if (
            link["is_incoming"]
            and not link["can_read_child"]
            and (saved.verb == INSERT or link["acts_on_update"])
            and saved.verb != DELETE
        ):
            raise Conflict(
                f"undoing rows of {saved.label} could set off the foreign key {link['name']}, and this role "
                "cannot read "
                f"all of {link['child']} to check; use a role that can"
            )
    all_indexes = indexes(session, table, only=True) if saved.verb == DELETE else []
    return Target(
        oid=table.oid,
        family=family,
        source=saved.name if table.kind == "p" else f"ONLY {saved.name}",
        generated=frozenset(name for name, row in columns.items() if row["is_generated"]),
        added=[name for name, row in columns.items() if name not in names and row["starts_null"]],
        unique=[each for each in all_indexes if each.unique and names >= set(each.names)],
        links=[*links, *map(dict, saved.links)],
    )


def incompatibility(saved: SavedTable, cause: str) -> Conflict:
    return Conflict(
        f"the saved rows no longer fit {saved.label}, because {cause}; change that back, or read the rows with "
        "bgops changes"
    )
