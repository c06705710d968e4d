"""Services: work that is driven by marks and runs in rounds, alongside the operations."""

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
    problem: Error | None = None  # an error that did not stop the service, but sets the exit code

    @abstractmethod
    def begin(self, connection: Connection) -> None:
        """Called on each new connection. The old one's last transaction may or may not have committed."""

    @abstractmethod
    def round(self, connection: Connection, *, stopping: bool, thorough: bool) -> Round:
        """Runs one round. With `thorough`, it checks for all work, not only where there was some recently."""
