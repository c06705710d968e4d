"""Sorts the server's errors by what can be done about them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from bgops.errors import DatabaseError


class Trouble(Enum):
    BAD_ROW = auto()
    LOCKED = auto()
    DEADLINE = auto()
    DENIED = auto()
    PASSING = auto()
    FATAL = auto()


# By SQLSTATE, or else by its class.
_TROUBLES = {
    "21": Trouble.BAD_ROW,  # a subquery gave several rows
    "22": Trouble.BAD_ROW,
    "23": Trouble.BAD_ROW,
    "38000": Trouble.BAD_ROW,  # raised in a handler
    "44": Trouble.BAD_ROW,  # WITH CHECK OPTION
    "P0": Trouble.BAD_ROW,  # raised in PL/pgSQL
    "54000": Trouble.BAD_ROW,  # too large for its index
    "55P03": Trouble.LOCKED,
    "57014": Trouble.DEADLINE,
    "42501": Trouble.DENIED,
    "08": Trouble.PASSING,
    "25006": Trouble.PASSING,  # read-only, as after a failover
    "25P03": Trouble.PASSING,  # idle in a transaction for too long
    "25P04": Trouble.PASSING,  # transaction_timeout
    "40": Trouble.PASSING,
    "53": Trouble.PASSING,  # out of disk, memory or connections
    "57": Trouble.PASSING,  # terminated, shutting down, starting up
}


def trouble(error: DatabaseError) -> Trouble:
    return _TROUBLES.get(error.sqlstate) or _TROUBLES.get(error.sqlstate[:2], Trouble.FATAL)


def is_mistake(error: DatabaseError) -> bool:
    """Whether the fault lies in what was sent, so that sending it again later cannot help."""
    return trouble(error) in (Trouble.BAD_ROW, Trouble.DENIED, Trouble.FATAL)


def is_busy(error: DatabaseError) -> bool:
    """Whether another transaction's lock was in the way."""
    return error.sqlstate in ("55P03", "40P01")


@contextmanager
def unless_busy() -> Iterator[None]:
    """For work that a later pass does again: losing a lock to someone else is no error."""
    try:
        yield
    except DatabaseError as error:
        if not is_busy(error):
            raise


def without_values(error: DatabaseError) -> str:
    """The error as a log may have it. Messages about rows quote their values."""
    return f"SQLSTATE {error.sqlstate}" if trouble(error) is Trouble.BAD_ROW else str(error)


def translate(error: BaseException) -> DatabaseError:
    """The same error from psycopg or psycopg2, less its DETAIL, which repeats whole rows."""
    diagnostics = getattr(error, "diag", None)
    if diagnostics is not None and diagnostics.sqlstate:
        return DatabaseError(
            diagnostics.message_primary or "", diagnostics.sqlstate, diagnostics.message_hint
        )
    return DatabaseError(str(error).strip().partition("\n")[0] or "the connection was lost")


def with_hint(error: DatabaseError) -> str:
    return f"{error} ({error.hint})" if error.hint else str(error)
