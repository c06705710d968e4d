"""Reads a change of type as work that can be done online."""

import re

from bgops.db.quoting import identifier
from bgops.db.routines import triggers
from bgops.ddl import exchange
from bgops.ddl.changes import Change
from bgops.ddl.fills import Fill
from bgops.ddl.spares import Conversion
from bgops.ddl.survey import Known, Survey
from bgops.statement import shape

# Such a trigger would fail on every write once its table has a spare column.
_INSERTS_WHOLE_ROW = re.compile(
    r"\binsert\b[^;]*(\bselect|\bvalues\s*\(|,)\s*(new|old)\s*\.\s*\*", re.IGNORECASE
)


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
    for trigger in triggers(survey.session, [table.oid]):
        if _INSERTS_WHOLE_ROW.search(trigger.source):
            cause = f"{trigger} inserts whole rows by position; have it name its columns"
    if cause:
        return f"the type of {column} cannot be changed online, as {cause}"
    tables = [table.real_name] if table.oid else []
    for row in survey.session.rows("columns.obstacles", tables=tables, columns=[conversion.column]):
        if not survey.may_have_dropped(row["names"]):
            return exchange.in_the_way(row)
    return None
