"""The threads in which a scheduler's registries and reconcilers run, each with a connection of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable

from bgops.config import Database
from bgops.db.errors import is_permanent, without_values
from bgops.errors import DatabaseError, Error
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.planning.imported import Imported
from bgops.runner.connections import Connections
from bgops.runner.problems import Problems, as_error
from bgops.steps.service import Service

# Waiting this long lets one transaction record items that finish at nearly the same time.
_GATHER = 0.001


class ServiceThread(threading.Thread):
    service: Service

    def __init__(
        self, label: dict[str, str], connections: Connections, problems: Problems, on_idle: Callable[[], None]
    ) -> None:
        super().__init__(name=f"bgops {label}", daemon=True)
        self._label, self._connections, self._problems, self._on_idle = label, connections, problems, on_idle
        self.wake = threading.Event()
        self.idle_at = -math.inf  # when the last round began, if it was a full check and found no work
        self.busy_at = -math.inf  # when it last did work, which may have marked another service's items
        self.is_asked = False
        self.is_stopping = False
        self.error: Error | None = None

    def run(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                self._serve()
                return
            except Exception as raised:
                # A bug in bgops must not kill this thread while the runner still looks healthy.
                error = as_error(raised)
                failures = 1 if time.monotonic() - began > 10 else failures + 1
                is_persistent = not isinstance(error, DatabaseError) or is_permanent(error)
                self._problems.report(
                    self,
                    "stopped",
                    without_values(error) if isinstance(error, DatabaseError) else str(error),
                    # Each service that needs a person is named, even if another has the same error.
                    always=is_persistent and str(error) != str(self.error),
                    level=logging.ERROR if is_persistent else logging.WARNING,
                    fields=self._label,
                )
                self.error = error
                if is_persistent:
                    self.idle_at = math.inf
                    self._on_idle()
            self.wake.clear()
            if self.is_stopping:
                return
            self.wake.wait(backoff(failures, first=1.0 if is_persistent else 0.05, longest=5.0))

    def _serve(self) -> None:
        with self._connections.borrow() as connection:
            self.service.begin(connection)
            while True:
                self.wake.clear()
                began, thorough, self.is_asked = time.monotonic(), self.is_asked, False
                stopping = self.is_stopping
                done = self.service.round(connection, stopping=stopping, thorough=thorough)
                self.error = None
                self._problems.clear(self)
                was_idle = self.idle_at > -math.inf
                if not done.is_idle:
                    self.idle_at, self.busy_at = -math.inf, time.monotonic()
                elif stopping:
                    return
                elif thorough or not was_idle:
                    self.idle_at = began if thorough else 0.0
                    self._on_idle()
                if self.wake.wait(done.wait):
                    time.sleep(_GATHER)


class Services:
    def __init__(
        self,
        database: Database,
        imported: Imported,
        connections: Connections,
        log: Log,
        problems: Problems,
        wake: Callable[[], None],
    ) -> None:
        self._threads: list[ServiceThread] = []

        for label, make in imported.services(database, log, wake):
            thread = ServiceThread(label, connections, problems, wake)
            thread.service = make(thread.wake.set)
            self._threads.append(thread)

    def start(self) -> None:
        for thread in self._threads:
            if thread.ident is None:
                thread.start()

    def stop(self) -> bool:
        """Asks the services to stop, and returns whether all have stopped."""
        for thread in self._threads:
            if not thread.is_stopping:
                thread.is_stopping = True
                thread.wake.set()
        return not any(thread.is_alive() for thread in self._threads)

    def idle_at(self) -> float:
        """Returns the time since which every service has been idle."""
        idle_at = min(
            (thread.idle_at for thread in self._threads if thread.is_alive() or not thread.ident),
            default=math.inf,
        )
        return idle_at if idle_at > self._busy_at() else -math.inf

    def _busy_at(self) -> float:
        return max((thread.busy_at for thread in self._threads), default=-math.inf)

    def ask(self, since: float) -> None:
        """Once all services seem idle, asks each for a full check, unless it did one since any activity."""
        if any(thread.idle_at == -math.inf for thread in self._threads):
            return
        for thread in self._threads:
            if thread.idle_at <= max(since, self._busy_at()):
                thread.is_asked = True
                thread.wake.set()

    @property
    def problem(self) -> Error | None:
        return next(filter(None, (thread.error or thread.service.problem for thread in self._threads)), None)
