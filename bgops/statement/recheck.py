"""Turns a statement's filter into a query for the rows that it matches."""

from bgops.db.template import Template
from bgops.errors import InvalidStatement
from bgops.statement import names, tree
from bgops.statement import shape as shapes
from bgops.statement.facts import Facts
from bgops.statement.flow import Flow
from bgops.statement.shape import MARKER
from bgops.statement.source import Clauses, cte_end
from bgops.statement.tree import Node


def matching(facts: Facts, flow: Flow) -> Template | None:
    """The query, for an UPDATE or DELETE of the walked table."""
    return shapes.template(selecting(facts, flow, "")) if facts.shape.scope.relation is facts.walked else None


def selecting(facts: Facts, flow: Flow, outputs: str) -> str:
    write, source = facts.shape.scope, facts.shape.source
    clauses = Clauses.of(source, write)
    condition = shapes.unmarked(source.text(clauses.where + 1, clauses.returning))
    if tree.sources(write):
        condition = (
            f"EXISTS (SELECT FROM {source.text(clauses.sources + 1, clauses.where)} WHERE {condition})"
        )
    target = source.text(clauses.target, clauses.target_end)
    select = f"SELECT {outputs}".strip()
    return with_reading_ctes(facts, flow, f"{select} FROM {target} WHERE {MARKER} AND ({condition})")


def without_partner(facts: Facts, flow: Flow) -> Template | None:
    """For an UPDATE that fills NULLs through a join: a query for the rows that are still NULL,
    as they join to nothing."""
    write, source = facts.shape.scope, facts.shape.source
    if write.tag != "UpdateStmt" or write.relation is not facts.walked or not tree.sources(write):
        return None
    own, joining, fills_nulls = list[str](), ["true"], False
    for term, span in facts.shape.terms.items():
        items = {
            each.item for reference in term.find("ColumnRef") for each in names.meanings(facts, reference)
        }
        if names.stands_alone(facts, term, facts.walked):
            own.append(f"({shapes.unmarked(source.text(*span))})")
            fills_nulls |= term.nulltesttype == "IS_NULL" and tree.column_of(
                term.arg, facts.walked
            ) in tree.assigned(write)
        elif len(items) > 1:
            joining.append(f"({source.text(*span)})")
    if not fills_nulls:
        return None
    clauses = Clauses.of(source, write)
    partners = f"SELECT FROM {source.text(clauses.sources + 1, clauses.where)} WHERE {' AND '.join(joining)}"
    condition = " AND ".join([MARKER, *own, f"NOT EXISTS ({partners})"])
    select = f"SELECT FROM {source.text(clauses.target, clauses.target_end)} WHERE {condition}"
    return shapes.template(with_reading_ctes(facts, flow, select))


def with_reading_ctes(facts: Facts, flow: Flow, select: str) -> str:
    """Puts a query under those of the statement's WITH queries that do not depend on the rows that it writes."""
    source = facts.shape.source
    for query in dict.fromkeys((facts.shape.scope, facts.shape.root)):
        if reading := [cte for cte in tree.ctes(query) if not flow.fed(cte.ctequery)]:
            texts = ", ".join(source.text(source.place(cte), cte_end(source, cte)) for cte in reading)
            recursive = "RECURSIVE " if query.withClause.recursive else ""
            select = f"WITH {recursive}{texts} SELECT * FROM ({select}) matching"
    return select


def stops_matching(facts: Facts) -> bool:
    """Whether the statement can take a row out of its own filter."""
    write = facts.shape.scope
    read = {
        tree.column_of(column, facts.walked)
        for term in facts.shape.filter
        for column in term.find("ColumnRef")
    }
    return write.tag == "DeleteStmt" or bool(read & tree.assigned(write))


def condition(text: str, what: str) -> str:
    """Checks that a user's condition is one expression that cannot escape brackets, and brackets it."""
    source = shapes.checked(text)
    if not source.tokens:
        raise InvalidStatement(f"{what} is empty; give a condition, such as total_cents IS NULL")
    start = int(source.tokens[0].kind == "WHERE" and len(source.tokens) > 1)
    if any(token.depth < 0 for token in source.tokens) or not source.is_one_statement:
        raise InvalidStatement(f"{what} must be one condition, with its brackets balanced")
    bracketed = f"({source.text(start, source.end(0))})"
    tree.parse(f"SELECT WHERE {bracketed}")
    return bracketed


def tables_required(query: Template) -> list[str]:
    """The tables in which a row must exist for the filter to match."""
    (root,) = tree.parse(query.fill())
    required = (
        table
        for table in tree.tables(root)
        if any(node.tag in ("SubLink", "CommonTableExpr") for node in table.ancestors())
        and not any(_holds_without_rows(node) for node in table.ancestors())
    )
    return list(dict.fromkeys(table.relname for table in required))


def _holds_without_rows(node: Node) -> bool:
    """NOT can be true of an empty table, and so can the comparison of a column with a count."""
    if node.tag == "A_Expr" and any(
        side.tag == "ColumnRef" for side in node.items("lexpr") + node.items("rexpr")
    ):
        return any(call.words("funcname")[-1] == "count" for call in node.find("FuncCall"))
    return bool(node.boolop == "NOT_EXPR")
