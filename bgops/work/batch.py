"""Work that is a Python handler, and the `Batch` that the handler is given."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.rows import dict_row

from bgops.errors import Refused
from bgops.keys.walk import Step, Walk
from bgops.work.guard import Guard, Misuse
from bgops.work.handler import Handler
from bgops.work.protocol import Timed, Work

if TYPE_CHECKING:
    from sqlalchemy import orm

    from bgops.db.alchemy import Loan

# A handler that has not returned after this long, or twice its deadline, is taken to be stuck.
_STUCK_AFTER = 15.0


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

    def rows(self) -> list[dict[str, Any]]:
        """The range's rows that match the handler's `where`, in key order, locked until the batch ends."""
        with self.connection.cursor(row_factory=dict_row) as cursor:
            return [row for select in self._selects for row in cursor.execute(select.encode())]

    def execute(self, statement: str, params: Sequence[Any] | Mapping[str, Any] | None = None) -> int:
        """Runs a statement on the range's matching rows without fetching them, and returns its row count.

        `:batch` stands for those rows. Write it in the WHERE, and give the table no alias.
        """
        if params is not None:
            statement = psycopg.ClientCursor(self.connection).mogrify(statement.encode(), params)
        head, tail = _around_range(statement)
        results = (self.connection.execute(f"{head}({where}){tail}".encode()) for where in self._conditions)
        return sum(result.rowcount for result in results)

    def session(self) -> "orm.Session":
        """A SQLAlchemy session in the batch's transaction. It is flushed when the handler returns."""
        self._session = self._session or self._open_session()
        return self._session


@lru_cache(maxsize=8)
def _around_range(statement: str) -> tuple[str, str]:
    from bgops.statement import shape

    try:
        if not list(shape.checked(statement).placeholders()):
            raise Misuse("batch.execute() needs :batch in its WHERE; for other SQL use batch.connection")
        return shape.split(shape.read(statement).source.trimmed())
    except Refused as refusal:
        raise Misuse(f"batch.execute(): {refusal}") from None


class HandlerWork(Work):
    # Nothing limits its time in Python, so it starts small.
    first_size = 10

    def __init__(self, function: Handler[...] | None, definition: Mapping[str, Any], walk: Walk) -> None:
        self._function, self._walk = function, walk
        self._arguments = json.loads(definition["arguments"])
        self._filter = definition["filter"]
        self._loan: Loan | None = None

    def stuck_after(self, deadline: float) -> float:
        return max(_STUCK_AFTER, 2 * deadline)

    def sql(self, condition: str) -> str:
        # FOR UPDATE would also block the application's inserts of rows that refer to these.
        where = f"({condition}) AND {self._filter}"
        return (
            f"SELECT * FROM {self._walk.source} WHERE {where} ORDER BY {self._walk.order()} FOR NO KEY UPDATE"
        )

    def run(self, transaction: Timed, step: Step, conditions: Sequence[str]) -> int:
        assert self._function is not None, "work without its handler can only be planned"
        if not step.rows:
            return 0
        stuck_after = self.stuck_after(transaction.remaining())
        idle_limit = 0 if stuck_after == math.inf else min(round(stuck_after * 1000) + 5000, 2**31 - 1)
        # psycopg reads times and intervals only in these styles.
        transaction.run(
            f"SET LOCAL idle_in_transaction_session_timeout = {idle_limit}; "
            "SET LOCAL datestyle = 'ISO'; SET LOCAL intervalstyle = 'postgres'"
        )
        guard, driver = Guard(transaction), transaction.connection.driver
        with guard.watching(), ExitStack() as stack:
            batch = Batch(
                driver,
                [f"({condition}) AND {self._filter}" for condition in conditions],
                [self.sql(condition) for condition in conditions],
                lambda: self._open_session(driver, guard, stack),
            )
            changed = self._function(batch, **self._arguments)
            if changed is not None and (type(changed) is not int or not 0 <= changed < 2**40):
                found = changed if type(changed) is int else type(changed).__name__
                raise Misuse(f"a handler returns the number of rows that it changed, not {found}")
        return changed or 0

    def _open_session(self, driver: psycopg.Connection[Any], guard: Guard, stack: ExitStack) -> "orm.Session":
        from bgops.db.alchemy import BatchSession, Loan

        loan = self._loan = self._loan or Loan(driver)
        bind = stack.enter_context(loan.engine.connect())
        bind.begin()
        # SQLAlchemy also rolls back when it connects and disconnects, which is not the handler's doing.
        stack.callback(setattr, loan, "on_rollback", loan.on_rollback)
        loan.on_rollback = guard.session_rolled_back
        session = BatchSession(bind, join_transaction_mode="rollback_only")
        stack.push(lambda failed, *_: None if failed else session.close())
        return session
