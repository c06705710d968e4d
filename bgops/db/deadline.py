"""One deadline for all the statements of a transaction."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from bgops.db.quoting import milliseconds
from bgops.db.session import Connection, Reply, Result, Session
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

    @contextmanager
    def paused(self) -> Iterator[Connection]:
        """For statements that lock no row. Their time does not count."""
        began = time.monotonic()
        yield self.connection
        self.extend(time.monotonic() - began)

    def limit(self) -> str:
        left = milliseconds(self.remaining())
        if not left or not self.connection.has_waiting:
            return f"SET LOCAL statement_timeout = {left}"
        # The statements before it in the same message will have used some of that.
        used = "1000 * extract(epoch FROM clock_timestamp() - statement_timestamp())"
        return f"SELECT set_config('statement_timeout', greatest({left} - {used}, 1)::int::text, true)"

    def run(self, text: str) -> Result:
        return self.connection.run(f"{self.limit()}; {text}")

    def later(self, text: str) -> Reply:
        return self.connection.later(f"{self.limit()}; {text}")

    def send(self) -> None:
        self.connection.send()
