"""The threads that hold one process's slots in one database."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from bgops.db.errors import is_permanent, skip_if_locked
from bgops.db.session import Connection
from bgops.errors import DatabaseError, Error, UnknownOperation
from bgops.executor import statuses
from bgops.executor.context import RunnerContext
from bgops.executor.orchestrator import Orchestrator
from bgops.pacing.clock import backoff
from bgops.runner.connections import Connections
from bgops.steps.stops import Failure, StopReason
from bgops.store import leftovers, slots
from bgops.store.slots import Slot
from bgops.waits import Hold, WaitKind

# After yielding a slot, a process leaves the operation alone for longer than another takes to notice the slot.
_REST_AFTER_YIELD = 1.2
# After this many transient errors with no batch in between, the operation is held, so that it says why.
_ERRORS_BEFORE_HOLD = 6
_HOLD_AFTER_ERRORS = 3.0
_MOST_STUCK_THREADS = 3


class SlotThread(threading.Thread):
    """Works an operation for as long as it holds one slot."""

    def __init__(self, slot: Slot, context: RunnerContext, connections: Connections) -> None:
        super().__init__(name=slot.tag, daemon=True)
        self.slot, self._context, self._connections = slot, context, connections
        self._stop_asked = threading.Event()
        self._connection: Connection | None = None
        self.orchestrator: Orchestrator | None = None
        self.reason: StopReason = None
        self.error: Error | None = None  # what kept it from giving up its slot by itself
        self.is_over = False

    def run(self) -> None:
        try:
            with self._connections.borrow() as connection:
                self._connection = connection
                try:
                    self.orchestrator = Orchestrator(connection, self.slot, self._context, self._stop_asked)
                    self.reason = self.orchestrator.work()
                    statuses.release(
                        connection,
                        self.slot,
                        self.reason,
                        self._context,
                        made_progress=self.orchestrator.made_progress,
                    )
                    # The operation may have been cancelled, and its sweep then had to wait for this slot.
                    leftovers.sweep(connection)
                finally:
                    self._connection = None
        except Error as error:
            self.error = error
        except Exception as error:
            self.error = Error(f"this is a bug in bgops, please report it: {error!r}")
            self.reason = Failure(
                str(self.error), f"a bug in bgops: {type(error)}", fix=None, quotes_server=True
            )
        finally:
            self.is_over = True
            self._context.wake_scheduler()

    def stop(self) -> None:
        """Lets a batch finish, but cancels a long statement such as a vacuum."""
        self._stop_asked.set()
        self.interrupt()

    def interrupt(self) -> None:
        if (connection := self._connection) and connection.is_interruptible:
            connection.cancel()


class SlotThreads:
    """Only the scheduler's thread uses this."""

    def __init__(self, context: RunnerContext, connections: Connections) -> None:
        self._context, self._connections = context, connections
        self._threads: list[SlotThread] = []
        self._errors: Counter[int] = Counter()
        self._stuck: Counter[int] = Counter()
        self._resting_until: dict[int, float] = {}
        self.completed = 0

    def __len__(self) -> int:
        return len(self._threads)

    @property
    def slots(self) -> list[str]:
        return [thread.slot.id for thread in self._threads if not thread.is_over]

    @property
    def resting(self) -> Collection[int]:
        """Operations that this process leaves alone for a moment."""
        self._resting_until = {key: at for key, at in self._resting_until.items() if at > time.monotonic()}
        return self._resting_until

    def start(self, slot: Slot) -> None:
        self._threads.append(SlotThread(slot, self._context, self._connections))
        self._threads[-1].start()

    def stop(self, *, but: Collection[str] = ()) -> None:
        for thread in self._threads:
            if thread.slot.id not in but:
                thread.stop()

    def watch_long_statements(self, connection: Connection) -> bool:
        """Cancels those that have been paused, or that DDL is waiting behind. Returns whether any is under way."""
        busy = [
            each for each in self._threads if each.orchestrator and each.orchestrator.is_in_long_statement
        ]
        for thread in busy:
            if slots.should_stop(connection, thread.slot):
                thread.interrupt()
        return bool(busy)

    def abandon_stuck(self, connection: Connection) -> None:
        for thread in self._threads:
            if not thread.is_over and thread.orchestrator and time.monotonic() > thread.orchestrator.stuck_at:
                self._abandon(thread, slots.blocked_by(connection, thread.slot))

    def collect(self, connection: Connection) -> None:
        """Forgets the threads that have ended, and gives back any slots that they could not."""
        for thread in [thread for thread in self._threads if thread.is_over]:
            operation, orchestrator = thread.slot.operation, thread.orchestrator
            if thread.error is None or (orchestrator and orchestrator.batches):
                self._errors.pop(operation, None)
            if orchestrator and orchestrator.has_made_way:
                self._resting_until[operation] = time.monotonic() + _REST_AFTER_YIELD
            if thread.error:
                self._release_after_error(connection, thread, thread.error)
            self.completed += thread.error is None
            self._threads.remove(thread)

    def _abandon(self, thread: SlotThread, blocked: int | None) -> None:
        """A thread cannot be killed, but its transaction can, so nothing that it does later will commit."""
        operation = thread.slot.operation
        self._stuck[operation] += 1
        thread.error = DatabaseError(
            "its handler did not return in time, so the batch was rolled back", "57014"
        )
        # A write through a second connection goes ahead once the batch ends, so trying again would repeat it.
        if blocked:
            thread.reason = Failure(
                f"{thread.error}. Process {blocked} was waiting for the batch's locks. If the handler writes through a "
                "second connection, it is waiting for itself, and that write will commit outside the batch",
                fix="Use batch.connection or batch.session() instead, and check those rows",
            )
        elif self._stuck[operation] >= _MOST_STUCK_THREADS:
            thread.reason = Failure(
                str(thread.error), fix="Fix the handler, or raise --batch-timeout with bgops tune"
            )
        thread.stop()
        thread.is_over = True

    def _release_after_error(self, connection: Connection, thread: SlotThread, error: Error) -> None:
        operation, reason = thread.slot.operation, thread.reason
        if reason is None and thread.orchestrator:
            reason = thread.orchestrator.cut_short
        self._errors[operation] += 1
        count = self._errors[operation]
        self._resting_until[operation] = time.monotonic() + backoff(count, first=0.05, longest=2.0)
        if reason is None:
            self._context.log.event("interrupted", logging.WARNING, operation=operation, reason=str(error))
            if count >= _ERRORS_BEFORE_HOLD or not isinstance(error, DatabaseError) or is_permanent(error):
                reason = Hold(WaitKind.ERROR, str(error), _HOLD_AFTER_ERRORS)
        # If this fails, the lease runs out by itself.
        with skip_if_locked(), suppress(UnknownOperation):
            with connection.transaction():
                slots.terminate(connection, thread.slot)
            statuses.release(connection, thread.slot, reason, self._context)
