"""Finds the terms of a DELETE's filter that can be tested again in a batch, although the filter is read once.

A term qualifies if only the application, and not the operation's own deletes, can have made it false for a row.
"""

from collections.abc import Collection, Sequence

from bgops.analysis.analysis import Analysis
from bgops.db.session import Row
from bgops.statement import joins, names, tree
from bgops.statement.source import Clauses
from bgops.statement.tree import Node


def conditions(
    analysis: Analysis, updated: Collection[int], unsteady: Collection[str], keys: Sequence[Row] = ()
) -> list[str]:
    """Those that read other rows. With `keys`, they hold only until a row's descendants through those keys begin to go.

    The operation updates rows of the tables in `updated`, and the `unsteady` columns of the walked table.
    """
    facts, scope = analysis.facts, analysis.facts.shape.scope
    tied = joins.tied_to(facts, facts.walked, keys)

    def is_steady(node: Node) -> bool:
        read = {reference.words("fields")[-1] for reference in node.find("ColumnRef")}
        called = {call.words("funcname")[-1] for call in node.find("FuncCall")}
        return not (
            facts.calls(node, "volatile")
            or called & analysis.once.functions
            or read & {*unsteady, *names.SYSTEM_COLUMNS}
            or any(node.find("RangeTableSample"))
            or any(select.limitCount or select.limitOffset for select in node.find("SelectStmt"))
        ) and all(_holds(analysis, each, node, tied, updated) for each in node.find("RangeVar"))

    terms, found = analysis.terms, []
    joining = [term for term in terms if not names.stands_alone(facts, term, facts.walked)]
    for term, text in terms.items():
        if term not in joining and any(term.find("RangeVar")) and is_steady(term):
            found.append(text)
    if (sources := tree.sources(scope)) and all(map(is_steady, [*sources, *joining])):
        source, clauses = facts.shape.source, Clauses.of(facts.shape.source, scope)
        where = " AND ".join(["true", *(terms[term] for term in joining)])
        found.append(f"EXISTS (SELECT FROM {source.text(clauses.sources + 1, clauses.where)} WHERE {where})")
    return found


def _holds(
    analysis: Analysis, mention: Node, term: Node, tied: Collection[Node], updated: Collection[int]
) -> bool:
    facts = analysis.facts
    if mention not in facts.tables or facts.tables[mention].kind == "v":
        return False  # It names a WITH query or a view, which can hide anything.
    reach = facts.reach[mention]
    if reach & analysis.once.tables:
        return False
    if not reach & analysis.written or mention in tied:
        return True
    # A column that is set to NULL can satisfy a test for that, and makes NOT IN unknown.
    is_plain_exists = all(link.subLinkType == "EXISTS_SUBLINK" for link in term.find("SubLink")) and not any(
        term.find("NullTest", "CoalesceExpr", "BooleanTest", "CaseExpr")
    )
    return joins.is_negated(facts, mention, term) and (is_plain_exists or reach.isdisjoint(updated))
