"""An ADD COLUMN whose default differs from row to row would rewrite the table.
Its old rows are filled in batches instead."""

from dataclasses import dataclass

from bgops.db.quoting import identifier, literal
from bgops.ddl.changes import Change, constraint_span, default_of, element_end
from bgops.ddl.survey import Known, Survey
from bgops.statement.source import Edit, Span
from bgops.statement.tree import Node

_SERIALS = {
    "smallserial": "int2",
    "serial2": "int2",
    "serial": "int4",
    "serial4": "int4",
    "bigserial": "int8",
    "serial8": "int8",
}
_LONGEST_NAME = 63


@dataclass(frozen=True)
class Filling:
    edits: list[Edit]  # which leave a plain column
    statements: list[str]  # which follow that; the UPDATE among them fills the old rows


def serial_type(column: Node) -> str | None:
    return _SERIALS.get(".".join(column.typeName.words("names")))


def filling(survey: Survey, change: Change, table: Known, column: Node) -> Filling | None:
    facts, name = survey.session.one("columns.for_a_new_column", table=table.oid), identifier(column.colname)
    if facts["has_update_rule"]:
        return None
    found = (
        _of_serial(survey, change, table, column, facts["owner"])
        if serial_type(column)
        else _of_volatile(survey, change, table, column)
    )
    if found is None:
        return None
    found.statements.append(f"UPDATE {table.sql_name} SET {name} = DEFAULT WHERE {name} IS NULL")
    not_nulls = [each for each in column.items("constraints") if each.contype == "CONSTR_NOTNULL"]
    found.edits.extend((constraint_span(change.source, each), "") for each in not_nulls)
    if not_nulls and not_nulls[0].conname and facts["has_named_not_nulls"]:
        found.statements.append(
            f"{change.prefix} ADD CONSTRAINT {identifier(not_nulls[0].conname)} NOT NULL {name}"
        )
    elif not_nulls or serial_type(column):
        found.statements.append(f"{change.prefix} ALTER {name} SET NOT NULL")
    return found


def _type_span(change: Change, column: Node) -> Span:
    source, later = change.source, [*column.items("constraints"), *column.items("collClause")]
    start = source.place(column.typeName)
    return start, min(map(source.place, later), default=element_end(source, start))


def _of_volatile(survey: Survey, change: Change, table: Known, column: Node) -> Filling | None:
    default, probe = (
        default_of(change),
        f"ADD bgops_probe {change.source.text(*_type_span(change, column))} DEFAULT",
    )
    if (
        not default
        or not survey.would_scan(table, f"{probe} {default}")
        or survey.would_scan(table, f"{probe} NULL")
    ):
        return None
    clause = next(each for each in column.constraints if each.contype == "CONSTR_DEFAULT")
    # With no clause at all, the old rows would get a domain's default.
    return Filling(
        [(constraint_span(change.source, clause), "DEFAULT NULL")],
        [f"{change.prefix} ALTER {identifier(column.colname)} SET DEFAULT {default}"],
    )


def _of_serial(survey: Survey, change: Change, table: Known, column: Node, owner: str) -> Filling | None:
    """Returns None if PostgreSQL would shorten or number the sequence's name."""
    bare, name, integer = (
        f"{table.name}_{column.colname}_seq",
        identifier(column.colname),
        str(serial_type(column)),
    )
    is_taken = survey.find((table.schema, bare)) and not survey.has_column(table, column.colname)
    if is_taken or len(bare.encode()) > _LONGEST_NAME:
        return None
    sequence = identifier(table.schema, bare)
    return Filling(
        [(_type_span(change, column), integer)],
        [
            f"CREATE SEQUENCE {sequence} AS {integer}",
            f"ALTER SEQUENCE {sequence} OWNER TO {owner}",
            f"ALTER SEQUENCE {sequence} OWNED BY {table.sql_name}.{name}",
            f"{change.prefix} ALTER {name} SET DEFAULT nextval({literal(sequence)}::regclass)",
        ],
    )
