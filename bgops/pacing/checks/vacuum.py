"""`--vacuum-every`: vacuum between batches, so that a rewrite reuses its own space."""

import logging
import math
from collections.abc import Iterable

from bgops.db.errors import ErrorKind, classify
from bgops.db.session import FAST_BOOKKEEPING
from bgops.errors import DatabaseError, InvalidOption
from bgops.pacing.protocol import Check, Delay, Limit, Review
from bgops.pacing.sizing import FIRST_SIZE
from bgops.store import jobs, operations, pace
from bgops.store.pace import SlotState


class Vacuum(Check):
    _since_xid: str | None = None  # the next vacuum should be able to reclaim what was deleted from then on
    _table_rows = 0
    _last_problem: str | None = None

    @staticmethod
    def review(given: Review) -> Iterable[str]:
        is_on = given.pacing.vacuum_every < math.inf
        if is_on and not given.session.value("catalog.may_vacuum", table=given.relation):
            raise InvalidOption(
                f"--vacuum-every needs a role that owns {given.table_name}, because anyone else's VACUUM does "
                "nothing; connect as its owner, or leave the option out"
            )
        return ()

    def objection(self, state: SlotState) -> Delay | None:
        connection, record, slot = self.connection, self.context.record, self.context.slot
        if self.pacing.vacuum_every == math.inf or slot is None:
            return None
        if self._since_xid is None:
            self._since_xid = connection.value("health.next_xid")
            counted = connection.value("catalog.size", tables=record.family)
            self._table_rows = max(counted, record.estimated_rows or 1)
        _, changed = jobs.totals(connection, record)
        if changed - state.vacuumed_at_rows < self.pacing.vacuum_every * self._table_rows:
            return None
        with connection.transaction(FAST_BOOKKEEPING):
            # A statement that waited for the row would not see the claim of the slot that it waited for.
            operations.lock(connection, record)
            if not pace.begin_vacuum(connection, record, slot, state.vacuumed_at_rows):
                return Delay(0.02)
        problem = self._vacuum()
        self._since_xid = connection.value("health.next_xid")
        with connection.transaction(FAST_BOOKKEEPING):
            pace.end_vacuum(connection, record, slot, changed)
            if problem and problem != self._last_problem:
                operations.note(connection, record.id, "warning", problem, routine=True)
                self.context.log.event("warning", logging.WARNING, operation=record.id, reason=problem)
        self._last_problem = problem
        return Delay(0)

    def limit(self, state: SlotState) -> Limit:
        if self.pacing.vacuum_every == math.inf:
            return Limit()
        return Limit(max(self.pacing.vacuum_every * self._table_rows / 4, FIRST_SIZE) / state.slots)

    def _vacuum(self) -> str | None:
        """Returns what kept the vacuum from doing its job, if anything did."""
        connection, table = self.connection, self.context.record.relation
        try:
            with connection.interruptible(), connection.without_transaction_role():
                if not connection.value("catalog.may_vacuum", table=table):
                    return "the runner's role does not own the table, so it cannot vacuum"
                # Truncating takes a lock that stalls readers, and the space is about to be used again.
                name = connection.value("catalog.label", table=table)
                connection.run(f"VACUUM (TRUNCATE false, SKIP_LOCKED) {name}")
                holder = connection.value("health.oldest_snapshot", xid=self._since_xid)
        except DatabaseError as error:
            if classify(error) is ErrorKind.TRANSIENT:
                raise
            return f"vacuum did not finish: {error}"
        return f"vacuum cannot reclaim space while {holder} holds an old snapshot" if holder else None
