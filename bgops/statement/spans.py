"""Finds the tokens that a node of the parse tree was made from. The parser records only where some nodes begin."""

from bgops.errors import InvalidStatement
from bgops.statement import tree
from bgops.statement.source import CLOSE, OPEN, Clauses, Source, Span
from bgops.statement.tree import Node

_AFTER_WHERE = ("GROUP_P", "HAVING", "WINDOW", "ORDER", "LIMIT", "OFFSET", "FETCH", "FOR", "RETURNING")


def of_column(source: Source, reference: Node) -> Span:
    start = source.place(reference)
    return start, start + 2 * len(reference.items("fields")) - 1


def of_subquery(source: Source, link: Node) -> Span:
    """A SubLink, which for `x IN (...)` and `x = ANY (...)` includes the x."""
    start = source.place(link)
    opening = next(place for place in source.level(start) if source.tokens[place].kind == OPEN)
    stop = source.closing(opening) + 1
    if link.testexpr:
        depth, start = source.tokens[start].depth, first_place(source, link.testexpr)
        while source.tokens[start].depth > depth:
            start -= 1
    return start, stop


def of_part(source: Source, node: Node) -> Span:
    """A column, a subquery, a CASE, or a call such as `f(...)` or `COALESCE(...)`."""
    if node.tag in ("ColumnRef", "SubLink"):
        return (of_column if node.tag == "ColumnRef" else of_subquery)(source, node)
    start = source.place(node)
    opener, closer = ("CASE", "END_P") if node.tag == "CaseExpr" else (OPEN, CLOSE)
    unclosed = 0
    for place in source.level(start):
        kind = source.tokens[place].kind
        unclosed += (kind == opener) - (kind == closer)
        if kind == closer and not unclosed:
            break
    return start, place + 1


def first_place(source: Source, node: Node) -> int:
    pending, first = [node], len(source.tokens)
    while pending:
        node = pending.pop()
        pending += node.children()
        if (node.location or 0) > 0:
            first = min(first, source.place(node))
    return first


def of_terms(source: Source, condition: Node, span: Span, joined_by: str = "AND") -> dict[Node, Span]:
    """The terms that are ANDed, or ORed, at the top of a condition."""
    terms = tree.conjuncts(condition, joined_by)
    found = list(source.terms(*span, joined_by))
    if len(found) != len(terms) or not all(
        start <= first_place(source, term) < stop for term, (start, stop) in zip(terms, found, strict=True)
    ):
        raise InvalidStatement(
            "bgops cannot tell the filter's conditions apart; put each of them in brackets"
        )
    return dict(zip(terms, found, strict=True))


def of_where(source: Source, inside: int) -> Span:
    """The condition of the WHERE that a place is in."""
    tokens, start = source.tokens, inside
    depth = tokens[start].depth
    while tokens[start].kind != "WHERE" or tokens[start].depth > depth:
        start -= 1
        depth = min(depth, tokens[start].depth)
    return start + 1, end_of_where(source, start)


def end_of_where(source: Source, start: int) -> int:
    """Where the clauses that follow a WHERE begin. `start` is an earlier place in the same query."""
    tokens = source.tokens
    for place in source.level(start):
        kind, before = tokens[place].kind, tokens[place - 1].kind
        if (kind in _AFTER_WHERE and before not in ("WITHIN", "COLLATION", "AS")) or is_on_conflict(
            source, place
        ):
            return place
    return source.end(start)


def is_on_conflict(source: Source, place: int) -> bool:
    return [token.kind for token in source.tokens[place : place + 2]] == ["ON", "CONFLICT"]


def of_locking_clauses(source: Source) -> list[Span]:
    """Each `FOR UPDATE`, `FOR SHARE` and the like, with its options."""
    tokens = source.tokens
    found: list[Span] = []
    for start, token in enumerate(tokens[:-1]):
        is_locking = token.kind == "FOR" and tokens[start + 1].kind in ("UPDATE", "SHARE", "NO", "KEY")
        if is_locking and not (found and start < found[-1][1]):
            followers = ("LIMIT", "OFFSET", "FETCH", "RETURNING", "ON")
            ends = (place for place in source.level(start) if tokens[place].kind in followers)
            found.append((start, next(ends, source.end(start))))
    return found


def of_assigned_value(source: Source, update: Node, target: Node) -> Span:
    """What follows `column =` in an UPDATE."""
    start, end = source.place(target) + 2, Clauses.of(source, update).sources
    commas = (
        place for place in source.level(start) if place < end and source.tokens[place].kind == "ASCII_44"
    )
    return start, next(commas, end)


def from_keyword(source: Source, table: Node) -> int:
    return max(place for place in range(source.place(table)) if source.tokens[place].kind == "FROM")
