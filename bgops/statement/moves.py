"""Joins a copy and the DELETE that follows it. By themselves, they would lose rows that begin to match in between."""

from bgops.db.quoting import identifier
from bgops.statement import copies, shape, spans, tree


def as_one(copy: str, delete: str) -> str | None:
    """A row-by-row copy and a DELETE with the same table and filter, as one statement that moves the rows."""
    first, second = shape.read(copy), shape.read(delete)
    insert, select, write = first.root, first.root.selectStmt, second.root
    if insert.tag != "InsertStmt" or write.tag != "DeleteStmt" or first.marker or second.has_placeholder:
        return None
    if (
        not select
        or len(select.items("fromClause")) != 1
        or any(select.items(clause) for clause in (*tree.COMBINING, "sortClause"))
    ):
        return None
    (table,) = select.fromClause
    if (
        insert.withClause
        or write.withClause
        or write.usingClause
        or write.returningClause
        or table.tag != "RangeVar"
    ):
        return None
    terms = [
        [term.canonical() for term in each] for each in (tree.conjuncts(select.whereClause), second.filter)
    ]
    if terms[0] != terms[1] or table.canonical() != write.relation.canonical():
        return None
    source = first.source
    start, stop = copies.select_span(source, insert)
    if source.tokens[start].kind != "SELECT":
        return None
    keyword = spans.from_keyword(source, table)
    reading = source.edited(
        [((keyword, stop), f"FROM bgops_moved AS {identifier(tree.visible_name(table))}")]
    )
    return f"WITH bgops_moved AS ({shape.scanned(delete).trimmed()} RETURNING *) {reading}"
