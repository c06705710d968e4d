"""A statement's text as tokens. bgops cuts and splices the user's own text, and never reprints a tree."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

from postgast import pg_query_pb2

from bgops.errors import InvalidStatement
from bgops.statement.tree import COMMENTS, TOO_DEEP, Node, ctes, scan

LARGEST = 1024 * 1024

OPEN, CLOSE = "ASCII_40", "ASCII_41"
_OPENERS = (OPEN, "ASCII_91")
_CLOSERS = (CLOSE, "ASCII_93")
_DOT, _COMMA, _COLON, _SEMICOLON = "ASCII_46", "ASCII_44", "ASCII_58", "ASCII_59"
_QUERY_OPENERS = ("SELECT", "WITH", "VALUES", "TABLE")
_CHAINING = ("UNION", "INTERSECT", "EXCEPT", "JOIN", "BETWEEN")
_NAMES = {number: name for name, number in pg_query_pb2.Token.items()}

# The parser recurses in C with no check, and a chain of 40,000 operators overflows its stack.
_LONGEST_CHAIN = 2500

Span: TypeAlias = tuple[int, int]  # the place of its first token, and the place after its last
Edit: TypeAlias = tuple[Span, str]


@dataclass(frozen=True, slots=True)
class Token:
    kind: str
    start: int
    end: int
    depth: int


class Source:
    """Positions are bytes of UTF-8, as in the parse tree. A place is an index into `tokens`."""

    def __init__(self, text: str) -> None:
        self.data = text.encode()
        self.tokens: list[Token] = []
        depth = 0
        for token in scan(text):
            if token.token in COMMENTS:
                continue
            kind = _NAMES.get(token.token, "")
            if token.keyword_kind and self.tokens and self.tokens[-1].kind == _DOT:
                kind = "IDENT"
            depth -= kind in _CLOSERS
            self.tokens.append(Token(kind, token.start, token.end, depth))
            depth += kind in _OPENERS

    def require_shallow(self) -> None:
        """Refuses text that may nest deeply enough to crash the parser, judging by its tokens alone."""
        levels = [[0, 0]]  # for each open bracket: tokens in this term, and links that outlast a term
        length = 0
        for token in self.tokens:
            level = levels[-1]
            if token.kind in (_COMMA, "AND", "OR", "WHEN"):
                length -= level[0]
                level[0] = 0
            elif token.kind in (*_CLOSERS, "END_P") and len(levels) > 1:
                length -= sum(levels.pop())
            else:
                level[token.kind in _CHAINING] += 1
                length += 1
                if token.kind in (*_OPENERS, "CASE"):
                    levels.append([0, 0])
            if length > _LONGEST_CHAIN:
                raise InvalidStatement(TOO_DEEP)

    def placeholders(self, name: str = "batch") -> Iterator[int]:
        """The place of each `:name`. In square brackets the same letters are an array slice."""
        brackets = 0
        for place, (token, following) in enumerate(pairwise(self.tokens)):
            brackets += (token.kind == "ASCII_91") - (token.kind == "ASCII_93")
            word = self.data[token.start : following.end] if token.kind == _COLON else b""
            if word.lower() == f":{name}".encode() and not brackets:
                yield place

    @property
    def has_backslash_in_plain_string(self) -> bool:
        strings = (self.data[token.start : token.end] for token in self.tokens if token.kind == "SCONST")
        return any(string.startswith(b"'") and b"\\" in string for string in strings)

    def place(self, node: Node) -> int:
        return bisect_left(self.tokens, node.location or 0, key=lambda token: token.start)

    def edited(self, edits: Sequence[Edit], start: int = 0, stop: int | None = None) -> str:
        """The text with some spans replaced. An edit that lies inside another is left out."""
        pieces = []
        for (first, last), text in sorted(edits, key=lambda edit: (edit[0][0], -edit[0][1])):
            if first >= start:
                pieces += [self.text(start, first), text]
                start = last
        return " ".join(filter(None, [*pieces, self.text(start, len(self.tokens) if stop is None else stop)]))

    def text(self, start: int, stop: int) -> str:
        """The tokens from `start` up to `stop`, with no comment before or after."""
        return (
            self.data[self.tokens[start].start : self.tokens[stop - 1].end].decode() if start < stop else ""
        )

    def level(self, start: int) -> Iterator[int]:
        """The places at the depth of `start`, up to the end of its brackets or statement."""
        depth = self.tokens[start].depth
        for place in range(start, len(self.tokens)):
            token = self.tokens[place]
            if token.depth < depth or token.kind == _SEMICOLON:
                return
            if token.depth == depth:
                yield place

    def end(self, start: int) -> int:
        return max(self.level(start)) + 1

    def closing(self, opening: int) -> int:
        return next(place for place in self.level(opening) if place > opening)

    @property
    def is_one_statement(self) -> bool:
        kinds = [token.kind for token in self.tokens]
        return kinds[0] != _SEMICOLON and set(kinds[self.end(0) :]) <= {_SEMICOLON}

    def trimmed(self) -> str:
        """Returns the first statement, without the comments and semicolons around it."""
        start = next(n for n, token in enumerate(self.tokens) if token.kind != _SEMICOLON)
        return self.text(start, self.end(start))

    def terms(self, start: int, stop: int, joined_by: str) -> Iterator[Span]:
        """The spans of what seem to be a condition's ANDed or ORed terms. The caller checks them against the tree."""
        pending = [(start, stop)]
        while pending:
            start, stop = first, last = pending.pop()
            while self.tokens[first].kind == OPEN and self.closing(first) == last - 1:
                first, last = first + 1, last - 1
            words = {} if self.tokens[first].kind in _QUERY_OPENERS else self._connectives(first, last)
            cuts = [place for place, word in words.items() if word == joined_by]
            if not cuts or (joined_by == "AND" and len(cuts) < len(words)):
                yield start, stop
            else:
                pending += reversed(
                    list(zip([first, *(cut + 1 for cut in cuts)], [*cuts, last], strict=True))
                )

    def _connectives(self, start: int, stop: int) -> dict[int, str]:
        found = {}
        cases = betweens = 0
        for place in self.level(start):
            if place >= stop:
                break
            kind = self.tokens[place].kind
            cases += (kind == "CASE") - (kind == "END_P")
            betweens += kind == "BETWEEN" and not cases
            if kind == "AND" and betweens and not cases:
                betweens -= 1
            elif kind in ("AND", "OR") and not cases:
                found[place] = kind
        return found


@dataclass(frozen=True)
class Clauses:
    """Where each clause of an UPDATE or DELETE begins. A missing clause has the place of the next one."""

    target: int
    target_end: int
    sources: int
    where: int
    returning: int
    end: int

    @classmethod
    def of(cls, source: Source, write: Node) -> "Clauses":
        tokens = source.tokens
        target = source.place(write.relation)
        target -= tokens[target - 1].kind == OPEN
        target -= tokens[target - 1].kind == "ONLY"
        places = list(source.level(target))

        def first(kind: str, default: int, after: int = target) -> int:
            found = (n for n in places if after < n < default and tokens[n].kind == kind)
            return next((n for n in found if tokens[n - 1].kind != "DISTINCT"), default)

        end = places[-1] + 1
        returning = first("RETURNING", end)
        where = first("WHERE", returning)
        if write.tag == "DeleteStmt":
            sources = first("USING", where)
            return cls(target, sources, sources, where, returning, end)
        sources = first("FROM", where)
        return cls(target, first("SET", sources), sources, where, returning, end)


def cte_end(source: Source, cte: Node) -> int:
    """The place after a WITH query's closing bracket, and after any SEARCH or CYCLE clause."""
    places = source.level(source.place(cte))
    keyword = next(n for n in places if source.tokens[n].kind == "AS")
    body = next(n for n in places if n > keyword and source.tokens[n].kind == OPEN)
    end = source.closing(body) + 1
    if clause := cte.cycle_clause or cte.search_clause:
        last_word = "USING" if cte.cycle_clause else "SET"
        end = next(n for n in source.level(source.place(clause)) if source.tokens[n].kind == last_word) + 2
    return end


def with_prefix(source: Source, root: Node) -> tuple[str, int]:
    """A statement's WITH clause, which may be empty, and the place after it."""
    end = cte_end(source, ctes(root)[-1]) if ctes(root) else 0
    return source.text(0, end), end
