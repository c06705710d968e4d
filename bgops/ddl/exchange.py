"""Drops columns, and gives each spare the name and the properties of its column. It reads no row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.errors import REFUSED
from bgops.db.quoting import identifier, literal
from bgops.db.session import Row, Session
from bgops.ddl.spares import Conversion, listed
from bgops.errors import DatabaseError


@dataclass
class LostObjects:
    """What went with the old columns, as the statements that make it again."""

    dependents: dict[str, str] = field(default_factory=dict)  # each with those that must follow it
    identities: list[str] = field(default_factory=list)  # which need their NOT NULL first


def in_the_way(obstacle: Row) -> str:
    return (
        f"bgops cannot carry {obstacle['description']} over to the new type of {obstacle['column']}; "
        "drop it before that "
        "line, and create it again afterwards"
    )


def replace_columns(session: Session, conversions: Sequence[Conversion]) -> LostObjects:
    """It asks about all of them at once, because the application is waiting."""
    where, lost = listed(conversions), LostObjects()
    if obstacle := session.row("columns.obstacles", **where):
        raise DatabaseError(in_the_way(obstacle), REFUSED)
    dependents = session.rows("columns.dependents", **where)
    columns = session.rows("columns.properties", spares=[each.spare for each in conversions], **where)
    keys = dict.fromkeys((each["table"], each["name"]) for each in dependents if each["type"] == "f")
    statements = [f"ALTER TABLE {table} DROP CONSTRAINT {identifier(name)}" for table, name in keys]
    for each, found in zip(conversions, columns, strict=True):
        column, spare = identifier(each.column), identifier(each.spare)
        for sequence in found["sequences"]:
            if sequence["is_identity"]:
                lost.identities.append(_identity(session, each, found, sequence["name"]))
            else:
                statements.append(f"ALTER SEQUENCE {sequence['name']} OWNED BY {each.table}.{spare}")
        statements += [
            f"ALTER TABLE {each.table} DROP {column}",
            f"ALTER TABLE {each.table} RENAME {spare} TO {column}",
        ]
    session.run("; ".join([*statements, *(each["statements"] for each in columns)]))
    for row in dependents:
        statement = row["statement"]
        # From PostgreSQL 18, a spare has a NOT NULL under another name if a primary key was given to it first.
        if row["type"] == "n" and (present := columns[row["place"] - 1]["not_null"]):
            statement = (
                f"ALTER TABLE {row['table']} RENAME CONSTRAINT {identifier(present)} TO "
                f"{identifier(row['name'])}"
            )
        lost.dependents[statement] = row["afterwards"]
    return lost


def _identity(session: Session, conversion: Conversion, found: Row, sequence: str) -> str:
    """An identity's sequence cannot move to another column."""
    # This adjusts its limits, and its lock keeps anyone from drawing another number.
    session.run(f"ALTER SEQUENCE {sequence} AS {found['new_type']}")
    last_value, is_called = session.run(f"SELECT last_value, is_called FROM {sequence}").rows[0].values()
    making = session.value(
        "columns.identity", sequence=sequence, table=found["table"], column=conversion.column
    )
    return f"{making}; SELECT setval({literal(sequence)}, {literal(last_value)}, {literal(is_called)})"
