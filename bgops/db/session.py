"""One way to send SQL, whether the connection is bgops's own or a caller's.

Nothing here outlives a transaction on the server, so PgBouncer in transaction mode needs no configuring.
"""

import math
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from bgops.db import urls
from bgops.db.errors import translate
from bgops.db.queries import query
from bgops.db.quoting import identifier, set_local
from bgops.errors import DatabaseError, InvalidOption

Row = dict[str, Any]

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_UNDO_SAVEPOINT = "ROLLBACK TO SAVEPOINT bgops; RELEASE SAVEPOINT bgops"
# In a message, this ends the statements of each reply.
_END = "bgops_end"

# The settings for transactions on bgops's own tables. The idle timeout releases their locks if a runner
# freezes.
BOOKKEEPING: Mapping[str, object] = {
    "idle_in_transaction_session_timeout": "5s",
    "lock_timeout": "2s",
    "statement_timeout": "10s",
}

# The settings for writes that may be lost in a crash. That is safe, because the commit of any later batch
# flushes them first.
FAST_BOOKKEEPING: Mapping[str, object] = {**BOOKKEEPING, "synchronous_commit": "off"}

# For writes that must not hang, holding their locks, while a synchronous standby is silent. A standby that is
# promoted without them has lost only the latest change of status, and any later batch's commit waits for them.
LOCAL_BOOKKEEPING: Mapping[str, object] = {**BOOKKEEPING, "synchronous_commit": "local"}


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    count: int


class Reply:
    """The result of SQL that is sent with its connection's next message. Reading it sends that message."""

    def __init__(self, send: Callable[[], object]) -> None:
        self._send = send
        self.received: Result | None = None

    @property
    def result(self) -> Result:
        if self.received is None:
            self._send()
        assert self.received, "its transaction has been rolled back"
        return self.received

    @property
    def rows(self) -> list[Row]:
        return self.result.rows

    @property
    def value(self) -> Any:
        return next(iter(self.rows[0].values()))


class Session(ABC):
    """Queries return only text, numbers, booleans, arrays and JSON, which no setting or driver alters."""

    @abstractmethod
    def run(self, text: str) -> Result:
        """Sends one or more statements, and returns the result of the last."""

    def later(self, text: str) -> Reply:
        """Like `run`, but inside a transaction it may wait for the next message. An error is then raised there."""
        reply = Reply(lambda: None)
        reply.received = self.run(text)
        return reply

    def send(self) -> None:  # noqa: B027
        """Sends what is waiting."""

    def rows(self, name: str, /, **values: object) -> list[Row]:
        return self.run(query(name, **values)).rows

    def row(self, name: str, /, **values: object) -> Row | None:
        return next(iter(self.rows(name, **values)), None)

    def one(self, name: str, /, **values: object) -> Row:
        return self.rows(name, **values)[0]

    def value(self, name: str, /, **values: object) -> Any:
        return next(iter((self.row(name, **values) or {}).values()), None)

    def atomic(self) -> AbstractContextManager[None]:
        """Runs the block in a savepoint, so that an error undoes it and leaves the transaction usable."""
        return self._savepoint(keep=True)

    def rolled_back(self) -> AbstractContextManager[None]:
        """A savepoint that is always rolled back, and with it the settings and locks taken inside."""
        return self._savepoint(keep=False)

    @contextmanager
    def _savepoint(self, *, keep: bool) -> Iterator[None]:
        self.run("SAVEPOINT bgops")
        try:
            yield
            self.send()
        except BaseException:
            with suppress(DatabaseError):
                self.run(_UNDO_SAVEPOINT)
            raise
        self.run("RELEASE SAVEPOINT bgops" if keep else _UNDO_SAVEPOINT)


class Connection(Session):
    """A connection that bgops opened."""

    def __init__(self, url: str) -> None:
        url = url.renew() if isinstance(url, urls.Renewable) else url
        parameters, self._role = urls.split_role(urls.parameters(url))
        try:
            self.driver = psycopg.Connection.connect(
                psycopg.conninfo.make_conninfo(**parameters),
                autocommit=True,
                prepare_threshold=None,
            )
        except psycopg.ProgrammingError as error:
            raise InvalidOption(f"the database URL is malformed: {error}") from None
        except (psycopg.Error, UnicodeError) as error:
            cause = str(translate(error)).removeprefix("connection failed: ")
            way_out = "" if url else "; to name a database, set DATABASE_URL or give --url"
            raise DatabaseError(f"cannot connect: {cause}{way_out}", "08001") from None
        self.reply_timeout = math.inf
        self.is_interruptible = False
        self.messages, self.fastest_reply = 0, math.inf  # the second is about the network's round trip
        self._overdue_at = math.inf
        self._waiting: list[tuple[str, Reply]] = []
        try:
            is_direct = self.value("catalog.begin_session", pid=self.driver.info.backend_pid, role=self._role)
            # A direct connection now has the role. Behind a pooler, each transaction must set it.
            if is_direct:
                self._role = None
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.driver.close()

    def run(self, text: str) -> Result:
        if text.startswith("ROLLBACK"):
            self._waiting = []
        with self._reply(text) as cursor:
            while cursor.nextset():
                pass
            return _result(cursor)

    def later(self, text: str) -> Reply:
        reply = Reply(self.send)
        self._waiting.append((text, reply))
        return reply

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def send(self) -> None:
        if self._waiting:
            text, reply = self._waiting.pop()
            reply.received = self.run(text)

    def commit_after(self, text: str) -> Row:
        """Sends statements and COMMIT in one message, and returns the one row of the last statement."""
        with self._reply(f"{text}; COMMIT") as cursor:
            rows: list[Row] = []
            while True:
                rows = cursor.fetchall() if _has_columns(cursor) else rows
                if not cursor.nextset():
                    return rows[0]

    @contextmanager
    def _reply(self, text: str) -> Iterator[psycopg.Cursor[Row]]:
        """Gives the cursor at the first statement of the text, which is sent after any that are waiting."""
        sent_at, waiting, self._waiting = time.monotonic(), self._waiting, []
        text = "".join(f"{each}\n; SELECT 0 AS {_END}; " for each, _ in waiting) + text
        self._overdue_at = sent_at + self.reply_timeout
        try:
            with psycopg.Cursor(self.driver, row_factory=dict_row) as cursor:
                cursor.execute(self._with_role(text).encode())
                for _, reply in waiting:
                    while not (
                        cursor.pgresult and _has_columns(cursor) and cursor.pgresult.fname(0) == _END.encode()
                    ):
                        reply.received = _result(cursor)
                        cursor.nextset()
                    cursor.nextset()
                yield cursor
        except psycopg.Error as error:
            raise translate(error) from None
        except UnicodeEncodeError:
            raise InvalidOption("an argument is not valid text; set the terminal to UTF-8") from None
        finally:
            self._overdue_at = math.inf
            self.messages += 1
            self.fastest_reply = min(self.fastest_reply, time.monotonic() - sent_at)

    @property
    def _needs_role(self) -> bool:
        return self._role is not None and not self.in_transaction

    def _with_role(self, text: str) -> str:
        """The statements of one message share a transaction, and a BEGIN among them keeps that one open.

        The role therefore covers all of the text, and ends before a pooler can lend the backend to anyone else.
        """
        return f"SET LOCAL ROLE {identifier(self._role or '')}; {text}" if self._needs_role else text

    @contextmanager
    def without_transaction_role(self) -> Iterator[None]:
        """For a statement such as VACUUM, which cannot be in a transaction and so cannot have its role."""
        role, self._role = self._role, None
        try:
            yield
        finally:
            self._role = role

    def first_row(self, text: str) -> tuple[Any, ...] | None:
        """Runs a user's query. Asking for binary results makes the server refuse a second statement."""
        if self._needs_role:
            with self.transaction():
                return self.first_row(text)
        try:
            return self.driver.execute(text.encode(), binary=True).fetchone()
        except psycopg.ProgrammingError as error:
            raise (
                translate(error) if error.sqlstate else DatabaseError("it is not a query", "42601")
            ) from None
        except psycopg.Error as error:
            raise translate(error) from None

    @property
    def in_transaction(self) -> bool:
        return self.driver.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)

    @contextmanager
    def transaction(
        self, *settings: Mapping[str, object], read_only: bool = False, lazily: bool = False
    ) -> Iterator[None]:
        """Opens a READ COMMITTED transaction, whatever the server's default. The body may send COMMIT.

        With `lazily`, BEGIN goes with the body's first message.
        """
        begin = f"{BEGIN} READ ONLY" if read_only else BEGIN
        try:
            self.later("; ".join([begin, *map(set_local, settings or [LOCAL_BOOKKEEPING])]))
            if not lazily:
                self.send()
            yield
            if self.in_transaction and not read_only:
                self.run("COMMIT")
        finally:
            self._waiting = []
            if self.in_transaction:
                with suppress(DatabaseError):
                    self.run("ROLLBACK")

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Disables the reply timeout for a statement that may take hours.

        A stopping runner may cancel the statement, so cancelling it must lose nothing.
        """
        reply_timeout, self.reply_timeout, self.is_interruptible = self.reply_timeout, math.inf, True
        try:
            yield
        finally:
            self.reply_timeout, self.is_interruptible = reply_timeout, False

    def abort(self) -> None:
        """Shuts down the socket to end a wait for a reply that may never come. Call from another thread."""
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self.driver.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)

    def abort_if_overdue(self) -> None:
        if time.monotonic() > self._overdue_at:
            self.abort()

    def cancel(self) -> None:
        """Asks the server to cancel the running statement. Call it from another thread."""
        with suppress(psycopg.Error):
            self.driver.cancel_safe(timeout=2)


def _result(cursor: psycopg.Cursor[Row]) -> Result:
    return Result(cursor.fetchall() if _has_columns(cursor) else [], cursor.rowcount)


def _has_columns(cursor: psycopg.Cursor[Row]) -> bool:
    """`cursor.description` also tells, but builds an object for each column."""
    return bool(cursor.pgresult and cursor.pgresult.nfields)
