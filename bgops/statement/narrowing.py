"""What a filter says about the key: where the walk can start and stop, and which columns cannot be NULL."""

from collections.abc import Sequence
from contextlib import suppress

from bgops.errors import InvalidStatement
from bgops.statement import tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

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
    texts = _texts(facts) if bounding else {}

    def written(chosen: list[Node]) -> list[str]:
        return [f"({texts[term.canonical()]})" for term in chosen if term.canonical() in texts]

    return written(bounding), written(listing)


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


def _texts(facts: Facts) -> dict[str, str]:
    """Maps each term's canonical form to its text. A piece of text that was cut wrongly matches no term."""
    texts = {}
    for text in facts.shape.term_texts():
        with suppress(InvalidStatement):
            texts[tree.parse(f"SELECT WHERE ({text})")[0].whereClause.canonical()] = text
    return texts
