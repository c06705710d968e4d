"""Finds `:scope(column, expression)` in a reconciler's query."""

from dataclasses import dataclass

from bgops.errors import InvalidStatement
from bgops.statement import shape, tree
from bgops.statement.source import OPEN, Source


@dataclass(frozen=True)
class Scoped:
    column: str
    expression: str


def split(text: str) -> list[str | Scoped]:
    """The query as plain text and the uses of `:scope` between it. It must be one SELECT."""
    source = shape.checked(text)
    if not source.tokens or not source.is_one_statement:
        raise InvalidStatement("expected must be one SELECT")
    pieces: list[str | Scoped] = []
    start = 0
    for place in source.placeholders("scope"):
        if place < start:
            raise InvalidStatement(":scope cannot appear inside another :scope")
        scoped, end = _call(source, place + 2)
        pieces += [source.text(start, place), scoped]
        start = end
    pieces.append(source.text(start, source.end(0)))
    (root,) = tree.parse(" ".join(p if isinstance(p, str) else f"(({p.expression}) IS NULL)" for p in pieces))
    if root.tag != "SelectStmt" or root.intoClause or any(root.find(*tree.WRITES)):
        raise InvalidStatement("expected must be a SELECT that writes nothing")
    return pieces


def _call(source: Source, opening: int) -> tuple[Scoped, int]:
    kinds = [token.kind for token in source.tokens[opening : opening + 4]]
    closing = next((place for place in source.level(opening) if place > opening), None) if kinds else None
    if kinds[:1] != [OPEN] or kinds[2:3] != ["ASCII_44"] or closing is None or closing <= opening + 3:
        raise InvalidStatement("write :scope(key_column, expression), as in :scope(user_id, m.user_id)")
    return Scoped(source.text(opening + 1, opening + 2), source.text(opening + 3, closing)), closing + 1
