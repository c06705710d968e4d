"""Finds the tables that a statement reads only row by row: through a row's own key, or through foreign keys to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bgops.db.session import Row
from bgops.statement import names, tree
from bgops.statement.facts import Facts
from bgops.statement.names import Meaning
from bgops.statement.tree import QUERIES, Node


def tied_to(facts: Facts, start: Node, keys: Sequence[Row] = ()) -> set[Node]:
    """The mentions whose rows matter only as the row of `start` itself, or as its descendants through these keys."""
    pairs: defaultdict[tuple[Node, Node], set[tuple[str, str]]] = defaultdict(set)
    for own, other in _equalities(facts):
        pairs[own.item, other.item].add((own.column, other.column))
    tied = {start}
    while new := {
        mention
        for (mention, other), columns in pairs.items()
        if mention not in tied and other in tied and _is_tied(facts, mention, other, columns, keys)
    }:
        tied |= new
    return tied


def _is_tied(
    facts: Facts, mention: Node, other: Node, columns: set[tuple[str, str]], keys: Sequence[Row]
) -> bool:
    table = facts.tables[mention]
    same = {own for own, theirs in columns if own == theirs}
    is_same_table = table == facts.tables[other] == facts.table and not facts.has_heirs
    if is_same_table and any(index.unique and same >= set(index.names) for index in facts.indexes):
        return True
    return any(
        key["child"] == table.oid
        and key["parent"] in facts.reach[other]
        and {own for own, theirs in columns if theirs in key["referenced"]} >= set(key["columns"])
        for key in keys
    )


def _equalities(facts: Facts) -> Iterator[tuple[Meaning, Meaning]]:
    """Pairs of columns. Only those rows of the first one's table count in which it equals the second."""
    root = facts.shape.root
    for own, other, items in _equated(root):
        found, origin, theirs = (
            names.meanings(facts, own),
            names.origin(facts, own),
            names.origin(facts, other),
        )
        if (
            origin
            and theirs
            and found[0].item in items
            and (origin.item is found[0].item or _passes_rows_on(root))
        ):
            yield origin, theirs
    for join in root.find("JoinExpr"):
        for column in join.words("usingClause"):
            having = [
                each
                for each in names.leaves(join)
                if each in facts.tables and column in facts.tables[each].columns
            ]
            for item in set(having) & set(_restricted(join)):
                yield from ((Meaning(item, column), Meaning(each, column)) for each in having)


def _equated(root: Node) -> Iterator[tuple[Node, Node, list[Node]]]:
    """Each has the FROM items whose rows it restricts."""
    conditions = [(query.whereClause, names.from_items(query)) for query in root.find(*QUERIES)]
    conditions += [(join.quals, _restricted(join)) for join in root.find("JoinExpr")]
    for condition, items in conditions:
        for sides in filter(None, map(tree.equated_columns, tree.conjuncts(condition))):
            yield sides[0], sides[1], items
            yield sides[1], sides[0], items
    for link in root.find("SubLink"):
        select = link.subselect
        if link.subLinkType == "ANY_SUBLINK" and link.words("operName") in ([], ["="]) and _is_plain(select):
            tested = link.testexpr.items("args") if link.testexpr.tag == "RowExpr" else [link.testexpr]
            for output, value in zip(select.items("targetList"), tested, strict=False):
                if output.val.tag == "ColumnRef":
                    yield output.val, value, names.from_items(select)


def _restricted(join: Node) -> list[Node]:
    sides = {"JOIN_INNER": (join.larg, join.rarg), "JOIN_LEFT": (join.rarg,), "JOIN_RIGHT": (join.larg,)}
    return [item for side in sides.get(join.jointype, ()) for item in names.leaves(side)]


def _is_plain(query: Node) -> bool:
    """Whether no row of it depends on rows that have other values in its output columns."""
    has_distinct_on = any(each.values for each in query.items("distinctClause"))
    has_window = any(call.over for call in query.find("FuncCall", nested=False))
    return not (query.limitCount or query.limitOffset or has_distinct_on or has_window)


def _passes_rows_on(root: Node) -> bool:
    """Whether an equality on a column of a WITH query or a subquery in FROM also restricts the tables inside it."""
    ctes = [cte for cte in root.find("CommonTableExpr") if cte.ctequery.tag == "SelectStmt"]
    queries = [*(cte.ctequery for cte in ctes), *(item.subquery for item in root.find("RangeSubselect"))]
    return all(map(_is_plain, queries)) and all(len(tree.references_to(cte)) <= 1 for cte in ctes)


def is_negated(facts: Facts, mention: Node, term: Node) -> bool:
    """Whether the term asks only that the table lacks certain rows, so that deleting some cannot make it false."""
    path = [node for node in mention.ancestors() if node.is_within(term)]
    return sum(node.boolop == "NOT_EXPR" for node in path) == 1 and all(
        node.tag == "BoolExpr"
        or node.jointype == "JOIN_INNER"
        or node.subLinkType in ("EXISTS_SUBLINK", "ANY_SUBLINK")
        or (
            node.tag == "SelectStmt"
            and _is_plain(node)
            and not node.larg
            and not facts.calls(node, "aggregate")
        )
        for node in path
    )
