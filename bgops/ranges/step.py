"""A step whose cursor is a key of its table. Its subclasses say what a batch does to a range of keys."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from bgops.batches import transaction
from bgops.batches.protocol import Selection
from bgops.batches.step import BatchedStep
from bgops.db.keys import Chunk, Key, Range, RowName
from bgops.db.session import Connection, Session
from bgops.db.settings import for_reading
from bgops.db.template import Template
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings
from bgops.errors import DatabaseError
from bgops.ranges import remainder, sampling
from bgops.steps import counts
from bgops.steps.counts import Count
from bgops.steps.key_walk import WALKING, KeyWalker
from bgops.steps.protocol import Fixed, Worker
from bgops.steps.stops import Failed
from bgops.store import operations

_BOUNDS_REPLY_TIMEOUT = 90.0


@dataclass(kw_only=True)
class RangeStep(BatchedStep):
    method: str | None = "range"
    walker: KeyWalker
    matching: Template | None = None  # a query for the rows of a range that the filter matches
    recheck: Template | None = None  # the same, if a row that is done no longer matches

    @abstractmethod
    def sql(self, condition: str, span: Range | None = None) -> str:
        """What a batch runs for one of its conditions. Without a range, it is only to be planned."""

    @property
    def fixed(self) -> Fixed:
        key = self.walker.columns
        return Fixed(self.kind, self.method, self.walker.table, key, range_key=key)

    def begin(self, session: Session, rows: int) -> None:
        # They are read again, as a predecessor may have finished since the step was compiled.
        span = self.walker.bounds_under(session, self.record.settings)
        operations.set_key_bounds(session, self.record, span, rows)
        operations.set_bounds(session, self.record, span, rows, self.walker.columns)

    def prepare(self, worker: Worker) -> None:
        self.walker.expect_partitions(len(self.record.family))
        super().prepare(worker)

    def fix_range(self, worker: Worker) -> None:
        """An operation that had a predecessor gets its range only now, as that one may have added rows."""
        connection, record = worker.connection, self.record
        connection.reply_timeout = _BOUNDS_REPLY_TIMEOUT
        try:
            with connection.transaction(
                transaction.settings(record, worker.slot, worker.pacer.pacing.lock_timeout)
            ):
                span = record.key_range or self.walker.bounds(connection)
                rows = self.walker.estimate(connection, span, record.family) if span else 0
                connection.run(self.signature.check)
                operations.set_bounds(connection, record, span, rows, self.walker.columns)
        except DatabaseError as error:
            raise Failed(error) from None

    def rows_before_start(self, connection: Connection, enough: int) -> int:
        with connection.transaction(for_reading(self.record.settings), read_only=True):
            span = self.walker.bounds(connection)
        with connection.transaction(for_reading(self.record.settings), WALKING, read_only=True):
            return self.walker.next_chunk(connection, span, enough).rows if span else 0

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        return self.walker.next_chunk(session, span, rows)

    def select(self, session: Session, span: Range) -> list[str]:
        return self.walker.conditions(session, span)

    def from_first_row(self, session: Session, span: Range) -> Range:
        return self.walker.from_first_row(session, span)

    def row_name(self, session: Session, key: Key) -> RowName:
        return RowName(self.walker.names, key)

    def selection(self, chunk: Chunk, conditions: Sequence[str]) -> Selection:
        walker = self.walker
        clauses = [f"FROM {walker.source} WHERE {condition}" for condition in conditions]
        return Selection(walker.qualifier, walker.columns, walker.unique, clauses)

    @property
    def if_nothing_fits(self) -> str:
        return f"{super().if_nothing_fits}; check that the index {self.walker.index} exists"

    def require_runnable(self, session: Session) -> None:
        walk = f"SELECT FROM {self.walker.source} ORDER BY {self.walker.order()}"
        # This condition rules out no partition.
        session.run(f"EXPLAIN {walk}; EXPLAIN {self.sql('NULL IS NULL')}")

    def keys_left(self, connection: Connection) -> list[str]:
        return remainder.keys_left(connection, self.record, self.walker)

    def counts(self, where: str | None) -> list[Count]:
        if where:
            return [counts.of_condition(self.walker, self.walker, where)]
        return counts.of_filter(self.record, self.walker, self.walker, self.recheck, self.without_partner)

    def try_out(self, bench: Bench) -> Findings:
        return sampling.try_out(bench, self, self.walker, self.matching)
