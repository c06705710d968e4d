"""`--vacuum-every`: vacuum between batches, so that a rewrite reuses its own space."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from bgops.db.errors import ErrorKind, classify
from bgops.db.session import FAST_BOOKKEEPING, Connection, Row
from bgops.errors import DatabaseError, InvalidOption
from bgops.pacing import health
from bgops.pacing.checks import yielding
from bgops.pacing.protocol import Check, Delay, Limit, Review
from bgops.pacing.sizing import FIRST_SIZE
from bgops.store import jobs, operations, pace
from bgops.store.pace import SlotState
from bgops.text import some
from bgops.units import format_duration
from bgops.waits import Hold, WaitKind

_NAMES_SHOWN = 3
# An ordinary transaction that is in the way ends within this many seconds, and deserves no hold.
_BRIEF = 1.0


def _is_direct(connection: Connection) -> bool:
    return bool(health.value_or_none(connection, "health.is_direct", pid=connection.driver.info.backend_pid))


def _pooled_timeouts(connection: Connection) -> dict[str, str]:
    """A warning for each timeout that cannot be lifted, by the name of its setting.

    VACUUM cannot run in a transaction, so only a session's setting lifts a timeout for it. Behind a pooler,
    that would reach another client.
    """
    with suppress(health.Unreadable):
        return {
            row["name"]: (
                f"the {row['name']} of {format_duration(row['seconds'])} cancels any longer vacuum for "
                "--vacuum-every, and cannot be lifted through a pooler; connect the runner directly, or run: "
                f"ALTER ROLE {row['role']} SET {row['name']} = 0"
            )
            for row in ([] if _is_direct(connection) else health.rows(connection, "health.timeouts"))
        }
    return {}


@contextmanager
def _timeouts_lifted(connection: Connection) -> Iterator[None]:
    if not _is_direct(connection):
        yield
        return
    connection.rows("health.set_timeouts", value="0")
    try:
        yield
    finally:
        if not connection.driver.closed:
            connection.rows("health.set_timeouts", value=None)


def _skipped(tables: Sequence[Row]) -> str | None:
    """A warning about the tables that VACUUM would skip, if there are any."""
    names = [table["name"] for table in tables if table["has_rows"] and not table["may_vacuum"]]
    if not names:
        return None
    return (
        f"this role cannot vacuum {some(names, _NAMES_SHOWN)} for --vacuum-every; connect as the "
        "owner or, from PostgreSQL 17, grant MAINTAIN on each table and partition"
    )


class Vacuum(Check):
    _blocked_since: float | None = None
    _table_rows = 0

    @staticmethod
    def review(given: Review) -> Iterator[str]:
        if given.pacing.vacuum_every == math.inf:
            return
        try:
            tables = health.rows(given.session, "health.vacuum_tables", table=given.relation)
        except health.Unreadable as cause:
            yield f"the rights that --vacuum-every needs cannot be read ({cause}), so its vacuums may do nothing"
            return
        if tables and not any(table["may_vacuum"] for table in tables):
            raise InvalidOption(
                f"--vacuum-every needs a role that owns {given.table_name}, because anyone else's VACUUM does "
                "nothing; connect as its owner, or leave the option out"
            )
        if skipped := _skipped(tables):
            yield skipped
        # An application's own connection says nothing about how a runner connects.
        if isinstance(given.session, Connection):
            yield from _pooled_timeouts(given.session).values()

    def objection(self, state: SlotState) -> Delay | Hold | None:
        connection, record, slot = self.connection, self.context.record, self.context.slot
        if self.pacing.vacuum_every == math.inf or slot is None:
            return None
        if not self._table_rows:
            self._since_xid()
            counted = health.value_or_none(connection, "catalog.size", tables=record.family)
            self._table_rows = max(counted or 0, (record.estimated_rows or 0) - record.other_rows, 1)
        _, changed = jobs.totals(connection, record)
        if changed - state.vacuumed_at_rows < self.pacing.vacuum_every * self._table_rows:
            return None
        if objection := self._old_snapshot(state) or yielding.before_long_statement(
            self.context, self.pacing, state
        ):
            return objection
        timeouts, xid = _pooled_timeouts(connection), health.value_or_none(connection, "health.next_xid")
        with connection.transaction(FAST_BOOKKEEPING):
            # A statement that waited for the row would not see the claim of the slot that it waited for.
            operations.lock(connection, record)
            if not pace.begin_vacuum(connection, record, slot, state.vacuumed_at_rows):
                return Delay(0.02)
            if "transaction_timeout" in timeouts:
                # That timeout ends the connection. Unless the vacuum counts as done by then, every later
                # slot would begin with the same vacuum, and no batch would run again.
                pace.end_vacuum(connection, record, slot, changed, xid)
        for warning in timeouts.values():
            self.repeat_warning(warning)
        with connection.without_transaction_role():
            problems = self._vacuum()
        with connection.transaction(FAST_BOOKKEEPING):
            pace.end_vacuum(connection, record, slot, changed, xid)
        for problem in filter(None, problems):
            self.warn_once(problem)
        return Delay(0)

    def limit(self, state: SlotState) -> Limit:
        if self.pacing.vacuum_every == math.inf:
            return Limit()
        return Limit(max(self.pacing.vacuum_every * self._table_rows / 4, FIRST_SIZE) / state.slots)

    def _vacuum(self) -> list[str | None]:
        """Returns what kept the vacuum from doing its job."""
        connection, relation = self.connection, self.context.record.relation
        try:
            tables: list[Row] = []
            with suppress(health.Unreadable):
                tables = health.rows(connection, "health.vacuum_tables", table=relation)
            if tables and not any(table["may_vacuum"] for table in tables):
                return [_skipped(tables)]
            names = [connection.value("catalog.label", table=relation)]
            names += [child["name"] for child in tables[1:] if child["must_be_named"] and child["may_vacuum"]]
            with _timeouts_lifted(connection), connection.interruptible():
                # Truncating takes a lock that stalls readers, and the space is about to be used again.
                connection.run(f"VACUUM (TRUNCATE false, SKIP_LOCKED) {', '.join(names)}")
        except DatabaseError as error:
            if classify(error) is ErrorKind.TRANSIENT:
                raise
            return [f"vacuum did not finish: {error}"]
        return [_skipped(tables)]

    def _since_xid(self) -> str | None:
        xid = health.value_or_none(self.connection, "health.next_xid")
        with self.connection.transaction(FAST_BOOKKEEPING):
            return pace.vacuum_since(self.connection, self.context.record, xid)

    def _old_snapshot(self, state: SlotState) -> Delay | Hold | None:
        """A snapshot from before the last vacuum would keep this one from reclaiming anything."""
        try:
            found = health.row(self.connection, "health.oldest_snapshot", xid=self._since_xid())
        except health.Unreadable as cause:
            self.warn_once(
                f"whether an old snapshot keeps vacuum from reclaiming space cannot be read ({cause})"
            )
            return None
        self._blocked_since = (self._blocked_since or time.monotonic()) if found else None
        if found is None or self._blocked_since is None:
            return None
        if time.monotonic() - self._blocked_since < _BRIEF and not state.is_probing:
            return Delay(0.05)
        return Hold(WaitKind.VACUUM, f"{found['holder']} holds an old snapshot")
