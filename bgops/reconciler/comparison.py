"""The SQL that compares a derived table with its query, within a scope, and writes the difference.

A scope maps key columns to a list of values, or to a range with any of `after`, `from` and `to`. Values are
text in the form of `to_jsonb`, which no setting alters.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from bgops.db.failures import describe, is_mistake
from bgops.db.queries import query
from bgops.db.quoting import Sql, identifier, literal, name_parts
from bgops.db.session import Row, Session
from bgops.errors import DatabaseError, InvalidOption, InvalidStatement
from bgops.keys.choice import find_table, indexes, require_walkable
from bgops.options import reject_unknown

Scope = Mapping[str, Any]

# The most rows that one transaction writes.
MOST_WRITES = 10_000

_BOUNDS = {"after": ">", "from": ">=", "to": "<="}


class Comparison:
    def __init__(self, session: Session, table: str, key: Sequence[str], expected: str) -> None:
        """Checks that the query fits the table, and writes nothing. The session is inside a transaction."""
        from bgops.statement import scopes

        self.table = find_table(session, table)
        require_walkable(self.table)
        self._name, self._key = identifier(self.table.schema, self.table.name), list(key)
        self._columns = {row["name"]: row for row in session.rows("reconciler.columns", table=self.table.oid)}
        reject_unknown(key, self._columns, f"column of {self.table.label}")
        if not any(
            index.unique and set(index.names) <= set(key)
            for index in indexes(session, self.table, only=False)
        ):
            raise InvalidOption(
                f"{self.table.label} needs a primary key or unique index on ({', '.join(key)})"
            )
        self._pieces = [
            piece
            if isinstance(piece, str)
            else (name_parts(piece.column, ":scope's column", (1,))[0], piece.expression)
            for piece in scopes.split(expected)
        ]
        reject_unknown(
            [piece[0] for piece in self._pieces if not isinstance(piece, str)], key, "key column in :scope"
        )
        try:
            with session.probing():
                self._check_columns(session)
        except DatabaseError as error:
            if not is_mistake(error):
                raise
            raise InvalidStatement(
                f"the query of {self.table.label} does not fit it: {describe(error)}"
            ) from None

    def _check_columns(self, session: Session) -> None:
        whole = self._query({})
        names = list(session.value("reconciler.column_names", expected=Sql(whole)))
        label = self.table.label
        if strays := [name for name in names if name not in self._columns or names.count(name) > 1]:
            raise InvalidStatement(
                f"the query gives {strays[0]!r}, which is not a column of {label} or comes twice; "
                "name each of its columns after one of the table's, with AS"
            )
        needed = [
            name for name, column in self._columns.items() if column["is_required"] or name in self._key
        ]
        if missing := [name for name in needed if name not in names]:
            raise InvalidStatement(f"the query gives no {', '.join(missing)}, which a row of {label} needs")
        self._values = [name for name in names if name not in self._key]
        # An explicit cast would take more than an INSERT does.
        session.run(f"EXPLAIN INSERT INTO {self._name} ({', '.join(map(identifier, names))}) ({whole})")
        session.run(f"EXPLAIN {self.refresh({name: [] for name in self._key})}")

    def normalised(self, session: Session, scope: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        """The values as the server spells them. One that it cannot read would fail every refresh."""
        found = {}
        for column, texts in scope.items():
            try:
                found[column] = session.value("reconciler.normalised", values=Sql(self._array(column, texts)))
            except DatabaseError as error:
                if not is_mistake(error):
                    raise
                raise InvalidOption(f"that is not a value of {self.table.label}.{column}: {error}") from None
        return found

    def _array(self, column: str, texts: Sequence[str]) -> str:
        return f"{literal(list(texts))}::{self._columns[column]['bare_type']}[]"

    def _within(self, scope: Scope, column: str, expression: str) -> str:
        """Ranges go by the table's collation everywhere, or the two sides would disagree on what is inside."""
        limit, about = scope.get(column), self._columns[column]
        if limit is None:
            return "true"
        if not isinstance(limit, Mapping):
            return f"({expression}) = ANY ({self._array(column, limit)})"
        collate = f" COLLATE {about['collation']}" if about["collation"] else ""
        terms = [
            f"({expression}) {_BOUNDS[end]} {literal(at)}::{about['bare_type']}{collate}"
            for end, at in limit.items()
        ]
        return " AND ".join(terms) or "true"

    def _query(self, scope: Scope) -> str:
        return " ".join(p if isinstance(p, str) else f"({self._within(scope, *p)})" for p in self._pieces)

    def _where(self, scope: Scope, alias: str) -> Sql:
        return Sql(
            " AND ".join(self._within(scope, name, f"{alias}.{identifier(name)}") for name in self._key)
        )

    def _difference(self, scope: Scope) -> Sql:
        """In it the key's columns are k0, k1 and so on, and the others v0, v1."""
        short = {name: f"k{n}" for n, name in enumerate(self._key)} | {
            v: f"v{n}" for n, v in enumerate(self._values)
        }
        keys, values = ([short[name] for name in names] for names in (self._key, self._values))
        columns = self._columns

        def stored(name: str) -> str:
            collate = f" COLLATE {columns[name]['collation']}" if columns[name]["collation"] else ""
            return f"q.{identifier(name)}::{columns[name]['stored_type']}{collate}"

        unequal = (
            f"e.{short[v]}{columns[v]['compared']} IS DISTINCT FROM a.{short[v]}{columns[v]['compared']}"
            for v in self._values
        )
        texts = {
            "expected": self._query(scope),
            "expected_columns": ", ".join(f"{stored(name)} AS {alias}" for name, alias in short.items()),
            "expected_scope": self._where(scope, "q"),
            "table": self._name,
            "actual_columns": ", ".join(f"t.{identifier(name)} AS {alias}" for name, alias in short.items()),
            "actual_scope": " AND ".join(
                [self._where(scope, "t"), *(f"t.{identifier(k)} IS NOT NULL" for k in self._key)]
            ),
            "keys": ", ".join(keys),
            "values": "".join(f", e.{value}" for value in values),
            "null_key": " OR ".join(f"{key} IS NULL" for key in keys),
            "unequal": " OR ".join(unequal) or "false",
        }
        return Sql(query("reconciler.difference", **{name: Sql(text) for name, text in texts.items()}))

    def _splitting(self, scope: Scope) -> str:
        """The column by which a scope that is too large can be cut: the first that it does not pin."""
        return next(
            (n for n in self._key if not isinstance(scope.get(n), list) or len(scope[n]) > 1), self._key[0]
        )

    def refresh(self, scope: Scope) -> str:
        """One statement, so that the comparison and the writes share a snapshot."""
        names = [*self._key, *self._values]
        short = [*(f"k{n}" for n in range(len(self._key))), *(f"v{n}" for n in range(len(self._values)))]
        pairs = [(identifier(name), f"d.{alias}") for name, alias in zip(names, short, strict=True)]
        changes = ", ".join(f"{name} = {value}" for name, value in pairs[len(self._key) :])
        texts = {
            "table": self._name,
            "same_row": " AND ".join(
                [*(f"t.{n} = {v}" for n, v in pairs[: len(self._key)]), self._where(scope, "t")]
            ),
            "columns": ", ".join(name for name, _ in pairs),
            "new_row": ", ".join(value for _, value in pairs),
            "by": f"k{self._key.index(self._splitting(scope))}",
        }
        values = {name: Sql(text) for name, text in texts.items()}
        update = (
            query("reconciler.update", changes=Sql(changes), **values) if changes else "SELECT WHERE false"
        )
        return query(
            "reconciler.refresh",
            difference=self._difference(scope),
            update=Sql(update),
            most=MOST_WRITES,
            is_listed=isinstance(scope.get(self._splitting(scope)), list),
            **values,
        )

    def write(self, session: Session, scope: Scope) -> tuple[int, list[Scope]]:
        """Returns the rows written or, where too many differ, smaller scopes that hold them all."""
        row = self._sound(session.run(self.refresh(scope)).rows[0])
        parts: list[Scope] = [{**scope, self._splitting(scope): part} for part in row["parts"] or ()]
        return row["written"], parts

    def drift(self, session: Session, scope: Scope, column: str) -> tuple[int, list[str]]:
        """How many rows differ, and their values of one key column. It only reads."""
        text = query(
            "reconciler.drift", difference=self._difference(scope), by=Sql(f"k{self._key.index(column)}")
        )
        row = self._sound(session.run(text).rows[0])
        return row["rows"], row["values"]

    def _sound(self, row: Row) -> Row:
        if row["unsound"]:
            what = (
                "a NULL key" if row["unsound"]["rows"] == 1 else f"{row['unsound']['rows']} rows for one key"
            )
            raise Unsound(
                f"the query of {self.table.label} gives {what}, so nothing was written; "
                f"make it give one row for each ({', '.join(self._key)}), with GROUP BY or DISTINCT ON",
                row["unsound"]["key"],
            )
        return row


class Unsound(DatabaseError):
    """Its text holds no row's values, so that it can be logged."""

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message, "55000", hint=f"the key is {key}")
