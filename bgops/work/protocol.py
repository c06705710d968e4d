"""What the orchestrator needs of any kind of work, and what it gives that work to run in."""

import time
from collections.abc import Sequence
from typing import Protocol

from bgops.db.quoting import milliseconds
from bgops.db.session import Connection, Result, Session
from bgops.errors import DatabaseError


class Timed(Session):
    """A batch's transaction. `statement_timeout` restarts with each statement, so each gets what remains."""

    def __init__(self, connection: Connection, deadline: float) -> None:
        self.connection = connection
        self._ends_at = time.monotonic() + deadline

    def limit(self) -> str:
        remaining = self._ends_at - time.monotonic()
        if remaining <= 0:
            raise DatabaseError("the batch reached its deadline", "57014")
        return f"SET LOCAL statement_timeout = {milliseconds(remaining)}"

    def run(self, text: str) -> Result:
        return self.connection.run(f"{self.limit()}; {text}")


class Work(Protocol):
    def run(self, transaction: Timed, conditions: Sequence[str]) -> int:
        """Does the work on the rows that the conditions select between them, and returns the rows changed."""

    def sql(self, condition: str) -> str:
        """A statement whose planning takes the table locks that the work takes."""
