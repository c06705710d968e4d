"""Calls a handler for each batch."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import psycopg

from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk, Range
from bgops.handlers.batch import Batch, rows_read
from bgops.handlers.definition import incompatibility
from bgops.handlers.guard import Guard, Misuse
from bgops.ranges.step import RangeStep
from bgops.steps.protocol import Code

if TYPE_CHECKING:
    from sqlalchemy import orm

    from bgops.adapters.alchemy import BorrowedConnection

# A handler is considered stuck after this many seconds or twice its deadline, whichever is longer.
_STUCK_AFTER = 15.0


@dataclass(kw_only=True)
class HandlerStep(RangeStep):
    kind = "handler"
    # Nothing limits a handler's time in Python, so the first batch is small.
    first_size = 10

    requires: str = field()
    arguments: str  # JSON text, which keeps numbers exactly as they were given
    filter: str  # its `where`, in brackets

    _has_written: bool = field(init=False, default=False)
    _borrowed: "BorrowedConnection | None" = field(init=False, default=None)

    def incompatibility(self, code: Code) -> str | None:
        return incompatibility(code[self.requires], json.loads(self.arguments))

    def stuck_after(self, deadline: float) -> float:
        return max(_STUCK_AFTER, 2 * deadline)

    def sql(self, condition: str, span: Range | None = None) -> str:
        # FOR UPDATE would also block the application's inserts of rows that refer to these.
        where = f"({condition}) AND {self.filter}"
        return f"SELECT * FROM {self.walker.source} WHERE {where} ORDER BY {self.walker.order()} FOR NO KEY UPDATE"

    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        if not chunk.rows:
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
            if "django.db" in sys.modules:
                from bgops.handlers import django_orm

                stack.enter_context(django_orm.inside_batch(driver, guard))
            batch = Batch(
                driver,
                [f"({condition}) AND {self.filter}" for condition in conditions],
                [self.sql(condition) for condition in conditions],
                lambda: self._open_session(driver, guard, stack),
            )
            changed = self.context.code[self.requires](batch, **json.loads(self.arguments))
            if changed is not None and (type(changed) is not int or not 0 <= changed < 2**40):
                found = changed if type(changed) is int else type(changed).__name__
                raise Misuse(f"a handler returns the number of rows that it changed, not {found}")
        if changed is not None:
            return changed
        # --canary and --rate need a count. A handler that has never sent a plain write works elsewhere, or through
        # a function or a WITH query, so it may have changed every row that it read or was given.
        self._has_written |= guard.rows_written is not None
        if self._has_written:
            return guard.rows_written or 0
        read = rows_read(batch)
        return chunk.rows if read is None else read

    def _open_session(self, driver: psycopg.Connection[Any], guard: Guard, stack: ExitStack) -> "orm.Session":
        from bgops.adapters.alchemy import BatchSession, BorrowedConnection

        borrowed = self._borrowed = self._borrowed or BorrowedConnection(driver)
        bind = stack.enter_context(borrowed.engine.connect())
        bind.begin()
        # SQLAlchemy also rolls back when it connects and disconnects, which is not the handler's doing.
        stack.callback(setattr, borrowed, "on_rollback", borrowed.on_rollback)
        borrowed.on_rollback = guard.session_rolled_back
        session = BatchSession(bind, join_transaction_mode="rollback_only")
        stack.push(lambda failed, *_: None if failed else session.close())
        return session
