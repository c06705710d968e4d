"""A process's schedulers, one for each database, so that a slow database does not delay the others."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from bgops.runner.scheduler import Scheduler

_TICK = 0.5


class Runner:
    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = schedulers
        self.signal: int | None = None
        self._is_stopped = False

    def run(self, seconds: float = math.inf) -> dict[str, BaseException]:
        """Returns the error that ended each database's scheduler early, if any did."""
        ends_at = time.monotonic() + seconds
        with self._signals():
            for scheduler in self._schedulers:
                scheduler.start()
            while alive := [scheduler for scheduler in self._schedulers if scheduler.is_alive()]:
                remaining = ends_at - time.monotonic()
                if remaining <= 0 or all(scheduler.error for scheduler in self._schedulers):
                    self.stop()
                    ends_at = math.inf
                for scheduler in alive:
                    if not scheduler.is_waiting_for_standby:
                        scheduler.connections.abort_overdue()
                alive[0].join(min(max(remaining, 0), _TICK))
        return {scheduler.database.name: scheduler.error for scheduler in self._schedulers if scheduler.error}

    def run_embedded(self, seconds: float = math.inf) -> dict[str, BaseException]:
        """For a process with signal handlers of its own. They are called once the batch has ended."""
        try:
            return self.run(seconds)
        finally:
            self.stop()
            if self.signal:
                signal.raise_signal(self.signal)

    def stop(self) -> None:
        # A signal handler may call this while it is under way, and must not wait for its locks.
        was_stopped, self._is_stopped = self._is_stopped, True
        for scheduler in () if was_stopped else self._schedulers:
            scheduler.stop()

    @contextmanager
    def _signals(self) -> Iterator[None]:
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        earlier = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # A second Ctrl-C does not wait for the batch. That is safe, as any crash is.
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
        self.stop()
