"""Turns a statement's filter into a count of the rows that it still matches."""

from bgops.statement import tree
from bgops.statement.facts import Facts
from bgops.statement.flow import Flow
from bgops.statement.shape import MARKER, split
from bgops.statement.source import Clauses, cte_end


def counting(facts: Facts, flow: Flow) -> tuple[str, str] | None:
    """The query's text before and after the range; None where a changed row would match all the same."""
    shape = facts.shape
    write, source = shape.scope, shape.source
    if write.relation is not facts.walked:
        return None
    if write.tag == "UpdateStmt":
        read = {tree.column_of(column, facts.walked) for term in shape.filter for column in term.find("ColumnRef")}
        if not read & tree.assigned(write):
            return None
    clauses = Clauses.of(source, write)
    condition = "true".join(split(source.text(clauses.where + 1, clauses.returning)))
    if tree.sources(write):
        condition = f"EXISTS (SELECT FROM {source.text(clauses.sources + 1, clauses.where)} WHERE {condition})"
    text = f"SELECT count(*) FROM {source.text(clauses.target, clauses.target_end)} WHERE {MARKER} AND ({condition})"
    for query in dict.fromkeys((write, shape.root)):
        reading = [cte for cte in tree.ctes(query) if not flow.fed(cte.ctequery)]
        if reading:
            texts = ", ".join(source.text(source.place(cte), cte_end(source, cte)) for cte in reading)
            text = f"WITH {'RECURSIVE ' if query.withClause.recursive else ''}{texts} SELECT * FROM ({text}) counted"
    return split(text)
