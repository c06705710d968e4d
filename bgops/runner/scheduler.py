"""One database's scheduler in one process: picks due operations, and starts a thread for each slot that it takes.

`modes` has a subclass for each way of running.
"""

import logging
import math
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar

from bgops.config import Database
from bgops.db.errors import ErrorKind, classify, skip_if_locked
from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.executor import statuses
from bgops.executor.context import RunnerContext
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.planning import kinds, starting
from bgops.planning.imported import Imported
from bgops.runner.connections import Connections
from bgops.runner.picker import Picker
from bgops.runner.problems import Problems
from bgops.runner.services import Services
from bgops.runner.slot_threads import SlotThreads
from bgops.runner.upkeep import Task, Upkeep
from bgops.schema.version import require_schema
from bgops.store import control, slots
from bgops.store.slots import QueueState

_POLL = 1.0
_QUICK_POLL = 0.1
_POLL_WHILE_STOPPING = 0.05
_RECOVER_EVERY = 5.0
# A wait for a standby is still believed for this long after the renewal that should have confirmed it was due.
_STANDBY_WAIT_LASTS = 5.0
# How long a runner that is not meant to stay up waits for a database that it has lost.
OUTAGE = 120.0


class Scheduler(threading.Thread, ABC):
    longest_outage: ClassVar[float] = OUTAGE

    def __init__(self, database: Database, imported: Imported) -> None:
        super().__init__(name=f"bgops scheduler {database.name}", daemon=True)
        self.database, self._imported = database, imported.within(database)
        self.error: BaseException | None = None
        self.connections = Connections(database.url or "")
        self._id = str(uuid.uuid4())
        self._log = Log(database.name)
        self._wake = threading.Event()
        self._stopping = False
        context = RunnerContext(
            database, self._log, self._imported.code, self._wake.set, kinds.load, starting.start
        )
        self.slot_threads = SlotThreads(context, self.connections)
        self._picker = Picker(context, self._claim)
        self._problems = Problems(self._log)
        self._services = Services(
            database, self._served(), self.connections, self._log, self._problems, self._wake.set
        )
        self._upkeep = Upkeep(
            self._upkeep_tasks(), self.connections, self._log, self._problems, self._wake.set
        )
        self._active_at = 0.0  # when it last did something that may have given the services work
        self._renew_at = self._recovered_at = -math.inf
        self._standby_wait_until = -math.inf
        self._failures = 0
        self._reached_at: float | None = None

    @abstractmethod
    def _served(self) -> Imported:
        """The registries and reconcilers that it works."""

    @abstractmethod
    def _upkeep_tasks(self) -> Sequence[Task]: ...

    @abstractmethod
    def _is_done(self, *, is_busy: bool) -> bool:
        """Asked at the end of each pass. It is busy while it has a slot, more to try, or upkeep under way."""

    def _only(self) -> Collection[int] | None:
        """The operations that it may work, or None for any."""
        return None

    def _due(self, connection: Connection, survey: QueueState) -> Sequence[int]:
        return self._picker.pick(connection, survey, self.slot_threads.resting)

    def _observe(self, connection: Connection) -> None:
        """Called in each pass, before anything is picked."""

    def _rest(self, connection: Connection, seconds: float) -> None:
        self._wake.wait(seconds)

    def _sign_off(self, connection: Connection) -> None:
        with connection.transaction(FAST_BOOKKEEPING):
            slots.sign_off(connection, self._id)

    def _report_failure(self, error: BaseException) -> None:
        self._log.event("stopped", logging.ERROR, reason=str(error))

    def stop(self) -> None:
        """Finishes the batches in flight, and hands the work back."""
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        try:
            self._reconnect_until_done()
        except BaseException as error:
            self.error = self.error or error
            self._report_failure(self.error)
            self.slot_threads.stop()
            self._services.stop()
        finally:
            self.connections.close_idle(0)

    def _reconnect_until_done(self) -> None:
        while True:
            try:
                with self.connections.borrow() as connection:
                    self._serve(connection)
                return
            except DatabaseError as error:
                outage = math.inf if self._reached_at is None else time.monotonic() - self._reached_at
                if classify(error) is ErrorKind.LOCKED:
                    outage = 0
                can_leave = self._stopping and not self.slot_threads.slots
                if can_leave and self._reached_at is not None:
                    return
                if can_leave or outage > self.longest_outage:
                    raise
                # The start of an outage is always logged. The real cause, such as an expired password, often follows.
                self._problems.report(self, "unreachable", str(error), always=not self._failures)
                self._failures += 1
            if self._stopping:
                self.slot_threads.stop()
                self._services.stop()
            self._wake.wait(backoff(self._failures, first=0.05, longest=2.0))
            self._wake.clear()

    def _serve(self, connection: Connection) -> None:
        require_schema(connection)
        if self._reached_at is None and self.database.stored:
            with connection.transaction():
                control.configure(connection, self.database.stored)
        self._renew_at = self._recovered_at = -math.inf
        while True:
            self._wake.clear()
            wait = self._pass(connection)
            if self._failures:
                self._problems.clear(self)
                self._log.event("reachable again")
            self._failures, self._reached_at = 0, time.monotonic()
            if wait is None:
                break
            self._rest(connection, wait)
        self._sign_off(connection)

    def _pass(self, connection: Connection) -> float | None:
        """Returns how long to wait for the next pass, or None when it has stopped."""
        self._renew(connection)
        if self.slot_threads:
            self._active_at = time.monotonic()
        if not self.is_waiting_for_standby:
            self.slot_threads.abandon_stuck(connection)
        self.slot_threads.collect(connection)
        self.connections.close_idle()
        self._observe(connection)
        if self._stopping:
            self.slot_threads.stop()
            has_stopped = self._services.stop() and not (self.slot_threads or self._upkeep.is_running)
            return None if has_stopped else _POLL_WHILE_STOPPING

        # Upkeep that ends during this pass may have queued work that the pick did not see.
        had_upkeep = self._upkeep.is_running
        survey = self._recover(connection, slots.survey(connection))
        self._services.start()
        had_upkeep |= self._upkeep.start_if_due(survey.now)
        more_to_try = not survey.paused and self._picker.fill(
            connection, survey, self._due(connection, survey), self.slot_threads.resting, self._only()
        )
        if self._is_done(is_busy=bool(self.slot_threads or more_to_try or had_upkeep)):
            self._stopping = True
            return 0
        poll = _QUICK_POLL if self.slot_threads.watch_long_statements(connection) or more_to_try else _POLL
        return max(min(poll, self._upkeep.due_in(survey.now), self._renew_at - time.monotonic()), 0.01)

    def _renew(self, connection: Connection) -> None:
        if (now := time.monotonic()) < self._renew_at:
            return
        with connection.transaction(FAST_BOOKKEEPING):
            require_schema(connection)
            renewal = slots.renew(
                connection, self._id, self.slot_threads.slots, self._imported.code, self._only()
            )
        self._renew_at = now + renewal.renew_in
        self.slot_threads.stop(but=renewal.held)
        if renewal.standby_wait and now > self._standby_wait_until:
            self._log.event("waiting", logging.WARNING, reason=renewal.standby_wait)
        self._standby_wait_until = (
            now + renewal.renew_in + _STANDBY_WAIT_LASTS if renewal.standby_wait else -math.inf
        )

    @property
    def is_waiting_for_standby(self) -> bool:
        """A batch that seems to hang is then only waiting in its COMMIT, and is left alone until the runner stops."""
        return time.monotonic() < self._standby_wait_until and not self._stopping

    def _recover(self, connection: Connection, survey: QueueState) -> QueueState:
        """Takes over from runners that have stopped answering."""
        if not survey.any_expired and time.monotonic() - self._recovered_at < _RECOVER_EVERY:
            return survey
        self._recovered_at = time.monotonic()
        with skip_if_locked(), connection.transaction(FAST_BOOKKEEPING):
            for slot in slots.take_away_expired(connection):
                self._log.event(
                    "lease expired", logging.WARNING, operation=slot["operation_id"], runner=slot["runner"]
                )
            statuses.requeue_abandoned(connection)
        if survey.any_expired:
            self._active_at = time.monotonic()
        with skip_if_locked(), connection.transaction({**FAST_BOOKKEEPING, "lock_timeout": "100ms"}):
            slots.release_late_followers(connection)
        if self._only() is None:
            self._picker.report_missing_code(connection)
        return slots.survey(connection) if survey.any_expired else survey

    def _claim(self, connection: Connection, operation: int, most_slots: int) -> bool:
        with skip_if_locked():
            with connection.transaction(FAST_BOOKKEEPING):
                claimed = statuses.claim(connection, operation, most_slots=most_slots)
            if claimed:
                slot, became_active = claimed
                if became_active:
                    self._log.event("active", operation=operation)
                self.slot_threads.start(slot)
                return True
        return False
