"""One database's scheduler in one process: picks due operations, and hands each to an orchestrator."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

from bgops.config import Database
from bgops.db.failures import Trouble, trouble, unless_busy
from bgops.db.session import LEASING, Connection
from bgops.engine import chores
from bgops.engine.library import Library
from bgops.engine.orchestrator import Surroundings
from bgops.engine.services import Services
from bgops.engine.turns import Connections, Turns
from bgops.errors import DatabaseError, Error
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.pacing.governor import effective, most_slots
from bgops.store import control, operations, schema, slots
from bgops.store.slots import Survey

_POLL = 1.0
_POLL_FOR_ONE = 0.25
_STOPPING = 0.05
_RENEW_EVERY = slots.LEASE_SECONDS / 4
_MEND_EVERY = 5.0
# How long a runner that is not meant to stay up waits for a database that it has lost.
OUTAGE = 120.0
# Some picks may be locked or taken by another runner, so there are a few to spare.
_SPARE_PICKS = 4
_MOST_FRUITLESS_PASSES = 20


@dataclass(frozen=True)
class Goal:
    """By default: work until nothing is due, or every slot is another's."""

    loop: bool = False
    operation: int | None = None  # work only this one, and those that it waits for, until it stops
    watch: Callable[[Connection], None] | None = None  # called on every pass


class Scheduler(threading.Thread):
    def __init__(self, database: Database, goal: Goal, library: Library) -> None:
        super().__init__(name=f"bgops scheduler {database.name}", daemon=True)
        self.database, self._goal = database, goal
        self.error: BaseException | None = None
        self.connections = Connections(database.url or "")
        self._id = str(uuid.uuid4())
        self._log = Log(database.name)
        self._wake = threading.Event()
        self._stopping = False
        self._turns = Turns(
            Surroundings(database, self._log, library, self._wake.set), self.connections, self._wake.set
        )
        self._library, self._handlers = library, library.names
        self._unfit: set[int] = set()  # operations that this process's code cannot do
        self._line: list[int] | None = None if goal.operation is None else [goal.operation]
        # A runner for one operation leaves registries alone. It does refresh, as a sweep waits for that.
        served = library if goal.operation is None else replace(library, registries={})
        self._services = Services(database, served, self.connections, self._log, self._wake.set)
        self._active_at = 0.0  # when it last did something that may have given the services work
        self._renewed_at = self._mended_at = -math.inf
        self._is_doing_chores = False
        self._chores_at = 0.0
        self._fruitless = 0
        self._failures = 0
        self._well_at: float | None = None

    def stop(self) -> None:
        """Finishes the batches in flight, and hands the work back."""
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        try:
            self._serve()
            if not self._goal.loop and self._line is None:
                self.error = self._services.problem
        except BaseException as error:
            self.error = error
            if self._line is None:
                self._log.event("stopped", logging.ERROR, reason=str(error))
            self._turns.stop()
            self._services.stop()
        finally:
            self.connections.close_idle(0)

    def _serve(self) -> None:
        while True:
            try:
                with self.connections.borrow() as connection:
                    self._attend(connection)
                return
            except DatabaseError as error:
                waited = math.inf if self._well_at is None else time.monotonic() - self._well_at
                if trouble(error) is Trouble.LOCKED:
                    waited = 0
                if self._stopping and not self._turns.slots and self._well_at is not None:
                    return
                if (self._stopping and not self._turns.slots) or (not self._goal.loop and waited > OUTAGE):
                    raise
                if not self._failures:
                    self._log.event("unreachable", logging.WARNING, reason=str(error))
                self._failures += 1
            if self._stopping:
                self._turns.stop()
                self._services.stop()
            self._wake.wait(backoff(self._failures, first=0.05, longest=2.0))
            self._wake.clear()

    def _attend(self, connection: Connection) -> None:
        schema.require(connection)
        if self._well_at is None and self.database.stored:
            with connection.transaction():
                control.configure(connection, self.database.stored)
        self._renewed_at = self._mended_at = -math.inf
        while True:
            self._wake.clear()
            wait = self._pass(connection)
            if self._failures:
                self._log.event("reachable again")
            self._failures, self._well_at = 0, time.monotonic()
            if wait is None:
                break
            self._wake.wait(wait)
        with connection.transaction(LEASING):
            slots.sign_off(connection, self._id)

    def _pass(self, connection: Connection) -> float | None:
        """Returns how long to wait for the next pass, or None when the goal is reached."""
        self._renew(connection)
        services_idle_at = self._services.idle_at()
        if self._turns:
            self._active_at = time.monotonic()
        self._turns.collect(connection)
        self.connections.close_idle()
        if self._goal.watch:
            self._goal.watch(connection)
        due_in_line = self._follow_line(connection)
        if self._stopping:
            self._turns.stop()
            return None if self._services.stop() and not (self._turns or self._is_doing_chores) else _STOPPING

        was_doing_chores = self._is_doing_chores
        survey = self._mend(connection, slots.survey(connection))
        self._services.start()
        was_doing_chores |= self._start_chores(survey)
        more_to_try = not survey.paused and self._fill(connection, survey, due_in_line)
        if not (self._turns or more_to_try or was_doing_chores or self._goal.loop or self._goal.operation):
            if services_idle_at > self._active_at:
                self._stopping = True
                return 0
            self._services.ask(self._active_at)
        waits = [_POLL if self._line is None else _POLL_FOR_ONE, 0.1 if more_to_try else math.inf]
        waits += [] if self._is_doing_chores else [max(self._chores_at - survey.now, 0.01)]
        return min(waits)

    def _renew(self, connection: Connection) -> None:
        if time.monotonic() - self._renewed_at > _RENEW_EVERY:
            self._renewed_at = time.monotonic()
            with connection.transaction(LEASING):
                held = slots.renew(connection, self._id, self._turns.slots, self._handlers, self._line)
            self._turns.stop(but=held)

    def _follow_line(self, connection: Connection) -> list[int] | None:
        """With one operation as the goal: which of it and its predecessors are due."""
        if self._goal.operation is None:
            return None
        line = operations.line(connection, self._goal.operation)
        if self._goal.operation not in line or not all(status.goes_on for status, _ in line.values()):
            self._stopping = True
        if self._line != list(line):
            self._line, self._renewed_at = list(line), -math.inf
        return [operation for operation, (_, is_due) in line.items() if is_due]

    def _mend(self, connection: Connection, survey: Survey) -> Survey:
        """Takes over from runners that have stopped answering."""
        if not survey.any_expired and time.monotonic() - self._mended_at < _MEND_EVERY:
            return survey
        self._mended_at = time.monotonic()
        with unless_busy(), connection.transaction(LEASING):
            for slot in slots.take_away_expired(connection):
                self._log.event(
                    "lease expired", logging.WARNING, operation=slot["operation_id"], runner=slot["runner"]
                )
            slots.requeue_abandoned(connection)
        if survey.any_expired:
            self._active_at = time.monotonic()
        with unless_busy(), connection.transaction({**LEASING, "lock_timeout": "100ms"}):
            slots.release_stragglers(connection)
        for row in slots.missing_handlers(connection, self._handlers) if self._line is None else ():
            self._leave(row["id"], f"this runner has not imported {row['handler']}")
        return slots.survey(connection) if survey.any_expired else survey

    def _fill(self, connection: Connection, survey: Survey, due: list[int] | None) -> bool:
        """Gives every due operation a slot, and only then any a second. Returns whether to try again soon."""
        free, resting = survey.capacity - survey.used_slots, self._turns.resting
        if due is None:
            limit = max(free, 0) + len(resting) + len(self._unfit) + _SPARE_PICKS
            due = slots.pick(connection, survey.partitions, limit, self._handlers)
        missed = False
        for operation in due:
            if operation in resting or not self._can_do(connection, operation):
                continue
            if free <= 0:
                with unless_busy(), connection.transaction(LEASING):
                    slots.want(connection)
                return False
            if self._claim(connection, operation, 1):
                free -= 1
                self._fruitless = 0
            else:
                missed = True
        if free > 0 and survey.used_slots:
            self._add_slots(connection, free)
        self._fruitless = self._fruitless + 1 if missed else 0
        return any(operation in resting for operation in due) or (
            missed and self._fruitless < _MOST_FRUITLESS_PASSES
        )

    def _add_slots(self, connection: Connection, free: int) -> None:
        """One more for each that can use it. A slot that carves a job asks for another pass."""
        for row in slots.could_use_more(connection, self._handlers):
            if row["id"] in self._turns.resting or (self._line is not None and row["id"] not in self._line):
                continue
            if not self._can_do(connection, row["id"]):
                continue
            most = most_slots(
                effective(row["defaults"], self.database.defaults, row["options"]), row["canary_passed"]
            )
            if free and row["slots"] < most:
                free -= self._claim(connection, row["id"], int(min(most, row["slots"] + free)))

    def _can_do(self, connection: Connection, operation: int) -> bool:
        """A runner on older code may have a handler of the same name that takes other arguments."""
        if operation not in self._unfit and (self._handlers or self._line):
            record = operations.load(connection, operation)
            if why := self._library.misfit(record.definition):
                self._leave(operation, why)
                if record.handler in self._handlers:
                    with unless_busy(), connection.transaction(LEASING):
                        operations.set_misfit(connection, operation, f"a runner with other code: {why}")
        return operation not in self._unfit

    def _leave(self, operation: int, why: str) -> None:
        if operation not in self._unfit:
            self._unfit.add(operation)
            self._log.event("left queued", logging.WARNING, operation=operation, reason=why)
        # There may be no other runner to wait for.
        self._stopping |= self._line is not None

    def _claim(self, connection: Connection, operation: int, most: int) -> bool:
        with unless_busy():
            with connection.transaction(LEASING):
                slot = slots.claim(connection, operation, most_slots=most)
            if slot:
                if slot.starts_work:
                    self._log.event("active", operation=operation)
                self._turns.start(slot)
                return True
        return False

    def _start_chores(self, survey: Survey) -> bool:
        """They have a thread of their own, as waiting for a user's table here would let leases run out."""
        if self._is_doing_chores or survey.now < self._chores_at:
            return False
        self._is_doing_chores = True
        threading.Thread(target=self._do_chores, args=[survey.now], name="bgops chores", daemon=True).start()
        return True

    def _do_chores(self, now: float) -> None:
        self._chores_at = now + _MEND_EVERY
        try:
            with self.connections.borrow() as connection:
                self._chores_at = chores.do(
                    connection,
                    self.database,
                    self._log,
                    now,
                    ticks=self._library if self._line is None else None,
                )
        except Error as error:
            self._log.event("chores postponed", logging.WARNING, reason=str(error))
        finally:
            self._is_doing_chores = False
            self._wake.set()
