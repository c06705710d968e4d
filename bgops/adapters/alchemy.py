"""Runs SQLAlchemy inside a transaction that it does not own, and renders its statements as plain SQL."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg import sql
from sqlalchemy import orm

from bgops.adapters import asyncpg_text, callers
from bgops.errors import InvalidStatement


class BorrowedConnection:
    """Lends a psycopg connection to SQLAlchemy, which can then neither end its transaction nor close it."""

    def __init__(self, driver: psycopg.Connection[Any]) -> None:
        self._driver = driver
        self.on_rollback: Callable[[], None] = lambda: None
        self.engine = sa.create_engine(
            "postgresql+psycopg://", creator=lambda: self, poolclass=sa.StaticPool, use_native_hstore=False
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def cursor(self, *args: Any, **options: Any) -> Any:
        """SQLAlchemy needs tuples and `%(name)s`, whatever the connection's factories are."""
        options = {"row_factory": psycopg.rows.tuple_row, **options}
        if self._driver.cursor_factory is psycopg.RawCursor:
            return psycopg.Cursor(self._driver, **options)
        return self._driver.cursor(*args, **options)

    def add_notice_handler(self, _: object) -> None:
        pass

    def commit(self) -> None:
        pass

    def rollback(self) -> None:
        self.on_rollback()

    def close(self) -> None:
        pass


class BatchSession(orm.Session):
    """A session that flushes its changes when it closes, because only the batch decides what commits."""

    def close(self) -> None:
        if self.is_active:
            self.flush()
        super().close()


@dataclass(frozen=True)
class Rendered:
    text: str
    # The text without the values that `onupdate` or `default` computes. They differ on every call, so a repeated
    # enqueue would look like different work.
    lasting: str


_EVENT = "a Session event {}; pass session.connection() instead, and write any criteria into the statement"


class _Caught(Exception):
    def __init__(self, text: str, values: Mapping[str, Any], computed: set[str]) -> None:
        self.text, self.values, self.computed = text, values, computed


def render(connection: Any, statement: Any) -> Rendered:
    """The SQL that the caller's own `execute` would send, with its values written in.

    The statement is stopped just short of the server, so type decorators, `onupdate`, schema translation
    and a Session's added criteria all apply exactly as they would.
    """
    is_copy = isinstance(statement, sa.Insert) and statement.select is not None
    if not is_copy and not isinstance(statement, sa.Update | sa.Delete | sa.TextClause):
        raise InvalidStatement(
            "the work must be SQL text, an update(), a delete(), an insert().from_select() or a @bgops.handler, "
            f"not {type(statement).__name__}"
        )
    if callers.is_django(connection):
        raise InvalidStatement(
            "a SQLAlchemy statement needs a SQLAlchemy connection; pass one, or give SQL text"
        )
    if isinstance(connection, psycopg.Connection):
        with BorrowedConnection(connection).engine.connect() as lent:
            return render(lent, statement)
    bind = callers.bound(connection, statement)

    def catch(_: Any, cursor: Any, text: str, values: Any, context: Any, __: Any) -> None:
        # An event or an `onupdate` may look something up first.
        if context is None or context.compiled is None or context.compiled.statement.is_select:
            return
        cursor.close()
        if not context.execution_options.get("bgops"):
            raise InvalidStatement(_EVENT.format("runs other SQL along with the statement"))
        computed = [*(context.compiled.update_prefetch or ()), *(context.compiled.insert_prefetch or ())]
        keys = {column.key for column in computed}
        if bind.dialect.driver == "asyncpg":
            raise _Caught(*_with_names(text, values, context.compiled), keys)
        raise _Caught(text, values, keys)

    sa.event.listen(bind, "before_cursor_execute", catch)
    try:
        connection.execute(statement, execution_options={"synchronize_session": False, "bgops": True})
    except _Caught as caught:
        driver = None if bind.dialect.driver == "asyncpg" else bind.connection.driver_connection
        constants = {name: _constant(driver, name, value) for name, value in caught.values.items()}
        return Rendered(
            caught.text % constants, caught.text % (constants | dict.fromkeys(caught.computed, "NULL"))
        )
    except sa.exc.SQLAlchemyError as error:
        cause = getattr(error, "orig", None) or error
        raise InvalidStatement(f"SQLAlchemy cannot turn the statement into SQL: {cause}") from None
    finally:
        sa.event.remove(bind, "before_cursor_execute", catch)
    raise InvalidStatement(_EVENT.format("answered the statement itself"))


def _with_names(text: str, values: Any, compiled: Any) -> tuple[str, dict[str, Any]]:
    """Turns asyncpg's `$1` into `%(name)s`. The items of an IN list have no names, and are numbered last."""
    late = compiled.post_compile_params | compiled.literal_execute_params
    names = [name for name in compiled.positiontup or () if compiled.binds.get(name) not in late]
    named = {}

    def placeholder(number: int, rest: str) -> str:
        name = names[number - 1] if number <= len(names) else ""
        name, value = name if name.isidentifier() else f"${number}", values[number - 1]
        # asyncpg reads a naive time in this machine's zone, where the server would use the session's.
        has_zone = rest.startswith("::TIMESTAMP WITH TIME ZONE")
        named[name] = value.astimezone() if has_zone and isinstance(value, datetime) else value
        return f"%({name})s"

    return asyncpg_text.replace_parameters(text.replace("%", "%%"), placeholder), named


def _constant(driver: Any, name: str, value: Any) -> str:
    """Renders a value as SQL, with the type that the driver would give it.

    psycopg2 already sends values as text in the statement, so its own rendering is used.
    """
    try:
        if driver is not None and not hasattr(driver, "adapters"):
            from psycopg2.extensions import encodings  # type: ignore[import-untyped]

            with driver.cursor() as cursor:
                return str(cursor.mogrify("%s", [value]).decode(encodings[driver.encoding]))
        # Bare digits would be read as another type, and `n / Decimal(2)` would drop its remainder.
        cast = "::float8" if isinstance(value, float) else "::numeric" if isinstance(value, Decimal) else ""
        # The brackets make a following cast apply to a minus sign too.
        return f"({sql.Literal(value).as_string(driver)}){cast}"
    except Exception as error:
        raise InvalidStatement(f"the value of {name} cannot be written as SQL: {error}") from None
