"""What `check` reports, and how a test's warnings and errors become findings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from bgops.db.errors import with_hint
from bgops.errors import DatabaseError, Error
from bgops.pacing.protocol import Blocker
from bgops.text import one_line, redact


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILURE = "failure"


@dataclass(frozen=True)
class Finding:
    database: str | None
    subject: str
    level: Level
    message: str

    @classmethod
    def of(cls, database: str | None, subject: str, level: Level, message: str = "") -> "Finding":
        return cls(database, subject, level, one_line(redact(message)))


class Report:
    """The findings about one database, or about the config and imports if it has no name."""

    def __init__(self, database: str | None = None) -> None:
        self._database = database
        self._warned: set[str] = set()
        self.findings: list[Finding] = []

    @contextmanager
    def about(self, subject: str, worst: Level = Level.FAILURE) -> Iterator[list[str]]:
        """The body adds warnings to the list. A `Blocker` among them is a failure, and so is an error.

        A warning about the server would come again with each operation, so it is given only once.
        """
        warnings: list[str] = []
        try:
            yield warnings
        except Error as error:
            warnings.append(Blocker(_with_fix(error)))
            self._warned.discard(warnings[-1])
        if not warnings:
            self._add(subject, Level.OK)
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._add(subject, worst if isinstance(warning, Blocker) else Level.WARNING, warning)

    def _add(self, subject: str, level: Level, message: str = "") -> None:
        self.findings.append(Finding.of(self._database, subject, level, message))


def _with_fix(error: Error) -> str:
    if not isinstance(error, DatabaseError):
        return str(error)
    if error.sqlstate == "42501":
        return f"{with_hint(error)}; grant this role the right, or connect as one that has it"
    if error.sqlstate.startswith("08"):
        return f"{error}; check the URL, and that the server is up and lets this role in"
    if error.sqlstate.startswith("42"):
        return f"{with_hint(error)}; restore what is missing, or correct or cancel the work"
    return with_hint(error)
