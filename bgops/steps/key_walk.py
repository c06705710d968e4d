"""Finds ranges by walking the key's index, so that neither gaps nor rare matches make a batch long."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from bgops.db.catalog import Table, estimated_rows, indexes, unique_key
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, FromItem, Key, KeyColumn, Range
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.db.settings import INDEX_ORDER
from bgops.db.values import EXACT_TEXT, as_texts
from bgops.errors import DatabaseError

# Equal values of these types always have equal text. Not so 1.0 and 1.00, or 'a' and 'A' in citext.
_ONE_SPELLING = ("int8", "uuid", "date", "timestamp")
_MANY_PARTITIONS = 16
_SAMPLED_PAGES, _MOST_ROWS_IN_A_PAGE = 50, 291
_LONG_TERMS = 5000


# What `next_chunk` and `conditions` need, on top of the statement's own settings.
WALKING = {**EXACT_TEXT, **INDEX_ORDER}


def after_walking(settings: Mapping[str, object]) -> str:
    """SQL that undoes WALKING, and the row security that staged rows are read under."""
    return set_local({name: settings.get(name) for name in (*WALKING, "row_security")})


@dataclass(kw_only=True)
class KeyWalker(FromItem):
    """A table as the statement names it, and the key along which it is walked."""

    columns: Sequence[KeyColumn]
    index: str
    unique: bool
    bounding: Sequence[str] = ()  # terms of the filter that fix where the walk starts and ends
    skipping: Sequence[str] = ()  # terms of the filter that let it jump over the keys between listed values
    alternatives: Sequence[Sequence[str]] = ()  # for each side of an OR in the filter, its bounding terms

    # How far ahead in the key's first column a chunk's end is looked for at first. With 0, there is no limit.
    _reach: int = field(init=False, default=0, compare=False)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def order(self, *, backward: bool = False) -> str:
        return ", ".join(column.order(self.qualifier, backward=backward) for column in self.columns)

    def expect_partitions(self, count: int) -> None:
        first = self.columns[0]
        if count > _MANY_PARTITIONS and first.type == "int8" and first.default_order:
            self._reach = 1

    def example(self, session: Session, span: Range, rows: int) -> tuple[list[str], Range]:
        """The conditions and the range of a first batch, before the operation exists."""
        with session.rolled_back():
            session.run(set_local(WALKING))
            first = self.next_chunk(session, span, rows).span
            return self.conditions(session, first), first

    def conditions(self, session: Session, span: Range) -> list[str]:
        """Pieces of SQL that between them select the range, in order and with no overlap."""
        shared = 0
        for column, low, high in zip(self.columns[:-1], span.low, span.high, strict=False):
            if low != high and (
                column.type in _ONE_SPELLING
                or not session.run(f"SELECT {column.same(low, high)} AS same").rows[0]["same"]
            ):
                break
            shared += 1
        return _conditions(self.columns, self.qualifier, span, shared)

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        """The first `rows` rows of the range, and all that tie with the last."""
        if not self._reach:
            return self._first_rows(session, span, rows)
        # A query locks every partition that its bounds leave, so a short range is tried before a longer one.
        start = int(span.low[0])
        while True:
            end = start + self._reach
            near = replace(span, high=(str(end), *span.high[1:])) if end < int(span.high[0]) else span
            chunk = self._first_rows(session, near, rows)
            if near is span or not chunk.is_last:
                self._reach = 2 * abs(int(chunk.span.high[0]) - start) + 1
                return chunk
            self._reach *= 4

    def _first_rows(self, session: Session, span: Range, rows: int) -> Chunk:
        passed = 0
        for condition in self.conditions(session, span):
            found = self._keys([condition, *self.skipping], offset=max(rows - passed, 1) - 1)
            if end := session.run(f"SELECT {self._text('found')} AS key FROM ({found}) found").rows:
                part = Range(span.low, tuple(end[0]["key"]), span.includes_low)
                if not self.unique:
                    rows = sum(self._count(session, piece) for piece in self.conditions(session, part))
                return Chunk(part, rows, is_last=part.high == span.high)
            passed += self._count(session, condition)
        return Chunk(span, passed, is_last=True)

    def from_first_row(self, session: Session, span: Range) -> Range:
        """Deleted rows stay in the index for as long as an old snapshot is open, and there may be millions in a row."""
        if not session.value("catalog.exists", name=self.index):
            return span
        for condition in self.conditions(session, span):
            found = self._keys([condition, *self.skipping])
            if first := session.run(f"SELECT {self._text('found')} AS key FROM ({found}) found").rows:
                return Range(tuple(first[0]["key"]), span.high, includes_low=True)
        return Range(span.high, span.high, includes_low=True)

    def bounds(self, session: Session) -> Range | None:
        """The whole range to walk, or None if it is empty. The statement's settings must be in force."""
        if self.bounding or self.alternatives:
            try:
                narrowed = [[*self.bounding, *terms] for terms in self.alternatives or [[]]]
                return self._bounds(session, narrowed, timeout="2s")
            except DatabaseError as error:
                # A term that the index cannot serve, such as `id < 5.5`, would scan the table here.
                if classify(error) is not ErrorKind.DEADLINE:
                    raise
        return self._bounds(session, [[]], timeout="60s")

    def bounds_under(self, session: Session, settings: Mapping[str, str]) -> Range | None:
        """The same, in a caller's transaction, whose own settings must stay as they are."""
        with session.rolled_back():
            session.run(set_local(settings))
            return self.bounds(session)

    def _end(self, alternatives: Sequence[Sequence[str]], *, backward: bool) -> str:
        """A query for the first or last key that any of the alternatives leaves."""
        if len(alternatives) == 1:
            return self._keys(alternatives[0], backward=backward)
        ends = " UNION ALL ".join(f"({self._keys(terms, backward=backward)})" for terms in alternatives)
        outputs = [replace(column, name=f"k{n}") for n, column in enumerate(self.columns)]
        order = ", ".join(column.order("ends", backward=backward) for column in outputs)
        return f"SELECT * FROM ({ends}) AS ends ORDER BY {order} LIMIT 1"

    def _bounds(self, session: Session, alternatives: Sequence[Sequence[str]], timeout: str) -> Range | None:
        # The terms are evaluated under the statement's settings; only then do those for printing change.
        text = f"""
            WITH first_key AS MATERIALIZED ({self._end(alternatives, backward=False)}),
                 last_key AS MATERIALIZED ({self._end(alternatives, backward=True)}),
                 exact AS MATERIALIZED ({set_local(EXACT_TEXT)} FROM first_key, last_key)
            SELECT (SELECT {self._text("first_key")} FROM first_key) AS low,
                   (SELECT {self._text("last_key")} FROM last_key) AS high
            FROM exact"""
        with session.rolled_back():
            session.run(set_local({**INDEX_ORDER, "statement_timeout": timeout}))
            rows = session.run(text).rows
        return Range(tuple(rows[0]["low"]), tuple(rows[0]["high"]), includes_low=True) if rows else None

    def estimate(self, session: Session, span: Range, family: Sequence[int]) -> int:
        either = [f"({' OR '.join(map(' AND '.join, self.alternatives))})"] if self.alternatives else []
        rows = estimated_rows(
            session, f"SELECT FROM {self.source} WHERE {self._where([*self.bounding, *either])}"
        )
        # The planner goes by the table's pages, so it counts the dead rows of an earlier rewrite too.
        counted = session.value("catalog.size", tables=family)
        if rows / 4 <= counted <= rows:
            rows = counted
        rows = max(rows, self._sampled_rows(session, family, [*self.bounding, *either], above=2 * rows))
        is_serial = self.unique and [column.type for column in self.columns] == ["int8"]
        return min(rows, int(span.high[0]) - int(span.low[0]) + 1) if is_serial else rows

    def _sampled_rows(self, session: Session, family: Sequence[int], terms: Sequence[str], above: int) -> int:
        """Stale statistics can put the rows far too low, and progress would then stand at 99% for most of the time."""
        pages = session.one("catalog.family_extent", tables=family)["bytes"] // 8192
        if (
            above > pages * _MOST_ROWS_IN_A_PAGE
            or pages < _SAMPLED_PAGES
            or len(" ".join(terms)) > _LONG_TERMS
        ):
            return 0
        (found,) = session.run(
            f"SELECT count(*), count(DISTINCT ({self.qualifier}.ctid::text::point)[0]) AS pages FROM {self.source} "
            f"TABLESAMPLE SYSTEM ({100 * _SAMPLED_PAGES / pages:.10f}) REPEATABLE (0) WHERE {self._where(terms)}"
        ).rows
        rows: int = found["count"] * pages // _SAMPLED_PAGES
        return rows if rows > above and found["pages"] >= 5 else 0

    def unreachable(self) -> str:
        """An SQL condition for the rows that no range includes."""
        nulls = [f"{column.reference(self.qualifier)} IS NULL" for column in self.columns if column.nullable]
        return " OR ".join(nulls) or "false"

    def unfiltered(self) -> Self:
        """The same walk over all of the table."""
        return replace(self, bounding=(), skipping=(), alternatives=())

    def _where(self, terms: Sequence[str]) -> str:
        # IS NOT NULL would also leave out a row value that has a NULL field.
        present = [f"{c.reference(self.qualifier)} IS DISTINCT FROM NULL" for c in self.columns if c.nullable]
        return " AND ".join([*terms, *present]) or "true"

    def _keys(self, terms: Sequence[str], *, offset: int = 0, backward: bool = False) -> str:
        keys = ", ".join(f"{c.reference(self.qualifier)} AS k{n}" for n, c in enumerate(self.columns))
        return (
            f"SELECT {keys} FROM {self.source} WHERE {self._where(terms)} "
            f"ORDER BY {self.order(backward=backward)} OFFSET {offset} LIMIT 1"
        )

    def _text(self, row: str) -> str:
        return as_texts(f"{row}.k{n}" for n in range(len(self.columns)))

    def _count(self, session: Session, condition: str) -> int:
        where = self._where([condition, *self.skipping])
        return int(session.run(f"SELECT count(*) FROM {self.source} WHERE {where}").rows[0]["count"])


def whole_table(session: Session, table: Table, alias: str | None = None) -> KeyWalker | None:
    """A walk over all of a table, if it has a key."""
    if (key := unique_key(indexes(session, table, only=False))) is None:
        return None
    return KeyWalker(table=table.sql_name, alias=alias, columns=key.columns, index=key.name, unique=True)


def _conditions(columns: Sequence[KeyColumn], qualifier: str, span: Range, shared: int) -> list[str]:
    """Conditions that between them select the range, in key order and with no overlap.

    `shared` is how many leading columns are equal at both ends. Each condition pins some columns and bounds
    the next, so it is one tight index scan, and prunes partitions. A row comparison does neither: it reads
    on to the end of its first column's value.
    """
    last = len(columns) - 1

    def piece(pinned: Key, *bounds: tuple[str, str]) -> str:
        terms = [
            column.compare(qualifier, "=", value) for column, value in zip(columns, pinned, strict=False)
        ]
        return " AND ".join(terms + [columns[len(pinned)].compare(qualifier, *bound) for bound in bounds])

    def above(at: int) -> tuple[str, str]:
        return ">=" if at == last and span.includes_low else ">", span.low[at]

    def below(at: int) -> tuple[str, str]:
        return "<=" if at == last else "<", span.high[at]

    return [
        *(piece(span.low[:at], above(at)) for at in range(last, shared, -1)),
        piece(span.low[:shared], above(shared), below(shared)),
        *(piece(span.high[:at], below(at)) for at in range(shared + 1, last + 1)),
    ]
