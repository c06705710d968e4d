"""Runs one registry's items in one process.

Each round is one transaction that records results, applies marks and leases the next items, so all items that
finished since the last round share its cost. A slot is reused for the next item, and is released when no item
is due.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from bgops.db.errors import is_permanent, skip_if_locked, without_values
from bgops.db.quoting import set_local
from bgops.db.session import FAST_BOOKKEEPING, Connection
from bgops.db.settings import INDEX_ORDER
from bgops.errors import DatabaseError, Refused
from bgops.log import Log
from bgops.registry import source, table
from bgops.registry.follow import Follower
from bgops.registry.items import ItemOutcome, ItemResult, Items, Lane, lanes
from bgops.registry.spec import RegistrySpec
from bgops.registry.threads import Run, Threads
from bgops.steps.service import POLL, Round, Service
from bgops.store import marks, pools
from bgops.units import format_duration

# A table that was just filled has no statistics, and every query here is meant for one index.
_ROUND = {**FAST_BOOKKEEPING, **INDEX_ORDER}
# Applying a mark can wait for the application, through a foreign key, while the round has other items locked.
# It must give way long before the application would look for a deadlock.
_MARKS_LOCK_TIMEOUT = "20ms"
# `schedule` stays up for this many seconds to try such marks again.
_MARKS_RETRIED_FOR = 2.0

# While items keep finishing, the marks and the lanes that were empty are polled only this often.
_POLL_EVERY = 0.2
_RECOVER_EVERY = 1.0
# When the runner stops, items get this many seconds to finish before their leases are released.
_GRACE = 10.0


class Dispatcher(Service):
    def __init__(
        self, registry: RegistrySpec, log: Log, wake: Callable[[], None], enqueue: source.Enqueue
    ) -> None:
        self._registry, self._log, self._enqueue = registry, log, enqueue
        self._pool = registry.target
        self._groups = lanes(registry.sync_every, registry.verify_every if registry.verify else None)
        self._threads = Threads(wake)
        self._running: dict[str, Run] = {}  # by slot
        self._abandoned: list[Run] = []
        self._spare: list[str] = []
        self._leased_again: list[str] = []  # slots that leased the same item again in an unconfirmed round
        self._reported: set[str] = set()
        self._empty: set[Lane] = set()
        self._rotation = 0
        self._polled_at = self._recovered_at = self._renew_at = -math.inf
        self._marks_are_left = self._items_came_back = False
        self._marks_blocked_at: float | None = None
        self._gives_up_at = math.inf

    def begin(self, connection: Connection) -> None:
        registry = self._registry
        registry.require_sync()
        with connection.transaction():
            found, key = table.require(connection, registry.table, registry.key_type)
            self._items = Items(found, key, registry.key_type, self._pool)
            registered = marks.lock_registry(connection, registry.name, found.oid)
            with self._isolated(connection):
                source.register(connection, registry, found, key, registered, self._enqueue)
            self._followers = []
            for followed in registry.followed:
                with self._isolated(connection):
                    self._followers.append(Follower(connection, registry, followed))
            # This comes last to keep the lock order of a round: event cursors first, then the pool.
            pools.set_capacity(connection, self._pool, registry.capacity)
        # The last round may have committed. If so, these old results would be recorded against the new
        # leases.
        self._spare += [self._running.pop(slot).slot for slot in self._leased_again]
        self._leased_again = []
        self._recovered_at = self._renew_at = -math.inf

    @contextmanager
    def _isolated(self, connection: Connection) -> Iterator[None]:
        """Runs the block in a savepoint. A permanent error is logged once, and does not stop the items."""
        try:
            with connection.atomic():
                yield
        except (Refused, DatabaseError) as error:
            if isinstance(error, DatabaseError) and not is_permanent(error):
                raise
            self._report(without_values(error) if isinstance(error, DatabaseError) else str(error))

    def _report(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            self._log.event("problem", logging.ERROR, registry=self._registry.name, reason=reason)
        self.problem = Refused(reason)

    def round(self, connection: Connection, *, stopping: bool, thorough: bool) -> Round:
        now = time.monotonic()
        if stopping:
            self._gives_up_at = min(self._gives_up_at, now + _GRACE)
        results = [result for run in self._running.values() if (result := self._result(run, now))]
        polls = thorough or not results or now - self._polled_at > _POLL_EVERY
        if polls:
            self._polled_at = now
            self._empty.clear()
        any_verified = any(result.outcome is ItemOutcome.VERIFIED for result in results)
        changed = 0
        self._renew(connection, now)
        with connection.transaction(_ROUND):
            room = self._check_slots(connection)
            is_open = not (room.paused or stopping)
            results = [result for result in results if result.slot in self._running]
            if any_verified or (is_open and polls):
                changed += self._follow(connection)
            waiting = {result.slot for result in self._items.settle(connection, results)}
            if thorough or now - self._recovered_at > _RECOVER_EVERY:
                changed += self._recover_leases(connection, now)
            if is_open and (polls or changed or self._marks_are_left or self._items_came_back):
                changed += self._consume_marks(connection)
            # If an item's row is still locked when the runner must stop, another runner recovers its lease.
            ended = [result for result in results if result.slot not in waiting or now > self._gives_up_at]
            if changed or any(result.outcome is ItemOutcome.MISMATCH for result in ended):
                self._empty.clear()
            free = self._spare + [result.slot for result in ended]
            wanted = room.room - len(self._running) + len(ended) if is_open else 0
            runs = self._claim(connection, free, wanted, {result.key for result in ended})
            had = {(result.slot, result.key) for result in ended}
            self._leased_again = [run.slot for run in runs if (run.slot, run.key) in had]
        self._spare, self._leased_again = [], []
        for result in ended:
            self._forget(result)
        for run in runs:
            self._running[run.slot] = run
            self._threads.start(run)
        is_active = bool(changed or ended or self._items_came_back)
        return self._next(is_active=is_active, waits_for_rows=bool(waiting), stopping=stopping)

    def _next(self, *, is_active: bool, waits_for_rows: bool, stopping: bool) -> Round:
        if not self._running:
            if stopping:
                self._threads.close()
            elif self._marks_blocked_at and time.monotonic() < self._marks_blocked_at + _MARKS_RETRIED_FOR:
                return Round(is_idle=False, wait=0 if is_active else _POLL_EVERY)
            return Round(is_idle=not is_active, wait=0 if is_active else POLL)
        soonest = min(self._gives_up_at, *(run.ends_at for run in self._running.values())) - time.monotonic()
        return Round(is_idle=False, wait=0.02 if waits_for_rows else min(max(soonest, 0.02), _POLL_EVERY))

    def _result(self, run: Run, now: float) -> ItemResult | None:
        if run.result is None and now > run.ends_at:
            return run.failed(f"it timed out after {format_duration(self._registry.timeout)}")
        if run.result is None and now > self._gives_up_at:
            return run.ended(ItemOutcome.RETURNED)
        return run.result

    def _forget(self, result: ItemResult) -> None:
        run = self._running.pop(result.slot)
        if run.result is None:
            self._abandoned.append(run)
        if result.error:
            self._log.event(
                "item failed", logging.WARNING, registry=self._registry.name, outcome=result.outcome.value
            )

    def _renew(self, connection: Connection, now: float) -> None:
        """Renews the slots in their own transaction, so leases survive if a table lock fails rounds."""
        if now > self._renew_at and (slots := [*self._running, *self._spare]):
            with connection.transaction(FAST_BOOKKEEPING):
                self._renew_at = now + pools.renew(connection, slots)

    def _check_slots(self, connection: Connection) -> pools.Room:
        room = pools.room(connection, self._pool, [*self._running, *self._spare])
        self._spare = [slot for slot in self._spare if slot in room.held]
        self._abandoned = [run for run in self._abandoned if run.result is None]
        self._abandoned += [self._running.pop(slot) for slot in self._running.keys() - set(room.held)]
        return room

    def _follow(self, connection: Connection) -> int:
        events = 0
        for follower in self._followers:
            with skip_if_locked(), self._isolated(connection):
                events += follower.advance(connection)
        return events

    def _consume_marks(self, connection: Connection) -> int:
        with skip_if_locked(), self._isolated(connection):
            connection.run(set_local({"lock_timeout": _MARKS_LOCK_TIMEOUT}))
            items, self._marks_are_left = self._items.consume_marks(connection, self._report)
            connection.run(set_local({"lock_timeout": _ROUND["lock_timeout"]}))
            self._marks_blocked_at = None
            return items
        self._marks_blocked_at = self._marks_blocked_at or time.monotonic()
        return 0

    def _recover_leases(self, connection: Connection, now: float) -> int:
        """Ends unused leases: those of a dead runner, and this runner's own after a lost reply."""
        self._recovered_at = now
        results = []
        for lease in self._items.leases(connection):
            key, slot = lease["key"], lease["slot"]
            if not lease["is_live"]:
                outcome = ItemOutcome.SYNC_ORPHANED if lease["is_sync"] else ItemOutcome.VERIFICATION_ORPHANED
                results.append(ItemResult(key, slot, outcome, "its runner stopped answering"))
            elif slot in self._spare or (slot in self._running and self._running[slot].key != key):
                results.append(ItemResult(key, slot, ItemOutcome.RETURNED))
        return len(results) - len(self._items.settle(connection, results))

    def _claim(self, connection: Connection, free: list[str], wanted: int, ended: set[str]) -> list[Run]:
        picked = self._pick(connection, wanted, ended)
        # An item that a registration brought back is removed again instead of run.
        back = marks.repeat_removals(connection, self._pool, picked) if picked else []
        picked = {key: is_sync for key, is_sync in picked.items() if key not in back}
        self._items_came_back = bool(back)
        if len(picked) > len(free):
            free = free + pools.take(connection, self._pool, len(picked) - len(free))
        pools.free(connection, free[len(picked) :])
        slots = dict(zip(picked, free, strict=False))
        for is_sync in (True, False):
            self._items.lease(
                connection, {k: slot for k, slot in slots.items() if picked[k] == is_sync}, is_sync=is_sync
            )
        return [self._run(key, slot, picked[key]) for key, slot in slots.items()]

    def _pick(self, connection: Connection, wanted: int, ended: set[str]) -> dict[str, bool]:
        """Returns up to `wanted` keys, each with whether to sync it. The groups go first in rotation."""
        # A thread that was abandoned may still be writing its item.
        busy = {
            run.key
            for run in (*self._running.values(), *self._abandoned)
            if run.result is None or run.key not in ended
        }
        picked: dict[str, bool] = {}
        while len(picked) < wanted and (
            groups := [group for group in self._groups if set(group) - self._empty]
        ):
            self._rotation += 1
            lane = next(lane for lane in groups[self._rotation % len(groups)] if lane not in self._empty)
            share = min(math.ceil(wanted / len(groups)), wanted - len(picked))
            keys = self._items.pick(connection, lane, share, busy | picked.keys())
            picked |= dict.fromkeys(keys, lane.is_sync)
            if len(keys) < share:
                self._empty.add(lane)
        return picked

    def _run(self, key: str, slot: str, is_sync: bool) -> Run:
        registry = self._registry
        function = registry.sync if is_sync else registry.verify
        assert function is not None
        return Run(
            key,
            slot,
            is_sync,
            partial(function, registry.key_type.python(key)),
            time.monotonic() + registry.timeout,
        )
