"""Finds filters that look as if they chose rows, but let every row through."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from bgops.statement import names, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def misplaced_columns(facts: Facts, write: Node) -> Iterator[str]:
    """Finds `id IN (SELECT id FROM b)` where b has no such column, so that each row is compared with itself."""
    for link in write.whereClause.find("SubLink", nested=False) if write.whereClause else ():
        if link.subLinkType not in ("ANY_SUBLINK", "EXPR_SUBLINK") or not tree.sources(link.subselect):
            continue
        outputs = [output.val for output in link.subselect.items("targetList")]
        tested = link.testexpr or next(
            (each for each in link.parent.children() if each.tag == "ColumnRef"), None
        )
        compared = (tested.items("args") if tested.tag == "RowExpr" else [tested]) if tested else []
        own = [_target_column(facts, write, each) for each in outputs]
        if own and all(own) and own == [_target_column(facts, write, each) for each in compared]:
            inner = ", ".join(
                names.item_name(item) or "its source" for item in names.from_items(link.subselect)
            )
            effect = "every row matches itself"
            clauses = [*link.subselect.items("whereClause"), *tree.sources(link.subselect)]
            if any(names.columns_read(facts, clause, write.relation) for clause in clauses):
                effect = "it is compared with itself, and only the subquery's filter counts, as with EXISTS"
            yield (
                f"in the subquery, {own[0]} means the column of {facts.tables[write.relation].label} and not one "
                f"of {inner}, so {effect}"
            )


def always_true_terms(terms: list[Node]) -> list[Node]:
    """Those such as `a = 5 OR 1 = 1`. A plain `true` or `1 = 1` is taken to be deliberate."""
    return [term for term in terms if any(term.find("ColumnRef")) and _is_always_true(term)]


def ignores_target(facts: Facts, write: Node, terms: list[Node]) -> bool:
    """Whether the filter reads columns, and yet says nothing about the row that is written."""
    reading = [term for term in terms if any(term.find("ColumnRef"))]
    deciding = [term for term in terms if not _is_always_true(term)]
    chooses = any(
        names.columns_read(facts, term, write.relation) or facts.calls(term, "volatile") for term in deciding
    )
    return bool(reading) and not chooses


def _target_column(facts: Facts, write: Node, expression: Node) -> str | None:
    found = names.meanings(facts, expression) if expression.tag == "ColumnRef" else []
    is_own = len(found) == 1 and found[0].item is write.relation and found[0].is_certain
    return found[0].column if is_own else None


def _is_always_true(term: Node) -> bool:
    if term.tag == "BoolExpr":
        if term.boolop == "NOT_EXPR":
            return _constant(term.args[0]) is False
        return (any if term.boolop == "OR_EXPR" else all)(map(_is_always_true, term.args))
    if term.tag == "A_Expr" and term.kind == "AEXPR_OP" and term.lexpr:
        sign, left, right = term.words("name")[-1], _constant(term.lexpr), _constant(term.rexpr)
        if term.lexpr.tag == "ColumnRef":
            return bool(sign == "=" and term.lexpr.canonical() == term.rexpr.canonical())
        is_comparable = left is not None and type(left) is type(right) and sign in _COMPARISONS
        return is_comparable and bool(_COMPARISONS[sign](left, right))
    return _constant(term) is True


def _constant(node: Node) -> bool | int | str | None:
    if node.tag != "A_Const":
        return None
    if node.boolval:
        return bool(node.boolval.boolval)
    if node.ival:
        return int(node.ival.ival or 0)
    return str(node.sval.sval or "") if node.sval else None
