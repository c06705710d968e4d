"""Compares a derived table with its query, within a scope, and gives the SQL that writes the difference."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bgops.db.catalog import Table
from bgops.db.queries import query
from bgops.db.quoting import Sql, identifier
from bgops.db.session import Row, Session
from bgops.errors import DatabaseError
from bgops.reconciler.columns import DerivedColumn, Scope, columns_of

# The difference is handed to the writes as one value, which the server limits to 1 GB.
_MOST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Difference:
    rows: int
    parts: Sequence[Scope]  # if it is too large to write at once, smaller scopes that together cover it


@dataclass(frozen=True)
class Comparison:
    table: Table
    key: Sequence[DerivedColumn]
    values: Sequence[DerivedColumn]  # the other columns that the query gives
    pieces: Sequence[
        str | tuple[DerivedColumn, str]
    ]  # the query's text, and between it the arguments of `:scope`

    @property
    def name(self) -> Sql:
        return Sql(identifier(self.table.schema, self.table.name))

    @property
    def columns(self) -> list[DerivedColumn]:
        return [*self.key, *self.values]

    def is_current(self, session: Session) -> bool:
        """Returns whether the columns are unchanged. If a type changed, values would round to the old one."""
        return set(self.columns) <= set(columns_of(session, self.table).values())

    def open(self, session: Session, scope: Scope, most: int) -> Difference:
        """Compares, and leaves the difference in a cursor. It is split if it has more than `most` rows."""
        row = self._run(session, query("reconciler.open_comparison", compare=self.compare(scope, most)))
        by = self._splitting(scope).name
        return Difference(row["rows"], [{**scope, by: part} for part in row["parts"] or ()])

    def drift(self, session: Session, scope: Scope, by: str) -> tuple[int, list[str]]:
        """Returns how many rows differ, and their values of one key column. It writes nothing."""
        alias = Sql(next(column.alias for column in self.key if column.name == by))
        row = self._run(session, query("reconciler.drift", difference=self._difference(scope), by=alias))
        return row["rows"], row["values"]

    def expected(self, scope: Scope) -> Sql:
        """The user's query, with each `:scope` filled in."""
        return _joined(
            " ", (p if isinstance(p, str) else f"({p[0].within(scope, p[1])})" for p in self.pieces)
        )

    def compare(self, scope: Scope, most: int) -> Sql:
        splitting = self._splitting(scope)
        text = query(
            "reconciler.compare",
            difference=self._difference(scope),
            typed=_joined(", ", (f"{c.alias}::{c.stored_type}" for c in self.columns)),
            most=most,
            most_bytes=_MOST_BYTES,
            by=Sql(splitting.alias),
            is_listed=not isinstance(scope.get(splitting.name, {}), Mapping),
        )
        return Sql(text)

    def write(self, writes: str) -> Sql:
        """Returns the statement that writes a difference. `writes` is SQL for the array that `compare` gave."""
        same_row = _joined(" AND ", (f"t.{c.quoted} = d.{c.alias}" for c in self.key))
        changes = _joined(", ", (f"{c.quoted} = d.{c.alias}" for c in self.values))
        update = query("reconciler.update", table=self.name, changes=changes, same_row=same_row)
        text = query(
            "reconciler.write",
            writes=Sql(writes),
            definitions=_joined(", ", (f"{c.alias} {c.stored_type}{c.collate}" for c in self.columns)),
            table=self.name,
            same_row=same_row,
            update=Sql(update if self.values else "SELECT WHERE false"),
            columns=_joined(", ", (c.quoted for c in self.columns)),
            aliases=_joined(", ", (c.alias for c in self.columns)),
        )
        return Sql(text)

    def _difference(self, scope: Scope) -> Sql:
        given = (f"q.{c.quoted}::{c.stored_type}{c.collate} AS {c.alias}" for c in self.columns)
        unequal = (f"e.{c.alias}{c.compared} IS DISTINCT FROM a.{c.alias}{c.compared}" for c in self.values)
        text = query(
            "reconciler.difference",
            expected=self.expected(scope),
            expected_columns=_joined(", ", given),
            expected_scope=_joined(" AND ", (c.within(scope, _as_stored(c)) for c in self.key)),
            table=self.name,
            actual_columns=_joined(", ", (f"t.{c.quoted} AS {c.alias}" for c in self.columns)),
            actual_scope=_joined(" AND ", (c.within(scope, f"t.{c.quoted}") for c in self.key)),
            keys=_joined(", ", (c.alias for c in self.key)),
            first_key=Sql(self.key[0].alias),
            values=_joined("", (f", e.{c.alias}" for c in self.values)),
            unequal=_joined(" OR ", unequal) or Sql("false"),
        )
        return Sql(text)

    def _splitting(self, scope: Scope) -> DerivedColumn:
        """Returns the column to split an oversized scope by: the first that is not fixed to one value."""
        pinned = [name for name, limit in scope.items() if not isinstance(limit, Mapping) and len(limit) == 1]
        return next((column for column in self.key if column.name not in pinned), self.key[0])

    def _run(self, session: Session, text: str) -> Row:
        row = session.run(text).rows[0]
        if not (unsound := row["unsound"]):
            return row
        what = "a NULL key" if unsound["is_null"] else f"{unsound['rows']} rows for one key"
        # The key is in the hint, which is never logged.
        raise DatabaseError(
            f"the query of {self.table.label} gives {what}, so nothing was written; make it give one row "
            f"for each ({', '.join(column.name for column in self.key)}), with GROUP BY or DISTINCT ON",
            "55000",
            hint=f"the key is {unsound['key']}",
        )


def _as_stored(key: DerivedColumn) -> str:
    """Casts a key to its stored type, so that a time stored as a date falls in that date's scope.

    Integers are not cast, because that would only prevent the use of an index.
    """
    return f"q.{key.quoted}" if key.is_integer else f"q.{key.quoted}::{key.stored_type}"


def _joined(separator: str, texts: Iterable[str]) -> Sql:
    return Sql(separator.join(texts))
