"""Classifies the server's errors by how they should be handled."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from bgops.errors import DatabaseError, Denied, InvalidStatement

# The SQLSTATE of a guard that is met only once an operation runs.
REFUSED = "BG002"


class ErrorKind(Enum):
    BAD_ROW = auto()
    LOCKED = auto()
    DEADLINE = auto()
    DENIED = auto()
    TRANSIENT = auto()
    FATAL = auto()


# An error is looked up by its full SQLSTATE first, and then by its two-character class.
_KINDS = {
    "21": ErrorKind.BAD_ROW,  # a subquery gave several rows
    "22": ErrorKind.BAD_ROW,
    "23": ErrorKind.BAD_ROW,
    "38000": ErrorKind.BAD_ROW,  # raised in a handler
    "44": ErrorKind.BAD_ROW,  # WITH CHECK OPTION
    "P0": ErrorKind.BAD_ROW,  # raised in PL/pgSQL
    "54000": ErrorKind.BAD_ROW,  # too large for its index
    "55P03": ErrorKind.LOCKED,
    "57014": ErrorKind.DEADLINE,
    "42501": ErrorKind.DENIED,
    "08": ErrorKind.TRANSIENT,
    "25006": ErrorKind.TRANSIENT,  # read-only, as after a failover
    "25P03": ErrorKind.TRANSIENT,  # idle in a transaction for too long
    "25P04": ErrorKind.TRANSIENT,  # transaction_timeout
    "40": ErrorKind.TRANSIENT,
    "53": ErrorKind.TRANSIENT,  # out of disk, memory or connections
    "57": ErrorKind.TRANSIENT,  # terminated, shutting down, starting up
}


def classify(error: DatabaseError) -> ErrorKind:
    return _KINDS.get(error.sqlstate) or _KINDS.get(error.sqlstate[:2], ErrorKind.FATAL)


def is_permanent(error: DatabaseError) -> bool:
    """Returns whether the error is caused by what was sent, so that a retry cannot help."""
    return classify(error) in (ErrorKind.BAD_ROW, ErrorKind.DENIED, ErrorKind.FATAL)


def is_lock_conflict(error: DatabaseError) -> bool:
    """Whether another transaction's lock was in the way."""
    return error.sqlstate in ("55P03", "40P01")


@contextmanager
def skip_if_locked() -> Iterator[None]:
    """Ignores a lock timeout or deadlock. Use it for work that a later pass retries."""
    try:
        yield
    except DatabaseError as error:
        if not is_lock_conflict(error):
            raise


def without_values(error: DatabaseError) -> str:
    """Returns text that is safe to log: only the SQLSTATE for errors about rows, which quote values."""
    return f"SQLSTATE {error.sqlstate}" if classify(error) is ErrorKind.BAD_ROW else str(error)


def translate(error: BaseException) -> DatabaseError:
    """Converts a psycopg or psycopg2 error. The DETAIL is dropped, because it can contain whole rows."""
    diagnostics = getattr(error, "diag", None)
    if diagnostics is not None and diagnostics.sqlstate:
        return DatabaseError(
            diagnostics.message_primary or "",
            diagnostics.sqlstate,
            diagnostics.message_hint,
            has_context=bool(diagnostics.context),
        )
    return DatabaseError(str(error).strip().partition("\n")[0] or "the connection was lost")


def with_hint(error: DatabaseError) -> str:
    return f"{error} ({error.hint})" if error.hint else str(error)


@contextmanager
def as_refusal(opening: str = "the server rejects the statement") -> Iterator[None]:
    """Reports an error in the user's statement as a refusal."""
    try:
        yield
    except DatabaseError as error:
        if not is_permanent(error):
            raise
        refusal = Denied if classify(error) is ErrorKind.DENIED else InvalidStatement
        raise refusal(f"{opening}: {with_hint(error)}") from None
