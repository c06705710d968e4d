"""Keeps a handler inside its batch's transaction, and its SQL inside the batch's deadline."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, Self

import psycopg
from psycopg.pq import TransactionStatus

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, translate
from bgops.errors import DatabaseError

# The job's cursor moves before the handler runs, so an early COMMIT would skip the rest of the batch's rows.
# To prevent that, the batch declares a WITH HOLD cursor whose query always fails. The server runs that query
# at COMMIT, so every COMMIT fails until the batch closes the cursor.
_MISSING_SETTING = "bgops.a_handler_cannot_commit_its_batch"
_BLOCK_COMMIT = (
    f"DECLARE bgops_latch NO SCROLL CURSOR WITH HOLD FOR SELECT current_setting('{_MISSING_SETTING}')"
)
_ALLOW_COMMIT = "CLOSE bgops_latch"


class Guard:
    """Watches one call of a handler. Time in Python does not count, as no deadline can be enforced there."""

    def __init__(self, transaction: DeadlineSession) -> None:
        self._transaction = transaction
        self._driver = transaction.connection.driver
        self._limit = math.inf
        self._idle_since = time.monotonic()
        self._may_wait_until = self._idle_since + transaction.remaining()
        self._last_error: DatabaseError | None = None
        # An error that fails the batch even if the handler catches it, because rows would otherwise be
        # skipped.
        self._fatal_error: DatabaseError | None = None
        self._last_raised: Exception | None = None
        self._has_ended = self._session_rolled_back = False
        self.rows_written: int | None = None  # None until the handler has sent a write

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Turns whatever goes wrong inside into a DatabaseError."""
        self._transaction.run(_BLOCK_COMMIT)
        driver = self._driver
        replaced = dict.fromkeys(("commit", "rollback", "close"), self._refuse)
        factories = driver.cursor_factory, driver.row_factory
        vars(driver).update(replaced, cursor_factory=partial(GuardedCursor, guard=self))
        try:
            yield
        except BaseException as error:
            raise self._failure(error) from None
        finally:
            for name in replaced:
                del vars(driver)[name]
            driver.cursor_factory, driver.row_factory = factories
        is_open = driver.info.transaction_status == TransactionStatus.INTRANS
        if self._fatal_error or self._has_ended or self._session_rolled_back or not is_open:
            raise self._failure(None)
        self._transaction.extend(time.monotonic() - self._idle_since)
        try:
            self._transaction.run(_ALLOW_COMMIT)
        except DatabaseError as error:
            # If the cursor is gone, this is a different transaction, as after ROLLBACK AND CHAIN.
            raise (_ended() if error.sqlstate == "34000" else error) from None

    @contextmanager
    def statement(self, *, is_many: bool = False) -> Iterator[None]:
        status = self._driver.info.transaction_status
        if self._has_ended or status == TransactionStatus.IDLE:
            self._refuse()
        # A timeout covers one statement, and `executemany` sends any number.
        timer = None
        try:
            self._transaction.extend(time.monotonic() - self._idle_since)
            remaining = self._transaction.remaining()
            if status == TransactionStatus.INTRANS:
                self._lower_timeouts(remaining)
            if is_many and remaining < math.inf:
                timer = threading.Timer(remaining, self._transaction.connection.cancel)
                timer.start()
            yield
        except (psycopg.Error, DatabaseError) as error:
            self._record_error(error)
            raise
        finally:
            if timer:
                timer.cancel()
                # A cancel that is already on its way must not hit a later statement.
                timer.join()
            # Remember this, because `connection.transaction()` would now begin a transaction that can commit.
            self._has_ended |= self._driver.info.transaction_status == TransactionStatus.IDLE
            self._idle_since = time.monotonic()

    def count(self, cursor: psycopg.Cursor[Any]) -> None:
        if (cursor.statusmessage or "").partition(" ")[0] in ("INSERT", "UPDATE", "DELETE", "MERGE"):
            self.rows_written = (self.rows_written or 0) + cursor.rowcount

    def session_rolled_back(self) -> None:
        """Records a rollback. A failed flush also causes one, so a later error is reported instead."""
        self._session_rolled_back = True

    def _lower_timeouts(self, remaining: float) -> None:
        """Lowers the timeouts, but only when that matters, because each change costs a round trip."""
        connection = self._transaction.connection
        if remaining < 0.9 * self._limit:
            self._limit = remaining
            connection.run(self._transaction.limit())
        # By now the application may have waited long enough to run its deadlock check. Stop waiting for
        # locks, so that the check finds no deadlock.
        if time.monotonic() > self._may_wait_until:
            self._may_wait_until = math.inf
            connection.run("SET LOCAL lock_timeout = 1")

    def _record_error(self, error: Exception) -> None:
        if isinstance(error, psycopg.Error) and not error.sqlstate and not self._driver.closed:
            return
        known = error if isinstance(error, DatabaseError) else translate(error)
        if known.sqlstate != "25P02":
            self._last_error, self._last_raised = known, error
        if classify(known) in (ErrorKind.LOCKED, ErrorKind.DEADLINE, ErrorKind.TRANSIENT):
            self._fatal_error = self._fatal_error or known

    def _refuse(self) -> NoReturn:
        self._fatal_error = self._fatal_error or self._last_error or _ended()
        raise _ended()

    def _failure(self, error: BaseException | None) -> DatabaseError:
        status = self._driver.info.transaction_status
        if self._has_ended or status == TransactionStatus.IDLE:
            return _ended()
        if status == TransactionStatus.UNKNOWN:
            return DatabaseError("the connection was lost")
        if self._fatal_error:
            return self._fatal_error
        cause, is_aborted = getattr(error, "orig", error), status == TransactionStatus.INERROR
        if is_aborted and isinstance(cause, psycopg.Error) and cause.sqlstate not in (None, "25P02"):
            return translate(cause)
        # An error raised out of a savepoint leaves the transaction usable, but is still reported as the
        # server's.
        if self._last_error and (is_aborted or error is None or cause is self._last_raised):
            return self._last_error
        if error is None:
            caught = DatabaseError("the handler caught an error that had failed its transaction", "38000")
            return caught if is_aborted else _ended()
        if isinstance(error, Misuse):
            return DatabaseError(str(error), "55000")
        return DatabaseError(f"{type(error).__name__}: {error}".replace("\0", " ")[:1000], "38000")


class Misuse(Exception):
    """A bug in the handler, as opposed to an error caused by a row."""


def _ended() -> DatabaseError:
    return DatabaseError(
        "a handler cannot commit, roll back or close its batch; return to commit, raise to roll back, "
        "and use `with batch.connection.transaction():` for a savepoint",
        "2D000",
    )


class GuardedCursor(psycopg.Cursor[Any]):
    def __init__(self, connection: psycopg.Connection[Any], *, guard: Guard, **options: Any) -> None:
        super().__init__(connection, **options)
        self._guard = guard

    def execute(self, *args: Any, **options: Any) -> Self:
        with self._guard.statement():
            super().execute(*args, **options)
        self._guard.count(self)
        return self

    def executemany(self, *args: Any, **options: Any) -> None:
        with self._guard.statement(is_many=True):
            super().executemany(*args, **options)
        self._guard.count(self)
