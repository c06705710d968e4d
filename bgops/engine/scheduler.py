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
from bgops.engine.imported import Imported
from bgops.engine.orchestrator import Surroundings
from bgops.engine.picking import Picker
from bgops.engine.services import Services
from bgops.engine.turns import Connections, Turns
from bgops.errors import DatabaseError, Error
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.store import control, operations, schema, slots
from bgops.store.slots import Survey

_POLL = 1.0
# While a runner waits for one operation that it is not working itself.
_POLL_FOR_ONE = 0.25
_WATCH_EVERY = 0.25
_STOPPING = 0.05
_MEND_EVERY = 5.0
# How long a runner that is not meant to stay up waits for a database that it has lost.
OUTAGE = 120.0


@dataclass(frozen=True)
class Goal:
    """By default: work until nothing is due, or every slot is another's."""

    loop: bool = False
    operation: int | None = None  # work only this one, and those that it waits for, until it stops
    watch: Callable[[Connection], None] | None = None  # called a few times a second
    one_slot: bool = False  # give that operation one turn, if it can have one now
    hand_over: Callable[[str, int], None] | None = None  # work nothing, and pass each pick to this


class Scheduler(threading.Thread):
    def __init__(self, database: Database, goal: Goal, imported: Imported) -> None:
        super().__init__(name=f"bgops scheduler {database.name}", daemon=True)
        self.database, self._goal = database, goal
        self.error: BaseException | None = None
        self.connections = Connections(database.url or "")
        self._id = str(uuid.uuid4())
        self._log = Log(database.name)
        self._wake = threading.Event()
        self._stopping = False
        self._imported = imported
        around = Surroundings(database, self._log, imported, self._wake.set)
        self.turns = Turns(around, self.connections, self._wake.set)
        self._picker = Picker(around, self._claim)
        self._has_claimed = False
        # With one operation as the goal: it and its predecessors, and whether each is due.
        self._line = None if goal.operation is None else {goal.operation: False}
        # Such a runner leaves registries alone. It does refresh, as a sweep waits for that.
        served = imported if goal.operation is None else replace(imported, registries={})
        served = Imported() if goal.one_slot else served
        self._services = Services(database, served, self.connections, self._log, self._wake.set)
        self._active_at = 0.0  # when it last did something that may have given the services work
        self._renewed_at = self._mended_at = -math.inf
        self._is_doing_chores = False
        self._chores_at = math.inf if goal.one_slot else 0.0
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
            self.turns.stop()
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
                if self._stopping and not self.turns.slots and self._well_at is not None:
                    return
                if (self._stopping and not self.turns.slots) or (not self._goal.loop and waited > OUTAGE):
                    raise
                if not self._failures:
                    self._log.event("unreachable", logging.WARNING, reason=str(error))
                self._failures += 1
            if self._stopping:
                self.turns.stop()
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
            self._rest(connection, wait)
        # One that hands its picks over stands for the fleet until its lease ends, and the next has come by then.
        if not self._goal.hand_over:
            with connection.transaction(LEASING):
                slots.sign_off(connection, self._id)

    def _rest(self, connection: Connection, seconds: float) -> None:
        ends_at = time.monotonic() + seconds
        while self._goal.watch and ends_at - time.monotonic() > _WATCH_EVERY:
            if self._wake.wait(_WATCH_EVERY):
                return
            self._goal.watch(connection)
        self._wake.wait(ends_at - time.monotonic())

    def _pass(self, connection: Connection) -> float | None:
        """Returns how long to wait for the next pass, or None when the goal is reached."""
        self._renew(connection)
        services_idle_at = self._services.idle_at()
        if self.turns:
            self._active_at = time.monotonic()
        self.turns.collect(connection)
        self.connections.close_idle()
        if self._goal.watch:
            self._goal.watch(connection)
        self._follow_line(connection)
        if self._stopping:
            self.turns.stop()
            return None if self._services.stop() and not (self.turns or self._is_doing_chores) else _STOPPING

        was_doing_chores = self._is_doing_chores
        survey = self._mend(connection, slots.survey(connection))
        self._services.start()
        was_doing_chores |= self._start_chores(survey)
        more_to_try = not survey.paused and self._picker.fill(
            connection, survey, self.turns.resting, self._line
        )
        if self._goal.one_slot and not self.turns:
            return None
        if not (self.turns or more_to_try or was_doing_chores or self._goal.loop or self._goal.operation):
            if services_idle_at > self._active_at:
                self._stopping = True
                return 0
            self._services.ask(self._active_at)
        waits = [
            _POLL if self._line is None or self.turns else _POLL_FOR_ONE,
            0.1 if more_to_try else math.inf,
        ]
        waits += [] if self._is_doing_chores else [max(self._chores_at - survey.now, 0.01)]
        return min(waits)

    def _renew(self, connection: Connection) -> None:
        if time.monotonic() - self._renewed_at > slots.RENEW_EVERY:
            self._renewed_at = time.monotonic()
            with connection.transaction(LEASING):
                held = slots.renew(connection, self._id, self.turns.slots, self._imported.names, self._line)
            self.turns.stop(but=held)

    def _follow_line(self, connection: Connection) -> None:
        if self._goal.operation is None or self._line is None:
            return
        line = operations.line(connection, self._goal.operation)
        # Where this code cannot do one of them, there may be no other runner to wait for.
        if self._picker.unfit or not operations.can_go_on(line):
            self._stopping = True
        if self._line.keys() != line.keys():
            self._renewed_at = -math.inf
        self._line = {operation: is_due for operation, (_, is_due) in line.items()}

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
        if self._line is None:
            self._picker.report_missing_handlers(connection)
        return slots.survey(connection) if survey.any_expired else survey

    def _claim(self, connection: Connection, operation: int, most: int) -> bool:
        if self._goal.hand_over:
            self._goal.hand_over(self.database.name, operation)
            return True
        if self._goal.one_slot and self._has_claimed:
            return False
        with unless_busy():
            with connection.transaction(LEASING):
                slot = slots.claim(connection, operation, most_slots=most)
            if slot:
                if slot.starts_work:
                    self._log.event("active", operation=operation)
                self.turns.start(slot)
                self._has_claimed = True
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
                    ticks=self._imported if self._line is None else None,
                )
        except Error as error:
            self._log.event("chores postponed", logging.WARNING, reason=str(error))
        finally:
            self._is_doing_chores = False
            self._wake.set()
