"""The ways of running: for ever, until nothing is due, for one operation, and as Celery tasks."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import ClassVar

from bgops.config import Database
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.planning.imported import Imported
from bgops.runner import recurring, retention
from bgops.runner.notifier import RECEIVER_TIMEOUT, Notifier
from bgops.runner.problems import as_error
from bgops.runner.scheduler import Scheduler
from bgops.runner.upkeep import Task
from bgops.store import operations
from bgops.store.slots import QueueState

_WATCH_EVERY = 0.25
# A Celery worker outlives its task, so the task need not wait for the receiver.
_CELERY_NOTIFIER_WAIT = 0.2


class _Notifying(Scheduler):
    """Sends notifications while it runs, if the config asks for them."""

    # How long its exit may wait for the last of them. Its slots are given up by then.
    notifier_wait: ClassVar[float] = RECEIVER_TIMEOUT + 1

    def run(self) -> None:
        if self.database.notify is None:
            super().run()
            return
        notifier = Notifier(
            self.database.notify, self.connections, self._log, self._problems, self._imported.code
        )
        notifier.start()
        try:
            super().run()
        finally:
            notifier.finish(self.notifier_wait)


class _WholeQueue(_Notifying):
    """Works any operation, registry and reconciler, and fires recurring entries."""

    def _served(self) -> Imported:
        return self._imported

    def _upkeep_tasks(self) -> Sequence[Task]:
        ticks = [recurring.Ticker(self.database, self._imported, entry) for entry in self.database.recurring]
        return [*ticks, retention.rotate_partitions]


class Loop(_WholeQueue):
    """`bgops schedule --loop`, which stays up and waits for work."""

    longest_outage = math.inf

    def _serve(self, connection: Connection) -> None:
        """No error ends it for good, or one database would go unserved while the process looks healthy."""
        try:
            super()._serve(connection)
        except DatabaseError:
            raise
        except Exception as error:
            # The runner exits if no database can be served from the start, as that needs a person.
            if self._reached_at is None:
                self.error = error
            raise DatabaseError(str(as_error(error))) from None

    def _observe(self, connection: Connection) -> None:
        self.error = None

    def _is_done(self, *, is_busy: bool) -> bool:
        return False


class CronPass(_WholeQueue):
    """`bgops schedule`, which exits once nothing is due or other runners have all the slots."""

    _services_idle_at = -math.inf

    def run(self) -> None:
        super().run()
        self.error = self.error or self._services.problem

    def _observe(self, connection: Connection) -> None:
        # This is read before the pick, because a service may queue an operation just before it goes idle.
        self._services_idle_at = self._services.idle_at()

    def _is_done(self, *, is_busy: bool) -> bool:
        if is_busy:
            return False
        if self._services_idle_at > self._active_at:
            return True
        self._services.ask(self._active_at)
        return False


class OneOperation(_Notifying):
    """`bgops run` and `finalize`, which work one operation and its predecessors until it ends or needs a person."""

    # A person or a deploy is waiting for the command.
    notifier_wait = 2.0

    def __init__(
        self,
        database: Database,
        imported: Imported,
        operation: int,
        watch: Callable[[Connection], None] = lambda _: None,
    ) -> None:
        """`watch` is called a few times a second."""
        super().__init__(database, imported)
        self._operation, self._watch = operation, watch
        self._line = {operation: False}  # the operation and its predecessors, and whether each is due

    def _served(self) -> Imported:
        """A sweep waits for its reconciler's refreshes, so those run too."""
        return replace(self._imported, registries={})

    def _upkeep_tasks(self) -> Sequence[Task]:
        return [retention.rotate_partitions]

    def _is_done(self, *, is_busy: bool) -> bool:
        return False

    def _only(self) -> Collection[int]:
        return self._line.keys()

    def _due(self, connection: Connection, survey: QueueState) -> Sequence[int]:
        return [operation for operation, is_due in self._line.items() if is_due]

    def _observe(self, connection: Connection) -> None:
        self._watch(connection)
        line = operations.line(connection, self._operation)
        # If this process cannot do one of them, there may be no other runner to wait for.
        if self._picker.left_queued or not operations.can_go_on(line):
            self._stopping = True
        if self._line.keys() != line.keys():
            self._renew_at = -math.inf
        self._line = {operation: is_due for operation, (_, is_due) in line.items()}

    def _rest(self, connection: Connection, seconds: float) -> None:
        # Nothing wakes it when another runner finishes the operation, so without a slot it looks more often.
        ends_at = time.monotonic() + (seconds if self.slot_threads else min(seconds, _WATCH_EVERY))
        while ends_at - time.monotonic() > _WATCH_EVERY:
            if self._wake.wait(_WATCH_EVERY):
                return
            self._watch(connection)
        self._wake.wait(ends_at - time.monotonic())

    def _report_failure(self, error: BaseException) -> None:
        """The caller reports it."""


class CeleryPick(CronPass):
    """Sends each pick to a Celery worker instead of working it."""

    notifier_wait = _CELERY_NOTIFIER_WAIT

    def __init__(self, database: Database, imported: Imported, send: Callable[[str, int], None]) -> None:
        super().__init__(database, imported)
        self._send = send

    def _served(self) -> Imported:
        """A registry's items can outlast any task."""
        return replace(self._imported, registries={})

    def _claim(self, connection: Connection, operation: int, most_slots: int) -> bool:
        self._send(self.database.name, operation)
        return True

    def _sign_off(self, connection: Connection) -> None:
        """It counts as the fleet's runner until its lease ends, by which time the next pick has come."""


class CelerySlice(OneOperation):
    """Takes one slot for the operation if it can have one now, and exits when it gives that up."""

    notifier_wait = _CELERY_NOTIFIER_WAIT
    _has_claimed = False

    def _served(self) -> Imported:
        return Imported()

    def _upkeep_tasks(self) -> Sequence[Task]:
        return []

    def _is_done(self, *, is_busy: bool) -> bool:
        return not self.slot_threads

    def _claim(self, connection: Connection, operation: int, most_slots: int) -> bool:
        if self._has_claimed:
            return False
        self._has_claimed = super()._claim(connection, operation, most_slots)
        return self._has_claimed
