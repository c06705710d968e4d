"""Reads a change of type, or a new column whose default differs from row to row, as work that can be done online."""

from bgops.db.quoting import identifier, literal
from bgops.ddl import exchange
from bgops.ddl.changes import Change, constraint_span, default_of, element_end
from bgops.ddl.keeping import Fill
from bgops.ddl.spares import Conversion
from bgops.ddl.survey import Known, Survey
from bgops.statement import shape
from bgops.statement.source import Edit
from bgops.statement.tree import Node

_SERIALS = {"smallserial": "int2", "serial": "int4", "bigserial": "int8"} | {
    f"serial{n}": f"int{n}" for n in "248"
}
_LONGEST_NAME = 63


def conversion_of(change: Change, table: Known) -> Conversion:
    assert change.command
    assert change.definition
    source, column, using = change.source, change.command.name, change.definition.raw_default
    start, end = source.place(change.definition.typeName), len(source.tokens)
    middle = next((place for place in source.level(start) if source.tokens[place].kind == "USING"), end)
    value = f"({source.text(middle + 1, end)})" if using else identifier(column)
    words = sorted({each.words("fields")[-1] for each in using.find("ColumnRef")}) if using else [column]
    spare = f"bgops_new_{change.id[:8]}"
    statement = shape.template(shape.read(f"UPDATE {table.sql_name} SET {spare} = {value}").runnable()[0])
    fill = Fill(identifier(table.name), {spare: value}, "", "true", words, {spare: "NULL"}, statement)
    return Conversion(table.sql_name, column, spare, source.text(start, middle), fill)


def is_referred_to_widely(survey: Survey, table: Known, column: str) -> bool:
    """Rewriting a table has PostgreSQL check every row that refers to it."""
    referrers = survey.session.value("columns.referrers", table=table.oid, column=column)
    return any(each and each.is_large for each in map(survey.by_oid, referrers))


def obstacle(survey: Survey, table: Known, conversion: Conversion) -> str | None:
    """Why the type cannot be changed online. The rehearsal finds what this cannot be sure of."""
    where, column = {"table": table.oid, "column": conversion.column}, f"{table.label}.{conversion.column}"
    cause = survey.session.value("columns.unsupported", **where)
    words = conversion.fill.words
    if "*" in words or (table.name in words and not survey.has_column(table, table.name)):
        cause = "its USING clause reads the whole row"
    if survey.would_scan(table, f"ADD bgops_probe {conversion.type} DEFAULT NULL"):
        cause = "its new type is a domain with constraints"
    if cause:
        return f"the type of {column} cannot be changed online, as {cause}"
    for row in survey.session.rows("columns.obstacles", **where):
        if not survey.may_have_dropped(row["names"]):
            return exchange.in_the_way(table.label, conversion.column, row["description"])
    return None


def filled_in_batches(
    survey: Survey, change: Change, table: Known, column: Node
) -> tuple[list[Edit], list[str]] | None:
    """For an ADD COLUMN whose default would rewrite the table: the edits that leave a plain column,
    and what follows it.

    The UPDATE among those statements fills the old rows.
    """
    source, name, constraints = change.source, identifier(column.colname), column.items("constraints")
    start = source.place(column.typeName)
    others = [*constraints, *column.items("collClause")]
    type_span = start, min(map(source.place, others), default=element_end(source, start))
    moved = [each for each in constraints if each.contype in ("CONSTR_DEFAULT", "CONSTR_NOTNULL")]
    edits: list[Edit] = [(constraint_span(source, each), "") for each in moved]
    if survey.session.value("columns.has_update_rule", table=table.oid):
        return None
    if integer := _SERIALS.get(".".join(column.typeName.words("names"))):
        bare = f"{table.name}_{column.colname}_seq"
        if len(bare.encode()) > _LONGEST_NAME or (
            survey.find((table.schema, bare)) and not survey.has_column(table, column.colname)
        ):
            return None
        sequence = identifier(table.schema, bare)
        edits.append((type_span, integer))
        after = [f"CREATE SEQUENCE {sequence} AS {integer} OWNED BY {table.sql_name}.{name}"]
        default: str | None = f"nextval({literal(sequence)}::regclass)"
    else:
        after, default, probe = [], default_of(change), f"ADD bgops_probe {source.text(*type_span)} DEFAULT"
        if (
            not default
            or not survey.would_scan(table, f"{probe} {default}")
            or survey.would_scan(table, f"{probe} NULL")
        ):
            return None
    after += [
        f"{change.prefix} ALTER {name} SET DEFAULT {default}",
        f"UPDATE {table.sql_name} SET {name} = DEFAULT WHERE {name} IS NULL",
    ]
    not_null = next((each for each in moved if each.contype == "CONSTR_NOTNULL"), None)
    if not_null and not_null.conname and survey.session.value("columns.names_not_nulls"):
        after.append(f"{change.prefix} ADD CONSTRAINT {identifier(not_null.conname)} NOT NULL {name}")
    elif not_null or integer:
        after.append(f"{change.prefix} ALTER {name} SET NOT NULL")
    return edits, after
