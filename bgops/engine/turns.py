"""The threads that hold one process's slots in one database, and the connections that they share."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bgops.db.failures import is_mistake, unless_busy
from bgops.db.session import Connection
from bgops.engine import endings
from bgops.engine.orchestrator import Orchestrator, Surroundings
from bgops.errors import DatabaseError, Error, UnknownOperation
from bgops.pacing.clock import backoff
from bgops.store import slots
from bgops.store.operations import Ending, Status
from bgops.store.slots import Slot

_IDLE_SECONDS = 10.0
_PATIENCE = 20.0
# After giving way, a process leaves the slot alone for longer than another takes to notice it.
_COURTESY = 1.2
# An operation that has met this many passing errors with no batch in between is held, so that it says why.
_SETBACKS_BEFORE_HOLD = 6
_MOST_STUCK_THREADS = 3


class Connections:
    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Connection]] = []
        self._lent: set[Connection] = set()

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        with self._lock:
            connection = self._idle.pop()[1] if self._idle else None
        connection = connection or Connection(self._url)
        connection.patience = _PATIENCE
        with self._lock:
            self._lent.add(connection)
        try:
            yield connection
        except BaseException:
            # The others lead to the same server, which may have restarted or become a standby.
            connection.close()
            self.close_idle(0)
            raise
        finally:
            with self._lock:
                self._lent.discard(connection)
                if not connection.driver.closed:
                    self._idle.append((time.monotonic(), connection))

    def close_idle(self, longer_than: float = _IDLE_SECONDS) -> None:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0][0] >= longer_than:
                self._idle.pop(0)[1].close()

    def cut_overdue(self) -> None:
        with self._lock:
            for connection in self._lent:
                connection.cut_if_overdue()


class Turn(threading.Thread):
    """One slot's time on one operation."""

    def __init__(
        self, slot: Slot, around: Surroundings, connections: Connections, on_end: Callable[[], None]
    ) -> None:
        super().__init__(name=slot.tag, daemon=True)
        self.slot, self._around, self._connections, self._on_end = slot, around, connections, on_end
        self._stop_asked = threading.Event()
        self._connection: Connection | None = None
        self.orchestrator: Orchestrator | None = None
        self.ending: Ending | None = None
        self.setback: Error | None = None
        self.is_over = False

    def run(self) -> None:
        try:
            with self._connections.borrow() as connection:
                self._connection = connection
                try:
                    self.orchestrator = Orchestrator(connection, self.slot, self._around, self._stop_asked)
                    self.ending = self.orchestrator.work()
                    endings.release(connection, self.slot, self.ending, self._around.log)
                finally:
                    self._connection = None
        except Error as error:
            self.setback = error
        except Exception as error:
            self.setback = Error(f"a fault in bgops itself, which is worth reporting: {error!r}")
            self.ending = Ending(Status.FAILED, str(self.setback), logged=f"a fault in bgops: {type(error)}")
        finally:
            self.is_over = True
            self._on_end()

    def stop(self) -> None:
        """Lets the batch finish. A vacuum may take hours, and loses nothing by being cancelled."""
        self._stop_asked.set()
        if self.orchestrator and self.orchestrator.governor.is_vacuuming and (connection := self._connection):
            connection.cancel()


class Turns:
    """Only the scheduler's thread uses this."""

    def __init__(self, around: Surroundings, connections: Connections, on_end: Callable[[], None]) -> None:
        self._around, self._connections, self._on_end = around, connections, on_end
        self._turns: list[Turn] = []
        self._setbacks: dict[int, int] = {}
        self.completed = 0
        self._stuck: Counter[int] = Counter()
        self._resting_until: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._turns)

    @property
    def slots(self) -> list[str]:
        return [turn.slot.id for turn in self._turns if not turn.is_over]

    @property
    def resting(self) -> dict[int, float]:
        """Operations that this process leaves alone for a moment, and until when."""
        self._resting_until = {key: at for key, at in self._resting_until.items() if at > time.monotonic()}
        return self._resting_until

    def start(self, slot: Slot) -> None:
        self._turns.append(Turn(slot, self._around, self._connections, self._on_end))
        self._turns[-1].start()

    def stop(self, *, but: frozenset[str] | set[str] = frozenset()) -> None:
        for turn in self._turns:
            if turn.slot.id not in but:
                turn.stop()

    def collect(self, connection: Connection) -> None:
        """Forgets the turns that are over, and gives back the slots that they could not."""
        for turn in self._turns:
            if not turn.is_over and turn.orchestrator and time.monotonic() > turn.orchestrator.stuck_at:
                self._abandon(turn)
        for turn in [turn for turn in self._turns if turn.is_over]:
            operation, orchestrator = turn.slot.operation, turn.orchestrator
            if turn.setback is None or (orchestrator and orchestrator.batches):
                self._setbacks.pop(operation, None)
            if orchestrator and orchestrator.gave_way:
                self._resting_until[operation] = time.monotonic() + _COURTESY
            if turn.setback:
                self._recover(connection, turn, turn.setback)
            self.completed += turn.setback is None
            self._turns.remove(turn)

    def _abandon(self, turn: Turn) -> None:
        """A thread cannot be killed. Its transaction can, and whatever it does later will not commit."""
        operation = turn.slot.operation
        self._stuck[operation] += 1
        turn.setback = DatabaseError(
            "its handler did not return in time, so the batch was rolled back", "57014"
        )
        if self._stuck[operation] >= _MOST_STUCK_THREADS:
            why = f"{turn.setback}; mend the handler, or give it longer with tune --batch-timeout, and retry"
            turn.ending = Ending(Status.FAILED, why)
        turn.stop()
        turn.is_over = True

    def _recover(self, connection: Connection, turn: Turn, error: Error) -> None:
        operation, ending = turn.slot.operation, turn.ending
        count = self._setbacks[operation] = self._setbacks.get(operation, 0) + 1
        self._resting_until[operation] = time.monotonic() + backoff(count, first=0.05, longest=2.0)
        if ending is None:
            self._around.log.event("interrupted", logging.WARNING, operation=operation, reason=str(error))
            if count >= _SETBACKS_BEFORE_HOLD or not isinstance(error, DatabaseError) or is_mistake(error):
                ending = Ending(Status.HELD, f"an error to pass: {error}", hold=3.0)
        # If this fails, the lease runs out by itself.
        with unless_busy(), suppress(UnknownOperation):
            with connection.transaction():
                slots.terminate(connection, turn.slot)
            endings.release(connection, turn.slot, ending, self._around.log)
