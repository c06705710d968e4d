"""The life of a step with staged rows. They are staged at its start, and again for those that changed meanwhile."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Self

from bgops.batches import transaction
from bgops.batches.step import BatchedStep
from bgops.db.errors import ErrorKind, classify, is_permanent
from bgops.db.keys import Chunk, Range
from bgops.db.quoting import set_local
from bgops.db.session import BOOKKEEPING, Connection, Session
from bgops.db.settings import for_reading
from bgops.db.template import Template
from bgops.errors import DatabaseError
from bgops.staging import store
from bgops.staging.rows import CYCLE, StagedRows
from bgops.staging.store import ReadAhead, Store, StoredRows
from bgops.steps import counts
from bgops.steps.counts import Count
from bgops.steps.protocol import Fixed, Worker
from bgops.store import jobs, operations

_LONG_FILTER = 20_000


@dataclass(kw_only=True)
class StagedStep(BatchedStep):
    rows: StagedRows
    recheck: Template | None = None  # a query for the rows that match, if one that is done no longer does

    # A dry run's rows, which are in memory.
    sample: Store | None = field(init=False, default=None, repr=False)
    ahead: ReadAhead = field(init=False, default_factory=ReadAhead, repr=False)

    @abstractmethod
    def listings(self, session: Session, largest_batch: float) -> list[str]:
        """The query to stage now and, if a row can make its filter fail, the one to stage instead."""

    @abstractmethod
    def forget_due(self, session: Session) -> None:
        """Called once the rows that were due have been staged again."""

    @property
    def unordered_listing(self) -> str:
        """A query that has a row for each that it would write."""
        return self.rows.listing.fill()

    def weight(self, session: Session, first: int, last: int) -> int:
        """How many rows these staged ones stand for."""
        return last - first + 1

    @property
    def store(self) -> Store:
        return self.sample or StoredRows(self.record, self.ahead)

    @property
    def fixed(self) -> Fixed:
        rows = self.rows
        staged = [column.name for column in rows.staged if column.name != CYCLE]
        range_key = rows.range_key.columns if rows.range_key else ()
        return Fixed(self.kind, self.method, rows.table, rows.key, staged, range_key=range_key)

    def continue_from(self, session: Session, earlier: Self) -> None:
        if self.record.key_range:
            self.rows.range_key = earlier.rows.range_key

    def begin(self, session: Session, rows: int) -> None:
        """Staging is left to a runner, but it keeps to the keys that the method range would have had."""
        if self.rows.range_key is None:
            return
        span = self.rows.range_key.bounds_under(session, self.record.settings)
        operations.set_key_bounds(session, self.record, span, rows)
        if span is None:
            operations.set_bounds(session, self.record, None, 0, ())

    def within_range(self, session: Session) -> str:
        """A condition for the rows that were there when the step began."""
        if (span := self.record.key_range) and self.rows.range_key:
            # IS TRUE keeps the listing off the key's index, which would give the rows in key order.
            return f"({' OR '.join(self.rows.range_key.conditions(session, span))}) IS TRUE"
        return "true"

    def fix_range(self, worker: Worker) -> None:
        self.begin_round(worker)

    def begin_round(self, worker: Worker) -> None:
        """Staging is one statement that locks no row, and that commits whole or not at all."""
        connection, record = worker.connection, self.record
        with worker.long_statement():
            pacing = worker.pacer.pacing
            settings = transaction.settings(record, worker.slot, pacing.lock_timeout)
            with connection.transaction({**settings, **self.rows.planner_settings}):
                connection.rows("staging.lift_limits")
                if "work_mem" not in record.settings:
                    connection.rows("staging.raise_work_mem")
                if not store.begin_round(connection, record):
                    raise jobs.Lost
                with connection.interruptible():
                    count = self._stage(connection, *self.listings(connection, pacing.largest_batch))
                weight = self.weight(connection, record.staged_rows + 1, record.staged_rows + count)
                # So much work must not be thrown away because another session has the operation's row for a moment.
                connection.run(f"{self.signature.check}; {set_local({**BOOKKEEPING, 'lock_timeout': '8s'})}")
                named = () if self.rows.is_keyless else self.rows.columns
                store.finish_round(connection, record, worker.slot.id, count, weight, named)
                self.forget_due(connection)

    def _stage(self, session: Session, listing: str, unfiltered: str | None = None) -> int:
        types = {column.name: column.type for column in self.rows.staged}
        try:
            with session.atomic():
                return store.stage(session, self.record, listing, types, self.rows.sources)
        except DatabaseError as error:
            # A row can make the filter itself fail. Batches narrow that down to its key, so list every row for them.
            if classify(error) is not ErrorKind.BAD_ROW or not unfiltered:
                raise
            return store.stage(session, self.record, unfiltered, types, self.rows.sources)

    def rows_before_start(self, connection: Connection, enough: int) -> int:

        counting = (
            f"SELECT count(*) FROM (SELECT FROM ({self.unordered_listing}) AS listed LIMIT {enough}) AS found"
        )
        try:
            with connection.transaction(for_reading(self.record.settings), read_only=True):
                return int(connection.run(counting).rows[0]["count"])
        except DatabaseError as error:
            if classify(error) is ErrorKind.DEADLINE:
                return enough
            if not is_permanent(error):
                raise
            # A row makes the filter fail, or the query calls a function that writes.
            return self.rows.estimated_rows

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        return self.rows.next_chunk(session, self.store, span, rows)

    def select(self, session: Session, span: Range) -> list[str]:
        return [self.rows.load(session, self.store, span)]

    def counts(self, where: str | None) -> list[Count]:
        if where:
            return [counts.of_condition(self.rows, self.rows.range_key, where)]
        # A snapshot's filter, or one with a long list, costs as much for one range as for the whole table.
        is_costly = self.method == "snapshot" or len(self.text) > _LONG_FILTER
        walker = None if is_costly else self.rows.range_key
        return counts.of_filter(self.record, self.rows, walker, self.recheck, self.without_partner)
