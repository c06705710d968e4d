"""Reads and writes the rows of a registry's table."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from bgops.db.catalog import Table
from bgops.db.encoding import storable
from bgops.db.errors import ErrorKind, classify, without_values
from bgops.db.queries import query
from bgops.db.quoting import Sql, identifier, literal
from bgops.db.session import Row, Session
from bgops.errors import DatabaseError
from bgops.registry import source
from bgops.registry.table import KeyType
from bgops.store import marks

_MARKS_AT_ONCE = 2000
_MOST_WAITING = 10_000


class ItemOutcome(Enum):
    """How an item's run ended. Each value is the name of the query that records it."""

    SYNCED = "synced"
    SYNC_FAILED = "sync_failed"
    SYNC_ORPHANED = "sync_orphaned"
    VERIFIED = "verified"
    MISMATCH = "mismatch"
    VERIFICATION_FAILED = "verification_failed"
    VERIFICATION_ORPHANED = "verification_orphaned"
    RETURNED = "returned"

    @property
    def is_of_sync(self) -> bool:
        return self.value.startswith("sync")


@dataclass(frozen=True)
class ItemResult:
    key: str
    slot: str
    outcome: ItemOutcome
    error: str = ""


@dataclass(frozen=True)
class Lane:
    """One kind of due item. With `every`, `order` is the time of the last run."""

    is_sync: bool
    condition: str
    order: str
    every: float | None = None


def lanes(sync_every: float, verify_every: float | None) -> list[list[Lane]]:
    """Returns groups of lanes, which share the slots evenly.

    Within a group, a lane is served only when those before it are empty. `verify_every` is None if the
    registry has no verification.
    """
    changed = Lane(True, "state = 0 AND priority = 0", "queued_at")
    failed = Lane(True, "state = 3 AND retry_at <= now()", "retry_at")
    resync = Lane(True, "state = 0 AND priority = 2", "queued_at")
    first = Lane(True, "state = 0 AND priority = 1", "queued_at")
    groups = [[changed, failed, resync], [first, Lane(True, "state = 2", "last_synced_at", sync_every)]]
    if verify_every is not None:
        pending = Lane(False, "state = 2 AND verification_state = 0", "verification_retry_at")
        due = "state = 2 AND verification_state = 3 AND verification_retry_at <= now()"
        again = Lane(False, "state = 2 AND verification_state = 2", "verified_at", verify_every)
        groups.append([pending, Lane(False, due, "verification_retry_at"), again])
    return [[lane for lane in group if lane.every != math.inf] for group in groups]


class Items:
    def __init__(self, table: Table, key: str, key_type: KeyType, target: str) -> None:
        self._names = {"table": Sql(identifier(table.schema, table.name)), "key": Sql(identifier(key))}
        self._table, self._key, self._key_type, self._target = table, key, key_type, target
        backoffs = {
            "sync_backoff": Sql(query("registry.backoff", failures=Sql("retry_count"))),
            "verification_backoff": Sql(query("registry.backoff", failures=Sql("verification_retry_count"))),
        }
        self._changes = {
            outcome: Sql(query(f"registry.{outcome.value}", **backoffs)) for outcome in ItemOutcome
        }
        # A result is recorded only if the item has not been marked again since its run began.
        unmarked = marks.is_unmarked(target, f"item.{identifier(key)}::text")
        self._still_current = {
            True: "state = 1",
            False: f"state = 2 AND verification_state = 1 AND {unmarked}",
        }

    def _keys(self, keys: Collection[str]) -> Sql:
        return Sql(f"{literal(list(keys))}::{self._key_type.name}[]")

    def pick(self, session: Session, lane: Lane, limit: int, busy: Collection[str]) -> list[str]:
        """Locks up to `limit` due items."""
        rows = session.rows(
            "registry.pick" if lane.every is None else "registry.pick_periodic",
            lane=Sql(lane.condition),
            order=Sql(lane.order),
            last=Sql(lane.order),
            every=lane.every,
            limit=limit,
            busy=self._keys(busy),
            **self._names,
        )
        return [row["key"] for row in rows]

    def lease(self, session: Session, slots: Mapping[str, str], *, is_sync: bool) -> None:
        """Gives each picked key its slot."""
        if slots:
            change = Sql("state = 1, priority = 2" if is_sync else "verification_state = 1")
            session.rows(
                "registry.lease",
                keys=self._keys(slots),
                slots=list(slots.values()),
                change=change,
                **self._names,
            )

    def settle(self, session: Session, results: Sequence[ItemResult]) -> list[ItemResult]:
        """Records results and ends their leases. Returns those whose rows were locked, to be tried again."""
        left: list[ItemResult] = []
        for outcome in {result.outcome for result in results}:
            group = [result for result in results if result.outcome is outcome]
            if outcome is not ItemOutcome.RETURNED:
                still_current = self._still_current[outcome.is_of_sync]
                group = self._settle(session, group, outcome, still_current)
            else:
                still_current = "false"
            left += self._settle(session, group, ItemOutcome.RETURNED, f"NOT ({still_current})")
        still_leased = {(row["key"], row["slot"]) for row in self.leases(session)} if left else set()
        return [result for result in left if (result.key, result.slot) in still_leased]

    def _settle(
        self, session: Session, results: list[ItemResult], outcome: ItemOutcome, condition: str
    ) -> list[ItemResult]:
        if not results:
            return []
        rows = session.rows(
            "registry.settle",
            keys=self._keys([result.key for result in results]),
            slots=[result.slot for result in results],
            errors=[storable(session, result.error) for result in results],
            condition=Sql(condition),
            change=self._changes[outcome],
            **self._names,
        )
        settled = {row["key"] for row in rows}
        return [result for result in results if result.key not in settled]

    def leases(self, session: Session) -> list[Row]:
        return session.rows("registry.leases", **self._names)

    def consume_marks(self, session: Session, report: Callable[[str], None]) -> tuple[int, bool]:
        """Applies the oldest marks. Returns the number of items changed, and whether any had to wait.

        A registration can bring a removed item back: it may not have committed its insert, or not have reached
        the key yet. So removals are kept while it lasts, and are applied once more after it.
        """
        if marks.has_kept_removals(session, self._target) and not self._is_registering(session):
            marks.repeat_oldest_removals(session, self._target, _MARKS_AT_ONCE)
        waiting: set[str] = set()
        # A blocked item can have any number of marks, so skip past them to reach the marks of other items.
        while keys := marks.oldest_keys(session, self._target, _MARKS_AT_ONCE, but=waiting):
            if len(waiting) > _MOST_WAITING or not marks.lock(session, self._target):
                return 0, True
            rows = session.one("registry.lock_marked", keys=self._keys(keys), **self._names)
            taken = marks.take_keys(session, self._target, set(keys) - set(rows["busy"]), rows["leased"])
            waiting |= keys - taken.keys()
            if changed := [key for key, is_removal in taken.items() if not is_removal]:
                self._apply(session, "registry.mark_changed", changed, report)
            if removed := [key for key, is_removal in taken.items() if is_removal]:
                # This is read first: if the registration has ended, the removal sees all that it inserted.
                is_registering = self._is_registering(session)
                removed = self._apply(session, "registry.remove", removed, report)
                if is_registering:
                    marks.keep_removals(session, self._target, removed)
            if taken:
                return len(taken), bool(waiting)
        return 0, bool(waiting)

    def _is_registering(self, session: Session) -> bool:
        return source.is_registering(session, self._table, self._key)

    def _apply(
        self, session: Session, name: str, keys: list[str], report: Callable[[str], None]
    ) -> list[str]:
        """Returns the keys applied. If a user's constraint rejects one, bisects to find it and applies the rest."""
        try:
            with session.atomic():
                session.rows(name, keys=self._keys(keys), **self._names)
        except DatabaseError as error:
            if classify(error) is not ErrorKind.BAD_ROW:
                raise
            if len(keys) == 1:
                report(f"a mark was dropped, as the registry's table refused it with {without_values(error)}")
                return []
            halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
            return [key for half in halves for key in self._apply(session, name, half, report)]
        return keys
