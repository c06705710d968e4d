"""Decides which operations get a database's free slots."""

import logging
import time
from collections.abc import Callable, Collection, Sequence

from bgops.db.errors import skip_if_locked
from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.executor.context import RunnerContext
from bgops.pacing.pacer import effective, most_slots
from bgops.store import operations, slots
from bgops.store.slots import QueueState

# The pick returns a few more than are needed, because some may be locked or taken by another runner.
_SPARE_PICKS = 4
_MOST_PASSES_WITHOUT_A_CLAIM = 20
# An operation that was left queued is looked at again this often, in case it has been tuned.
_RECONSIDER_EVERY = 5.0

# Tries to give an operation a slot, if it has fewer than that many.
Claim = Callable[[Connection, int, int], bool]


class Picker:
    def __init__(self, context: RunnerContext, claim: Claim) -> None:
        self._context, self._claim = context, claim
        # Operations that this process cannot do, and when it last looked.
        self.left_queued: dict[int, float] = {}
        self._passes_without_a_claim = 0

    def pick(self, connection: Connection, survey: QueueState, resting: Collection[int]) -> list[int]:
        limit = max(survey.free_slots, 0) + len(resting) + len(self.left_queued) + _SPARE_PICKS
        return slots.pick(connection, survey.partitions, limit, self._context.code)

    def fill(
        self,
        connection: Connection,
        survey: QueueState,
        due: Sequence[int],
        resting: Collection[int],
        only: Collection[int] | None,
    ) -> bool:
        """Gives every due operation a slot before it gives any a second. Returns whether to try again soon."""
        free, missed = survey.free_slots, False
        for operation in due:
            if operation in resting or not self._can_do(connection, operation):
                continue
            if free <= 0:
                with skip_if_locked(), connection.transaction(FAST_BOOKKEEPING):
                    slots.request_slot(connection)
                return False
            if self._claim(connection, operation, 1):
                free -= 1
                self._passes_without_a_claim = 0
            else:
                missed = True
        if free > 0 and survey.used_slots:
            self._add_slots(
                connection, free, lambda each: each not in resting and (only is None or each in only)
            )
        self._passes_without_a_claim = self._passes_without_a_claim + 1 if missed else 0
        is_retrying = 0 < self._passes_without_a_claim < _MOST_PASSES_WITHOUT_A_CLAIM
        return is_retrying or any(operation in resting for operation in due)

    def report_missing_code(self, connection: Connection) -> None:
        """The pick skips operations whose code is not imported, and that must not happen silently."""
        for operation, requires in slots.missing_code(connection, self._context.code).items():
            self._leave(operation, f"this runner has not imported {requires}")

    def _add_slots(self, connection: Connection, free: int, is_eligible: Callable[[int], bool]) -> None:
        """Gives spare slots to operations that allow --parallel, one each in a pass."""
        for row in slots.could_use_more(connection, self._context.code):
            pacing = effective(row["defaults"], self._context.database.defaults, row["options"])
            most = min(
                most_slots(pacing, row["canary_passed"], is_ordered=row["is_ordered"]), row["slots"] + free
            )
            if row["slots"] < most and is_eligible(row["id"]) and self._can_do(connection, row["id"]):
                free -= self._claim(connection, row["id"], int(most))

    def _can_do(self, connection: Connection, operation: int) -> bool:
        if (
            operation in self.left_queued
            and time.monotonic() - self.left_queued[operation] < _RECONSIDER_EVERY
        ):
            return False
        record = operations.load(connection, operation)
        if record.requires and record.requires not in self._context.code:
            self._leave(
                operation, f"this runner has not imported {record.requires}; name its module with --import"
            )
            return False
        # Another version of the application may have queued the operation.
        if reason := record.requires and self._context.load_step(record).incompatibility(self._context.code):
            self._leave(operation, reason)
            with skip_if_locked(), connection.transaction(FAST_BOOKKEEPING):
                operations.set_incompatibility(
                    connection, operation, f"It needs a runner with other code: {reason}."
                )
            return False
        self.left_queued.pop(operation, None)
        return True

    def _leave(self, operation: int, reason: str) -> None:
        if operation not in self.left_queued:
            self._context.log.event("left queued", logging.WARNING, operation=operation, reason=reason)
        self.left_queued[operation] = time.monotonic()
