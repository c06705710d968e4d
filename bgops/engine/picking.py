"""Decides which operations get a database's free slots."""

import logging
from collections.abc import Callable, Collection, Sequence

from bgops.db.failures import unless_busy
from bgops.db.session import LEASING, Connection
from bgops.engine.orchestrator import Surroundings
from bgops.pacing.governor import effective, most_slots
from bgops.store import operations, slots
from bgops.store.slots import Survey

# Some picks may be locked or taken by another runner, so there are a few to spare.
_SPARE_PICKS = 4
_MOST_FRUITLESS_PASSES = 20

# Tries to give an operation a slot, if it has fewer than that many.
Claim = Callable[[Connection, int, int], bool]


class Picker:
    def __init__(self, around: Surroundings, claim: Claim) -> None:
        self._around, self._claim = around, claim
        self._handlers = around.imported.names
        self.unfit: set[int] = set()  # operations that this process's code cannot do
        self._fruitless = 0

    def fill(
        self, connection: Connection, survey: Survey, resting: Collection[int], line: dict[int, bool] | None
    ) -> bool:
        """Gives every due operation a slot, and only then any a second. Returns whether to try again soon.

        With a `line`, only its operations are considered; it says whether each is due.
        """
        free = survey.capacity - survey.used_slots
        due: Sequence[int] = [operation for operation, is_due in (line or {}).items() if is_due]
        if line is None:
            limit = max(free, 0) + len(resting) + len(self.unfit) + _SPARE_PICKS
            due = slots.pick(connection, survey.partitions, limit, self._handlers)
        missed = False
        for operation in due:
            if operation in resting or not self._can_do(connection, operation, is_picked=line is None):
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
            self._add_slots(
                connection, free, lambda each: each not in resting and (line is None or each in line)
            )
        self._fruitless = self._fruitless + 1 if missed else 0
        return any(operation in resting for operation in due) or 0 < self._fruitless < _MOST_FRUITLESS_PASSES

    def _add_slots(self, connection: Connection, free: int, is_eligible: Callable[[int], bool]) -> None:
        """One more for each that can use it. A slot that carves a job asks for another pass."""
        for row in slots.could_use_more(connection, self._handlers):
            pacing = effective(row["defaults"], self._around.database.defaults, row["options"])
            most = min(most_slots(pacing, row["canary_passed"]), row["slots"] + free)
            if (
                row["slots"] < most
                and is_eligible(row["id"])
                and self._can_do(connection, row["id"], is_picked=True)
            ):
                free -= self._claim(connection, row["id"], int(most))

    def _can_do(self, connection: Connection, operation: int, *, is_picked: bool) -> bool:
        """A runner on older code may have a handler of the same name that takes other arguments."""
        is_surely_a_statement = is_picked and not self._handlers
        if operation not in self.unfit and not is_surely_a_statement:
            record = operations.load(connection, operation)
            if why := self._around.imported.misfit(record.definition):
                self._leave(operation, why)
                if record.handler in self._handlers:
                    with unless_busy(), connection.transaction(LEASING):
                        operations.set_misfit(connection, operation, f"a runner with other code: {why}")
        return operation not in self.unfit

    def report_missing_handlers(self, connection: Connection) -> None:
        """The pick passes over their operations, which must not happen in silence."""
        for row in slots.missing_handlers(connection, self._handlers):
            self._leave(row["id"], f"this runner has not imported {row['handler']}")

    def _leave(self, operation: int, why: str) -> None:
        if operation not in self.unfit:
            self.unfit.add(operation)
            self._around.log.event("left queued", logging.WARNING, operation=operation, reason=why)
