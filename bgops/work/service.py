"""Work that is fed by marks, and goes on beside the operations in rounds of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from bgops.db.session import Connection
from bgops.errors import Error

# How soon an idle service notices a new mark.
POLL = 0.5


@dataclass(frozen=True)
class Round:
    is_idle: bool  # nothing is running here, and nothing was found to start
    wait: float = POLL


class Service(ABC):
    problem: Error | None = None  # a mistake that it works around, and that the exit code reports

    @abstractmethod
    def begin(self, connection: Connection) -> None:
        """On each new connection, after which anything may have been lost or committed."""

    @abstractmethod
    def round(self, connection: Connection, *, stopping: bool, thorough: bool) -> Round:
        """A thorough round looks everywhere, not only where there was work lately."""
