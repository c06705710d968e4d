"""Applies an operation's pacing options to one slot's batches."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bgops.db.failures import Trouble, trouble
from bgops.db.session import LEASING, Connection
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.options import Pacing
from bgops.pacing import clock, health, vacuum
from bgops.pacing.sizing import FIRST_SIZE, Batch, Sizing
from bgops.store import jobs, operations
from bgops.store.operations import Ending, Glance, Record, Status
from bgops.store.slots import Slot
from bgops.text import plural
from bgops.units import format_size

# How long a hold lasts before the operation is tried again.
RECHECK = 1.0

_PROBE_EVERY = 0.25
_SAVE_EVERY = 2.0
# Under a rate, one batch spends at most this many seconds of the budget, so the load is even.
_BURST = 0.2


def effective(
    stored_defaults: Mapping[str, Any], own_defaults: Mapping[str, Any], options: Mapping[str, str]
) -> Pacing:
    """An operation's own options, over this runner's config, over the config that it was queued under."""
    return Pacing.read({**stored_defaults, **own_defaults, **options})


def most_slots(pacing: Pacing, canary_passed: int | None) -> float:
    """Until the canary has been looked at, one slot works, so that it stops near its mark."""
    return pacing.parallel if pacing.canary in (math.inf, canary_passed) else 1


@dataclass(frozen=True)
class Wait:
    seconds: float


@dataclass(frozen=True)
class Allowance:
    rows: int
    deadline: float
    lock_timeout: float
    wants_hint: bool
    most_changed: float = math.inf  # a batch that changes more is rolled back


class Governor:
    def __init__(
        self,
        connection: Connection,
        record: Record,
        slot: Slot,
        defaults: Mapping[str, Any],
        checks: health.Health,
        log: Log,
    ) -> None:
        self._connection, self._record, self._slot, self._health, self._log = (
            connection,
            record,
            slot,
            checks,
            log,
        )
        self._defaults = defaults
        self._ignored = {**record.defaults, **defaults}.get("ignore_replicas", ())
        self._options: Mapping[str, str] | None = None
        self.pacing = Pacing()
        self.deadline = 0.0
        # The rows ahead may be denser than those that the last slot saw.
        self.sizing = Sizing(size=max((record.batch_size or 0) // 2, FIRST_SIZE))
        self.is_vacuuming = False
        self._probed_at = -math.inf
        self._next_batch_at = 0.0
        self._saved_at = time.monotonic()
        self._examined_since_save = self._changed_since_meter = 0
        self._wal_per_row: float | None = None
        self._vacuum_mark: str | None = None
        self._vacuum_problem: str | None = None
        self._table_rows = 0

    def follow(self, glance: Glance) -> None:
        """Takes up options that were tuned since the last batch."""
        if glance.options != self._options:
            self._options = glance.options
            self.pacing = effective(self._record.defaults, self._defaults, glance.options)
            self.sizing = self.sizing.under(self.pacing.batch_size)
            self._next_batch_at = time.monotonic() + glance.paced_for
            self._probed_at = -math.inf
        self.deadline = self.pacing.deadline(glance.deadlock_timeout)

    def decide(self, glance: Glance) -> Allowance | Wait | Ending:
        pacing = self.pacing
        watches_canary = pacing.canary not in (math.inf, glance.canary_passed)
        changed = 0
        if watches_canary or pacing.vacuum_every < math.inf:
            _, changed = jobs.totals(self._connection, self._record)
        if watches_canary and changed >= pacing.canary:
            why = f"its canary has changed {plural(changed, 'row')}; look at them first"
            return Ending(Status.PAUSED, why, pauser="canary", canary=int(pacing.canary))
        if pacing.window and (wait := clock.until_open(pacing.window, glance.now)):
            return Ending(Status.HELD, f"its window, {pacing.window}", hold=wait)
        if (wait := self._next_batch_at - time.monotonic()) > 0:
            return Wait(wait)
        if reason := self._unwell(glance):
            return Ending(Status.HELD, reason, hold=RECHECK)
        if delay := self._meter_wal() or self._vacuum(glance, changed):
            return delay

        most = self._budget(glance.slots) if pacing.batch_size is None else math.inf
        # A wait that the deadline ended would pass for a slow row.
        lock_timeout = min(pacing.lock_timeout, self.deadline * 0.8)
        if not watches_canary:
            return Allowance(
                self.sizing.next_size(most_changed=most), self.deadline, lock_timeout, self.sizing.wants_hint
            )
        rest = pacing.canary - changed
        rows = self.sizing.next_size(most_changed=min(most, rest))
        tolerated = math.inf if rows == 1 else rest + pacing.canary / 2
        return Allowance(rows, self.deadline, lock_timeout, self.sizing.wants_hint, tolerated)

    def record(self, batch: Batch) -> None:
        """After a batch has committed."""
        pacing = self.pacing
        self.sizing = self.sizing.after(batch, batch_time=pacing.batch_time, deadline=self.deadline)
        self._examined_since_save += batch.examined
        self._changed_since_meter += batch.changed
        if pacing.sleep or pacing.rate < math.inf:
            with self._connection.transaction(LEASING):
                cost, credit = batch.changed / pacing.rate, batch.seconds + _BURST
                wait = operations.charge(
                    self._connection, self._record, cost=cost, credit=credit, sleep=pacing.sleep
                )
            self._next_batch_at = time.monotonic() + wait
        if (elapsed := time.monotonic() - self._saved_at) > _SAVE_EVERY:
            elapsed += max(self._next_batch_at - time.monotonic(), 0)
            with self._connection.transaction(LEASING):
                size = min(self.sizing.size, 2**31 - 1)
                operations.save_pace(
                    self._connection, self._record, size, self._examined_since_save / elapsed
                )
            self._saved_at, self._examined_since_save = max(time.monotonic(), self._next_batch_at), 0

    def _budget(self, slots: int) -> float:
        """The most rows that one batch should change, under the limits that count rows or bytes."""
        pacing = self.pacing
        limits = [pacing.rate * _BURST]
        if pacing.max_wal_rate < math.inf:
            limits.append(
                pacing.max_wal_rate * _BURST / self._wal_per_row if self._wal_per_row else FIRST_SIZE
            )
        if pacing.vacuum_every < math.inf:
            limits.append(max(pacing.vacuum_every * self._table_rows / 4, FIRST_SIZE))
        return min(limits) / slots

    def _unwell(self, glance: Glance) -> str | None:
        connection, pacing = self._connection, self.pacing
        if pacing.hold_while and (
            reason := health.asked_to_hold(connection, pacing.hold_while, self._record.settings)
        ):
            return reason
        if time.monotonic() - self._probed_at < _PROBE_EVERY:
            return None
        self._probed_at = time.monotonic()
        if glance.sends_wal and (reason := self._health.lagging(connection, pacing, self._ignored)):
            return reason
        return health.archive_behind(connection, pacing) if glance.archives_wal else None

    def _meter_wal(self) -> Wait | Ending | None:
        rate = self.pacing.max_wal_rate
        if rate == math.inf:
            return None
        with self._connection.transaction(LEASING):
            written, debt = operations.meter_wal(self._connection, self._record, rate)
        if self._changed_since_meter and written:
            self._wal_per_row, self._changed_since_meter = written / self._changed_since_meter, 0
        if debt > RECHECK:
            return Ending(
                Status.HELD, f"the server's WAL rate to fall below {format_size(rate)} a second", hold=debt
            )
        # Each reading writes a little WAL itself, so a very small debt is let pass.
        if debt > 0.01:
            self._next_batch_at = time.monotonic() + debt
            return Wait(debt)
        return None

    def _vacuum(self, glance: Glance, changed: int) -> Wait | None:
        connection, record = self._connection, self._record
        if self.pacing.vacuum_every == math.inf:
            return None
        if self._vacuum_mark is None:
            self._vacuum_mark = vacuum.mark(connection)
            self._table_rows = max(vacuum.table_rows(connection, record.family), record.estimated_rows or 1)
        if changed - glance.vacuumed_at_rows < self.pacing.vacuum_every * self._table_rows:
            return None
        with connection.transaction(LEASING):
            # A statement that waited for the row would not see the claim of the slot that it waited for.
            operations.lock(connection, record)
            if not operations.begin_vacuum(connection, record, self._slot.id, glance.vacuumed_at_rows):
                return Wait(0.02)
        problem = self._run_vacuum(self._vacuum_mark)
        self._vacuum_mark = vacuum.mark(connection)
        with connection.transaction(LEASING):
            operations.end_vacuum(connection, record, self._slot.id, changed)
            if problem and problem != self._vacuum_problem:
                operations.note(connection, record.id, "warning", problem, routine=True)
                self._log.event("warning", logging.WARNING, operation=record.id, reason=problem)
        self._vacuum_problem = problem
        return Wait(0)

    def _run_vacuum(self, since: str) -> str | None:
        connection = self._connection
        patience, connection.patience, self.is_vacuuming = connection.patience, math.inf, True
        try:
            return vacuum.run(connection, self._record.relation, since)
        except DatabaseError as error:
            if trouble(error) is Trouble.PASSING:
                raise
            return f"vacuum did not finish: {error}"
        finally:
            connection.patience, self.is_vacuuming = patience, False
