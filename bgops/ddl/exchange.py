"""Drops a column, and gives its spare the name and all else that it had. It reads no row."""

from collections.abc import Callable

from bgops.db.catalog import Table, find_table
from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier, literal
from bgops.db.session import Row, Session
from bgops.ddl.spares import Conversion
from bgops.errors import DatabaseError


def in_the_way(table: str, column: str, description: str) -> str:
    return (
        f"bgops cannot carry {description} over to the new {table}.{column}; drop it before that line, and create it "
        "again afterwards"
    )


def exchange(session: Session, conversion: Conversion, make: Callable[[str], None] | None) -> None:
    """`make` is given the statement of each index and constraint that went with the column. A rehearsal has none."""
    table = find_table(session, conversion.table)
    where, column = {"table": table.oid, "column": conversion.column}, identifier(conversion.column)
    if found := session.row("columns.obstacles", **where):
        raise DatabaseError(in_the_way(table.label, conversion.column, found["description"]), REFUSED)
    dependents = session.rows("columns.dependents", **where)
    properties, identity = (
        session.value("columns.properties", **where),
        _move_sequences(session, table, conversion),
    )
    keys = [each for each in dependents if each["type"] == "f"]
    session.run(
        "".join(f"ALTER TABLE {each['table']} DROP CONSTRAINT {identifier(each['name'])}; " for each in keys)
        + f"ALTER TABLE {table.sql_name} DROP {column}; "
        f"ALTER TABLE {table.sql_name} RENAME {identifier(conversion.spare)} TO {column}; {properties}"
    )
    if make is None:
        return
    for each in dependents:
        if not _renames_not_null(session, table, conversion.column, each):
            make(each["statement"])
        if each["afterwards"]:
            session.run(each["afterwards"])
    if identity:
        session.run(identity)


def _move_sequences(session: Session, table: Table, conversion: Conversion) -> str | None:
    """An identity's sequence cannot move, so this returns the statements that make it again."""
    where, identity = {"table": table.oid, "column": conversion.column}, None
    for each in session.rows("columns.sequences", spare=conversion.spare, **where):
        name = each["name"]
        if not each["is_identity"]:
            session.run(f"ALTER SEQUENCE {name} OWNED BY {table.sql_name}.{identifier(conversion.spare)}")
            continue
        # This adjusts its limits, and its lock keeps anyone from drawing another number.
        session.run(f"ALTER SEQUENCE {name} AS {each['new_type']}")
        last_value, is_called = session.run(f"SELECT last_value, is_called FROM {name}").rows[0].values()
        setting = f"SELECT setval({literal(name)}, {literal(last_value)}, {literal(is_called)})"
        identity = f"{session.value('columns.identity', sequence=name, **where)}; {setting}"
    return identity


def _renames_not_null(session: Session, table: Table, column: str, dependent: Row) -> bool:
    """From PostgreSQL 18, a spare has a NOT NULL under another name if a primary key was given to it first."""
    is_named = dependent["type"] == "n" and dependent["name"]
    present = is_named and session.value("columns.not_null_constraint", table=table.oid, column=column)
    if present:
        names = f"{identifier(present)} TO {identifier(dependent['name'])}"
        session.run(f"ALTER TABLE {table.sql_name} RENAME CONSTRAINT {names}")
    return bool(present)
