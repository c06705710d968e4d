"""`bgops.Reconciler`."""

import datetime
import decimal
import enum
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from bgops.adapters import callers
from bgops.adapters.callers import Connectable
from bgops.adapters.checked import Checked
from bgops.db.catalog import find_table
from bgops.db.errors import is_permanent
from bgops.db.quoting import Sql, identifier, name_parts
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidOption
from bgops.options import reject_unknown
from bgops.reconciler.columns import Scope, columns_of
from bgops.reconciler.spec import ReconcilerSpec
from bgops.schema.version import require_schema
from bgops.store import marks

_PLAIN = (str, bytes, int, float, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)


class Reconciler:
    """Keeps `table` equal to the query `expected`, whose columns are the `key` and any others to maintain.

    `sweep` maps one key column to the `table.column` that owns its values, which a sweep walks. Without it,
    a sweep walks the table itself.
    """

    def __init__(
        self,
        table: str,
        *,
        key: str | Sequence[str],
        expected: str,
        sweep: Mapping[str, str] | None = None,
        name: str | None = None,
        database: str | None = None,
    ) -> None:
        self.name, self.database = name or table, database
        quoted = identifier(*name_parts(table, "the reconciler's table", (1, 2)))
        names = (key,) if isinstance(key, str) else tuple(key or ())
        if not names or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
            raise InvalidOption("key must name the columns that identify a row, each once")
        if not isinstance(expected, str):
            raise InvalidOption(f"expected must be the text of a SELECT, not {type(expected).__name__}")
        swept, owner = (names[0], None) if sweep is None else _sweep(sweep, names)
        self._spec = ReconcilerSpec(self.name, quoted, names, expected, swept, owner)
        self._installed: Checked[bool] = Checked()

    def mark(self, conn: Connectable, scope: Mapping[str, Any]) -> None:
        """Requests a refresh of the rows with these key values, once the caller's transaction commits.

        Give any of the key's columns, each with one value or a list. An empty scope refreshes the whole
        table.
        """
        spec = self._spec
        if not isinstance(scope, Mapping):
            raise InvalidOption(f"a scope maps key columns to values, as in {{{spec.key[0]!r}: 7}}")
        reject_unknown(map(str, scope), spec.key, "key column")
        texts = {column: _texts(column, value) for column, value in scope.items()}
        session = callers.adapt(conn)
        with session.joined():
            with session.rolled_back():
                if not self._installed.get(session):
                    require_schema(session)
                    self._installed.set(session, True)
                normalised = _normalised(session, spec, texts)
            if all(normalised.values()):
                marks.add_scopes(session, spec.target, [normalised])


def spec_of(reconciler: Reconciler) -> ReconcilerSpec:
    """Returns the spec. This is not an attribute, because that would become part of the public API."""
    return reconciler._spec


def _sweep(sweep: Mapping[str, str], key: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    if not isinstance(sweep, Mapping) or len(sweep) != 1:
        raise InvalidOption('sweep names one key column and its owner, as in {"user_id": "users.id"}')
    ((swept, owner),) = sweep.items()
    reject_unknown([str(swept)], key, "key column")
    return swept, name_parts(owner, 'the owner, which is like "users.id",', (2, 3))


def _texts(column: str, given: Any) -> list[str]:
    values = list(given) if isinstance(given, list | tuple | set | frozenset | range) else [given]
    values = [value.value if isinstance(value, enum.Enum) else value for value in values]
    for value in values:
        if not isinstance(value, _PLAIN):
            raise InvalidOption(
                f"{column} cannot be {value!r:.60}; give a key's value, or leave the column out"
            )
    return [f"\\x{value.hex()}" if isinstance(value, bytes) else str(value) for value in values]


def _normalised(session: Session, spec: ReconcilerSpec, scope: Mapping[str, Sequence[str]]) -> Scope:
    """Returns the values as the server prints them. Refuses invalid ones, which would fail every refresh."""
    table = find_table(session, spec.table)
    columns = columns_of(session, table)
    reject_unknown(spec.key, columns, f"column of {table.label}")
    found = {}
    for name, texts in scope.items():
        try:
            found[name] = session.value("reconciler.normalised", values=Sql(columns[name].array(texts)))
        except DatabaseError as error:
            if not is_permanent(error):
                raise
            raise InvalidOption(f"that is not a value of {table.label}.{name}: {error}") from None
    return found
