"""One adapter over a caller's connection, so that what bgops does is part of the caller's transaction."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from psycopg.types.json import set_json_loads

from bgops.adapters import asyncpg_text
from bgops.config import DEFAULT_DATABASE
from bgops.db import urls
from bgops.db.errors import translate
from bgops.db.session import Result, Session
from bgops.errors import DatabaseError, InvalidOption

if TYPE_CHECKING:
    import sqlalchemy as sa
    from sqlalchemy import orm

Connectable: TypeAlias = "psycopg.Connection[Any] | sa.Connection | orm.Session | orm.scoped_session[Any]"

_ASYNC = (
    "bgops is synchronous. Through SQLAlchemy's AsyncConnection or AsyncSession, write: "
    "await conn.run_sync(lambda sync_conn: bgops.enqueue(sync_conn, ...))"
)
_FAILED = "the connection's transaction has already failed; roll it back first"
_ENCODING = "the connection's encoding cannot carry this text; connect with client_encoding=UTF8"


class Caller(Session):
    driver: Any  # the psycopg, psycopg2 or asyncpg connection underneath
    database_name = DEFAULT_DATABASE

    def _is_in_autocommit(self) -> bool:
        """Whether the next statement would commit by itself. Raises if none can be sent."""
        status = self.driver.info.transaction_status
        if status == TransactionStatus.INERROR:
            raise DatabaseError(_FAILED, "25P02")
        if getattr(self.driver.info, "pipeline_status", False):
            raise InvalidOption("the connection is in pipeline mode; call bgops outside the pipeline")
        return bool(self.driver.autocommit and status == TransactionStatus.IDLE)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Joins the caller's transaction, or opens one if the caller is in autocommit and has none."""
        if not self._is_in_autocommit():
            yield
            return
        self.run("BEGIN")
        try:
            yield
        except BaseException:
            with suppress(DatabaseError):
                self.run("ROLLBACK")
            raise
        self.run("COMMIT")

    def conninfo(self) -> str:
        """Returns a connection string that opens another connection like this one."""
        info = self.driver.info
        given = info.get_parameters() if hasattr(info, "get_parameters") else dict(info.dsn_parameters)
        # psycopg2 may bring another libpq, with parameters that this one lacks.
        parameters = self._with_role(urls.known_to_libpq(given))
        return psycopg.conninfo.make_conninfo(**parameters, password=info.password or None)

    def _with_role(self, parameters: dict[str, Any]) -> dict[str, Any]:
        role = self.run("SELECT nullif(current_user, session_user)::text AS role").rows[0]["role"]
        return (
            parameters | {"options": urls.with_role(parameters.get("options", ""), role)}
            if role
            else parameters
        )


class _Psycopg(Caller):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.driver = connection

    def run(self, text: str) -> Result:
        try:
            with psycopg.Cursor(self.driver, row_factory=dict_row) as cursor:
                # The caller's connection may load JSON in its own way. Django's leaves it as text.
                set_json_loads(json.loads, cursor)
                cursor.execute(text.encode(self.driver.info.encoding), prepare=False)
                return Result(cursor.fetchall() if cursor.description else [], cursor.rowcount)
        except psycopg.Error as error:
            raise translate(error) from None
        except UnicodeEncodeError:
            raise InvalidOption(_ENCODING) from None


class _SQLAlchemy(Caller):
    def __init__(self, connection: "sa.Connection") -> None:
        if connection.dialect.driver not in ("psycopg", "psycopg2", "asyncpg"):
            raise InvalidOption(
                f"bgops needs PostgreSQL through psycopg, psycopg2 or asyncpg, not {connection.dialect.driver}; "
                "use a postgresql+psycopg:// URL"
            )
        if connection.closed:
            raise InvalidOption("the connection is closed; call bgops inside the block that holds it open")
        self._connection = connection
        self.driver = connection.connection.driver_connection

    def run(self, text: str) -> Result:
        from sqlalchemy.exc import DBAPIError

        try:
            result = self._connection.exec_driver_sql(text, execution_options={"no_parameters": True})
        except DBAPIError as error:
            raise self._translate(error.orig or error) from None
        except UnicodeEncodeError:
            raise InvalidOption(_ENCODING) from None
        rows = [dict(zip(result.keys(), row, strict=True)) for row in result] if result.returns_rows else []
        return Result(rows, result.rowcount)

    def _translate(self, error: BaseException) -> DatabaseError:
        return translate(error)


class _Asyncpg(_SQLAlchemy):
    """Works only inside `run_sync`."""

    def run(self, text: str) -> Result:
        # asyncpg prepares whatever it sends, so it takes one statement at a time.
        result = Result([], 0)
        for statement in asyncpg_text.statements(text):
            result = super().run(statement)
        return result

    def _translate(self, error: BaseException) -> DatabaseError:
        cause: Any = error.__cause__
        if getattr(cause, "sqlstate", None):
            return DatabaseError(cause.message or str(cause), cause.sqlstate, cause.hint)
        return translate(error)

    def _is_in_autocommit(self) -> bool:
        adapter: Any = self._connection.connection.dbapi_connection
        return bool(adapter.autocommit and not self.driver.is_in_transaction())

    def conninfo(self) -> str:
        """asyncpg does not tell its parameters, so they come from the engine's URL."""
        url = self._connection.engine.url
        query = {"sslmode" if name == "ssl" else name: value for name, value in url.query.items()}
        text = url.set(query=urls.known_to_libpq(query)).render_as_string(hide_password=False)
        return psycopg.conninfo.make_conninfo(**self._with_role(urls.parameters(text)))


def _of_django(connection: Any) -> Caller:
    from django.db import Error

    if connection.vendor != "postgresql":
        raise InvalidOption(
            f"bgops needs PostgreSQL, and the database {connection.alias!r} is {connection.display_name}; "
            "use an alias whose ENGINE is django.db.backends.postgresql"
        )
    if connection.needs_rollback:
        raise DatabaseError(_FAILED, "25P02")
    try:
        # A backend may prepare the session whenever a cursor is made, as django-tenants sets the search path.
        connection.cursor().close()
    except Error as error:
        raise translate(error) from None
    caller = _Psycopg(connection.connection)
    caller.database_name = connection.alias
    return caller


def _is(value: object, module: str, *names: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], name) for name in names)
    )


def is_engine(value: object) -> bool:
    return _is(value, "sqlalchemy", "Engine")


def is_django(connection: object) -> bool:
    return _is(connection, "django.utils.connection", "ConnectionProxy") or _is(
        connection, "django.db.backends.base.base", "BaseDatabaseWrapper"
    )


def is_session(connection: object) -> bool:
    return _is(connection, "sqlalchemy.orm", "Session", "scoped_session")


def bound(connection: Any, statement: Any = None) -> Any:
    """Flushes a Session and returns its Connection for the statement. Returns anything else unchanged."""
    if not is_session(connection):
        return connection
    from sqlalchemy.exc import UnboundExecutionError

    connection.flush()
    try:
        return connection.connection(bind_arguments={"clause": statement})
    except UnboundExecutionError:
        raise InvalidOption("the Session has no single engine; pass the Connection to use instead") from None


def adapt(connection: Any, statement: Any = None) -> Caller:
    connection = bound(connection, statement)
    if isinstance(connection, psycopg.Connection):
        return _Psycopg(connection)
    if _is(connection, "sqlalchemy", "Connection"):
        return (_Asyncpg if connection.dialect.driver == "asyncpg" else _SQLAlchemy)(connection)
    if is_django(connection):
        return _of_django(connection)
    if isinstance(connection, psycopg.AsyncConnection) or any(
        kind.__module__.startswith(("sqlalchemy.ext.asyncio", "asyncpg")) for kind in type(connection).__mro__
    ):
        raise InvalidOption(_ASYNC)
    if is_engine(connection):
        raise InvalidOption("that is an Engine; write `with engine.begin() as conn:` and pass conn")
    raise InvalidOption(
        "the first argument must be a psycopg 3 connection, a SQLAlchemy Connection or Session, or Django's, "
        f"not {type(connection).__module__}.{type(connection).__name__}"
    )
