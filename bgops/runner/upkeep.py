"""Runs a scheduler's periodic tasks. Any runner may run them, and none is the leader."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from bgops.db.session import Connection
from bgops.log import Log
from bgops.runner.connections import Connections
from bgops.runner.problems import Problems, as_error

# A task is given the database's time, and returns the time at which it next has something to do.
Task: TypeAlias = Callable[[Connection, Log, float], float]

_RETRY_AFTER = 5.0


class Upkeep:
    """The tasks have their own thread, because waiting for a user's table must not let leases run out."""

    def __init__(
        self,
        tasks: Sequence[Task],
        connections: Connections,
        log: Log,
        problems: Problems,
        on_end: Callable[[], None],
    ) -> None:
        self._tasks, self._connections, self._log, self._on_end = tasks, connections, log, on_end
        self._due_at = 0.0 if tasks else math.inf
        self._problems = problems
        self.is_running = False

    def due_in(self, now: float) -> float:
        return math.inf if self.is_running else self._due_at - now

    def start_if_due(self, now: float) -> bool:
        if self.due_in(now) > 0:
            return False
        self.is_running = True
        threading.Thread(target=self._run, args=[now], name="bgops upkeep", daemon=True).start()
        return True

    def _run(self, now: float) -> None:
        try:
            self._due_at = min(self._try(number, now) for number in range(len(self._tasks)))
        finally:
            self.is_running = False
            self._on_end()

    def _try(self, number: int, now: float) -> float:
        """One task's error must not stop the others."""
        try:
            with self._connections.borrow() as connection:
                due_at = self._tasks[number](connection, self._log, now)
        except Exception as error:
            self._problems.report(number, "upkeep postponed", str(as_error(error)))
            return now + _RETRY_AFTER
        self._problems.clear(number)
        return due_at
