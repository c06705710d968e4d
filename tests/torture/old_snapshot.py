"""A transaction that stays open, as a long report does, so that no dead row can be cleared away."""

import time
from contextlib import suppress

import psycopg

from tests.support import Database


class OldSnapshot:
    def __init__(self) -> None:
        self._connection: psycopg.Connection | None = None
        self._taken_at = 0.0
        self.taken = 0
        self.longest_seconds = 0.0

    def keep(self, db: Database) -> None:
        """Takes a new one if the last was lost with its server. It locks no table."""
        if self._connection is not None:
            with suppress(psycopg.OperationalError):
                self._connection.execute("SELECT")
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - self._taken_at)
                return
        self._connection = db.connect()
        self._connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        self._taken_at = time.monotonic()
        self.taken += 1
