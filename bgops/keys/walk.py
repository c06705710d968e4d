"""Finds ranges by walking the key's index, so that neither gaps nor rare matches make a batch long."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bgops.db.failures import Trouble, trouble
from bgops.db.queries import query
from bgops.db.quoting import literal, set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.keys.key import EXACT_TEXT, Column, Range, Value, conditions

# With stale statistics the planner may prefer to sort the rest of the table for every batch.
INDEX_ORDER = {"enable_seqscan": "off", "enable_bitmapscan": "off", "enable_sort": "off", "jit": "off"}

# What `Walk.step` needs, on top of the statement's own settings.
WALKING = {**EXACT_TEXT, **INDEX_ORDER}

# Equal values of these types always have equal text. Not so 1.0 and 1.00, or 'a' and 'A' in citext.
_ONE_SPELLING = ("int8", "uuid", "date", "timestamp")


@dataclass(frozen=True)
class Step:
    span: Range
    rows: int
    is_last: bool


@dataclass(frozen=True)
class Walk:
    """A table as the statement names it, and the key along which it is walked."""

    table: str
    only: bool
    alias: str | None
    columns: Sequence[Column]
    index: str
    unique: bool
    signature: str
    bounding: Sequence[str] = ()  # terms of the filter that fix where the walk starts and ends
    skipping: Sequence[str] = ()  # terms that let it jump over the keys between listed values

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Walk":
        return cls(**{**stored, "columns": [Column(**column) for column in stored["columns"]]})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def qualifier(self) -> str:
        return self.alias or self.table

    @property
    def source(self) -> str:
        return ("ONLY " if self.only else "") + self.table + (f" AS {self.alias}" if self.alias else "")

    def order(self, *, backward: bool = False) -> str:
        return ", ".join(column.order(self.qualifier, backward=backward) for column in self.columns)

    def conditions(self, session: Session, span: Range) -> list[str]:
        shared = 0
        for column, low, high in zip(self.columns[:-1], span.low, span.high, strict=False):
            if low != high and (
                column.type in _ONE_SPELLING
                or not session.run(f"SELECT {column.same(low, high)} AS same").rows[0]["same"]
            ):
                break
            shared += 1
        return conditions(self.columns, self.qualifier, span, shared)

    def step(self, session: Session, span: Range, rows: int) -> Step:
        """The first `rows` rows of the range, and all that tie with the last."""
        passed = 0
        for condition in self.conditions(session, span):
            found = self._keys([condition, *self.skipping], offset=max(rows - passed, 1) - 1)
            if end := session.run(f"SELECT {self._text('found')} AS key FROM ({found}) found").rows:
                part = Range(span.low, tuple(end[0]["key"]), span.includes_low)
                if not self.unique:
                    rows = sum(self._count(session, piece) for piece in self.conditions(session, part))
                return Step(part, rows, is_last=part.high == span.high)
            passed += self._count(session, condition)
        return Step(span, passed, is_last=True)

    def bounds(self, session: Session) -> Range | None:
        """The first and last key that the filter leaves, if any. The statement's settings must be in force."""
        if self.bounding:
            try:
                return self._bounds(session, self.bounding, timeout="2s")
            except DatabaseError as error:
                # A term that the index cannot serve, such as `id < 5.5`, would scan the table here.
                if trouble(error) is not Trouble.DEADLINE:
                    raise
        return self._bounds(session, (), timeout="60s")

    def _bounds(self, session: Session, terms: Sequence[str], timeout: str) -> Range | None:
        # The terms are evaluated under the statement's settings; only then do those for printing change.
        text = f"""
            WITH first_key AS MATERIALIZED ({self._keys(terms)}),
                 last_key AS MATERIALIZED ({self._keys(terms, backward=True)}),
                 exact AS MATERIALIZED ({set_local(EXACT_TEXT)} FROM first_key, last_key)
            SELECT (SELECT {self._text("first_key")} FROM first_key) AS low,
                   (SELECT {self._text("last_key")} FROM last_key) AS high
            FROM exact"""
        with session.probing():
            session.run(set_local({**INDEX_ORDER, "statement_timeout": timeout}))
            rows = session.run(text).rows
        return Range(tuple(rows[0]["low"]), tuple(rows[0]["high"]), includes_low=True) if rows else None

    def estimate(self, session: Session, span: Range, family: Sequence[int]) -> int:
        """A guess at the rows to examine. `family` is the table with its partitions and children."""
        rows = estimated_rows(session, f"SELECT FROM {self.source} WHERE {self._where(self.bounding)}")
        # The planner goes by the table's pages, so it counts the dead rows of an earlier rewrite too.
        counted = session.value("catalog.size", tables=family)
        if rows / 4 <= counted <= rows:
            rows = counted
        is_serial = self.unique and [column.type for column in self.columns] == ["int8"]
        return min(rows, int(span.high[0]) - int(span.low[0]) + 1) if is_serial else rows

    def unchanged(self, oid: int) -> str:
        """SQL that is true while the name means the same table, and the key sorts as it did."""
        signature = query("catalog.key_signature", table=oid, names=self.names)
        return (
            f"to_regclass({literal(self.table)})::oid = {oid} AND ({signature}) = {literal(self.signature)}"
        )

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
        # format() uses the type's output function, which its input function is sure to read.
        texts = (f"format('%s', {row}.k{n}) COLLATE \"C\"" for n in range(len(self.columns)))
        return f"ARRAY[{', '.join(texts)}]"

    def _count(self, session: Session, condition: str) -> int:
        where = self._where([condition, *self.skipping])
        return int(session.run(f"SELECT count(*) FROM {self.source} WHERE {where}").rows[0]["count"])


def after_walking(settings: Mapping[str, object]) -> str:
    """SQL that undoes WALKING: back to the statement's own settings, or to the server's where it has none."""
    return set_local({name: settings.get(name) for name in WALKING})


def estimated_rows(session: Session, select: str) -> int:
    (plan,) = session.run(f"EXPLAIN (FORMAT JSON) {select}").rows[0].values()
    return int(plan[0]["Plan"]["Plan Rows"])


def show(value: Value) -> str:
    return value[0] if len(value) == 1 else f"({', '.join(value)})"
