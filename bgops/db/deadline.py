"""One deadline for all the statements of a transaction."""

import time

from bgops.db.quoting import milliseconds
from bgops.db.session import Connection, Result, Session
from bgops.errors import DatabaseError


class DeadlineSession(Session):
    """Gives each statement the time that remains, because `statement_timeout` restarts with each one."""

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
