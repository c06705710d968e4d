"""What a filter says about the key: where the walk can start and stop, and which columns cannot be NULL."""

from collections.abc import Collection, Sequence

from bgops.statement import spans, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

_MOST_ALTERNATIVES = 20
_ORDERING = ("=", "<", "<=", ">", ">=")
_BOUNDING = ("AEXPR_OP", "AEXPR_OP_ANY", "AEXPR_IN", "AEXPR_BETWEEN", "AEXPR_BETWEEN_SYM")
_STRICT = (*_BOUNDING, "AEXPR_LIKE", "AEXPR_ILIKE", "AEXPR_NOT_BETWEEN", "AEXPR_NOT_BETWEEN_SYM")


def not_null(condition: Node | None, table: Node) -> set[str]:
    """The table's columns that are not NULL in any row that passes."""
    if condition is None:
        return set()
    tested = []
    if condition.tag == "BoolExpr":
        if condition.boolop != "NOT_EXPR":
            parts = [not_null(part, table) for part in condition.args]
            return set.union(*parts) if condition.boolop == "AND_EXPR" else set.intersection(*parts)
        if condition.args[0].nulltesttype == "IS_NULL":
            tested = [condition.args[0].arg]
    elif condition.nulltesttype == "IS_NOT_NULL":
        tested = [condition.arg]
    elif condition.tag == "SubLink" and condition.subLinkType == "ANY_SUBLINK" and not condition.operName:
        tested = [condition.testexpr]
    elif condition.tag == "A_Expr" and condition.kind in _STRICT:
        is_comparison = "_OP" not in condition.kind or _operator(condition) in (*_ORDERING, "<>")
        tested = [condition.lexpr, condition.rexpr] if is_comparison else []
    return {name for expression in tested if (name := tree.column_of(expression, table))}


def terms(facts: Facts, key: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the text of the terms that bound the walk, and of those that list the first column's values."""
    bounding: list[Node] = []
    listing: list[Node] = []
    for place, column in enumerate(key):
        found = [term for term in facts.shape.filter if _bounded_column(facts, term) == column]
        bounding += found
        if place == 0:
            listing = [term for term in found if _lists_constants(term)]
        if not any(term.kind == "AEXPR_OP" and _operator(term) == "=" for term in found) and not (
            place == 0 and any(len(term.rexpr.items("items")) == 1 for term in listing)
        ):
            break
    return _texts(facts, bounding), _texts(facts, listing)


def pruning_terms(facts: Facts, partition_columns: Collection[str]) -> list[str]:
    """The terms that rule out partitions."""
    return _texts(
        facts, [term for term in facts.shape.filter if _bounded_column(facts, term) in partition_columns]
    )


def alternatives(facts: Facts, column: str) -> list[list[str]]:
    """If each side of an OR bounds the column, the terms that do so on each side."""
    source = facts.shape.source
    for term in facts.shape.filter:
        arms = tree.conjuncts(term, "OR")
        is_bounded = [
            any(_bounded_column(facts, each) == column for each in tree.conjuncts(arm)) for arm in arms
        ]
        if 1 < len(arms) <= _MOST_ALTERNATIVES and all(is_bounded):
            return [
                [
                    f"({source.text(*span)})"
                    for each, span in spans.of_terms(source, arm, arm_span).items()
                    if _bounded_column(facts, each) == column
                ]
                for arm, arm_span in spans.of_terms(source, term, facts.shape.terms[term], "OR").items()
            ]
    return []


def _operator(term: Node) -> str:
    return ".".join(term.words("name"))


def _bounded_column(facts: Facts, term: Node) -> str | None:
    """The column that a term compares with something whose value is the same for every row."""
    if term.tag != "A_Expr" or term.kind not in _BOUNDING or not term.lexpr:
        return None
    if "BETWEEN" not in term.kind and _operator(term) not in _ORDERING:
        return None
    sides = [(term.lexpr, term.rexpr), *([(term.rexpr, term.lexpr)] if term.kind == "AEXPR_OP" else [])]
    for column, value in sides:
        if not any(value.find("ColumnRef", "SubLink")) and not facts.calls(value, "volatile"):
            return tree.column_of(column, facts.walked)
    return None


def _lists_constants(term: Node) -> bool:
    is_list = term.kind in ("AEXPR_IN", "AEXPR_OP_ANY") and _operator(term) == "="
    return is_list and not any(term.rexpr.find("FuncCall", "SQLValueFunction", "A_Expr"))


def _texts(facts: Facts, chosen: list[Node]) -> list[str]:
    return [f"({facts.shape.source.text(*facts.shape.terms[term])})" for term in chosen]
