"""What the orchestrator needs of any kind of work, and what it gives that work to run in."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from bgops.db.quoting import milliseconds
from bgops.db.session import Connection, Result, Session
from bgops.errors import DatabaseError
from bgops.keys.key import Range
from bgops.keys.walk import Step


class Timed(Session):
    """A batch's transaction. `statement_timeout` restarts with each statement, so each gets what remains."""

    def __init__(self, connection: Connection, deadline: float) -> None:
        self.connection = connection
        self._ends_at = time.monotonic() + deadline

    def remaining(self) -> float:
        if (seconds := self._ends_at - time.monotonic()) <= 0:
            raise DatabaseError("the batch reached its deadline", "57014")
        return seconds

    def extend(self, seconds: float) -> None:
        self._ends_at += seconds

    def limit(self) -> str:
        return f"SET LOCAL statement_timeout = {milliseconds(self.remaining())}"

    def run(self, text: str) -> Result:
        return self.connection.run(f"{self.limit()}; {text}")


class Hold(Exception):
    """The work must wait for what the message names."""


class Work(ABC):
    first_size: int | None = None  # where each slot's sizing starts, if not from the usual size

    @abstractmethod
    def run(self, transaction: Timed, step: Step, conditions: Sequence[str]) -> int:
        """Does the work on the rows that the conditions select between them, and returns the rows changed."""

    @abstractmethod
    def sql(self, condition: str) -> str:
        """A statement whose planning takes the table locks that the work takes."""

    def look_ahead(self, span: Range, rows: int) -> Step | None:
        """Work that reads elsewhere does so here, before the transaction, and says how far it got."""
        return None

    def close(self) -> None:
        return

    def stuck_after(self, deadline: float) -> float:
        """How long a batch may go on where no timeout of the server's reaches, before it is given up."""
        return math.inf
