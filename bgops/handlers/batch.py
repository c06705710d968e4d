"""`bgops.Batch`, which a handler is given."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.rows import dict_row

from bgops.db.template import Template
from bgops.errors import Refused
from bgops.handlers.guard import Misuse

if TYPE_CHECKING:
    from sqlalchemy import orm


class Batch:
    """One key range of an operation, inside the transaction that also moves its cursor."""

    def __init__(
        self,
        connection: psycopg.Connection[Any],
        conditions: Sequence[str],
        selects: Sequence[str],
        open_session: Callable[[], "orm.Session"],
    ) -> None:
        self.connection = connection
        self._conditions, self._selects, self._open_session = conditions, selects, open_session
        self._session: orm.Session | None = None
        self._rows_read: int | None = None

    def rows(self) -> list[dict[str, Any]]:
        """The range's rows that match the handler's `where`, in key order, locked until the batch ends."""
        with self.connection.cursor(row_factory=dict_row) as cursor:
            rows = [row for select in self._selects for row in cursor.execute(select.encode())]
        self._rows_read = len(rows)
        return rows

    def execute(self, statement: str, params: Sequence[Any] | Mapping[str, Any] | None = None) -> int:
        """Runs a statement on the range's matching rows without fetching them, and returns its row count.

        `:batch` stands for those rows. Write it in the WHERE, and give the table no alias.
        """
        if params is not None:
            statement = psycopg.ClientCursor(self.connection).mogrify(statement.encode(), params)
        template = _template(statement)
        results = (self.connection.execute(template.fill(where).encode()) for where in self._conditions)
        return sum(result.rowcount for result in results)

    def session(self) -> "orm.Session":
        """A SQLAlchemy session in the batch's transaction. It is flushed when the handler returns."""
        self._session = self._session or self._open_session()
        return self._session


def rows_read(batch: Batch) -> int | None:
    """None if `rows` was not called.

    This is a function, because every attribute of the class would have to stay public.
    """
    return batch._rows_read


@lru_cache(maxsize=8)
def _template(statement: str) -> Template:
    from bgops.statement import shape

    try:
        if not list(shape.checked(statement).placeholders()):
            raise Misuse("batch.execute() needs :batch in its WHERE; for other SQL use batch.connection")
        return shape.template(shape.read(statement).source.trimmed())
    except Refused as refusal:
        raise Misuse(f"batch.execute(): {refusal}") from None
