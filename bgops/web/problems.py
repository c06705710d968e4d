"""What to call an error that keeps a page from being shown."""

from dataclasses import dataclass

from bgops.db.errors import ErrorKind, classify
from bgops.errors import (
    Conflict,
    DatabaseError,
    Error,
    NoAccess,
    NotInstalled,
    OtherVersion,
    Refused,
    UnknownOperation,
)


@dataclass(frozen=True)
class ErrorPage:
    code: int
    title: str
    badge: str = ""

    @property
    def is_down(self) -> bool:
        return self is _DOWN


_DOWN = ErrorPage(503, "The database is down", "down")
_NO_ACCESS = ErrorPage(503, "A grant is missing", "no access")
_BY_CLASS: dict[type[Error], ErrorPage] = {
    UnknownOperation: ErrorPage(404, "Not found"),
    Conflict: ErrorPage(409, "Refused"),
    NoAccess: _NO_ACCESS,
    OtherVersion: ErrorPage(503, "bgops is of another version", "other version"),
    NotInstalled: ErrorPage(503, "bgops is not installed", "not installed"),
    Refused: ErrorPage(400, "Refused", "refused"),
}
_BY_KIND = {
    ErrorKind.TRANSIENT: _DOWN,
    ErrorKind.DENIED: _NO_ACCESS,
    ErrorKind.LOCKED: ErrorPage(503, "A table is locked", "locked"),
    ErrorKind.DEADLINE: ErrorPage(503, "The database is too slow", "slow"),
}
_OTHER = ErrorPage(503, "The database gave an error", "error")


def problem_of(error: Error) -> ErrorPage:
    if isinstance(error, DatabaseError):
        return _BY_KIND.get(classify(error), _OTHER)
    return next((problem for cls, problem in _BY_CLASS.items() if isinstance(error, cls)), _OTHER)
