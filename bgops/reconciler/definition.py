"""`bgops.Reconciler`."""

import datetime
import decimal
import enum
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from bgops.db import callers
from bgops.db.callers import Connectable
from bgops.db.checked import Checked
from bgops.db.quoting import identifier, name_parts
from bgops.errors import InvalidOption
from bgops.options import reject_unknown
from bgops.reconciler.comparison import Comparison
from bgops.store import marks, schema

_PLAIN = (str, int, float, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)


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
        self._table = identifier(*name_parts(table, "the reconciler's table", (1, 2)))
        self._key = [key] if isinstance(key, str) else list(key)
        self._expected = expected
        if not self._key or len(set(self._key)) < len(self._key):
            raise InvalidOption("key must name the columns that identify a row, each once")
        if sweep is not None and len(sweep) != 1:
            raise InvalidOption('sweep names one key column and its owner, as in {"user_id": "users.id"}')
        self._swept, owner = next(iter(sweep.items())) if sweep else (self._key[0], None)
        reject_unknown([self._swept], self._key, "key column")
        self._owner = (
            None if owner is None else name_parts(owner, 'the owner, which is like "users.id",', (2, 3))
        )
        self._checked: Checked[Comparison] = Checked()

    def mark(self, conn: Connectable, scope: Mapping[str, Any]) -> None:
        """Has the rows with these key values refreshed, once the caller's transaction commits.

        Any of the key's columns may be given, each with one value or a list. With none, all is refreshed.
        """
        if not isinstance(scope, Mapping):
            raise InvalidOption(f"a scope maps key columns to values, as in {{{self._key[0]!r}: 7}}")
        reject_unknown(scope, self._key, "key column")
        texts = {column: _texts(column, value) for column, value in scope.items()}
        session = callers.adapt(conn)
        with session.joined():
            with session.probing():
                if (comparison := self._checked.get(session)) is None:
                    schema.require(session)
                    comparison = Comparison(session, self._table, self._key, self._expected)
                    self._checked.set(session, comparison)
                texts = comparison.normalised(session, texts)
            if all(texts.values()):
                marks.add_scopes(session, f"reconciler:{self.name}", [texts])


def _texts(column: str, given: Any) -> list[str]:
    values = list(given) if isinstance(given, list | tuple | set | frozenset | range) else [given]
    values = [value.value if isinstance(value, enum.Enum) else value for value in values]
    for value in values:
        if not isinstance(value, _PLAIN):
            raise InvalidOption(
                f"{column} cannot be {value!r:.60}; give a key's value, or leave the column out"
            )
    return [str(value) for value in values]
