"""Work that is one SQL statement over staged rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, Range
from bgops.errors import DatabaseError
from bgops.store import staged
from bgops.walkers.protocol import Walker
from bgops.walkers.staged import StagedWalker
from bgops.work.protocol import Work, WorkContext


@dataclass(kw_only=True)
class StagedWork(Work):
    """Each pair of texts goes before and after the walker's FROM item."""

    kind = "staged"

    batch: tuple[str, str]
    # The count is the value `n0`. With `written`, the batch also returns the numbers of the rows that it wrote.
    returns_count: bool
    # A query for the numbers of staged rows that were not written. With a key, those that have changed since they were
    # staged. With no key, those that are still there, so that any others have moved.
    unwritten: tuple[str, str] | None = None
    rounds: int = 1  # how many times rows are staged before those that keep changing count as bad
    # For the last round, with the statement reading everything anew.
    fresh_batch: tuple[str, str] | None = None
    fresh_returns_count: bool = False

    _context: WorkContext = field(init=False)

    def open(self, context: WorkContext) -> None:
        self._context = context

    def sql(self, walker: Walker, condition: str, span: Range | None = None) -> str:
        return condition.join(self.batch)

    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        (rows,) = conditions
        if self.fresh_batch and self._is_last_round:
            return self._run_fresh(transaction, rows)
        if not self.fresh_batch or chunk.rows > 1:
            return self._run_staged(transaction, chunk, rows)
        # A bad row ends up in a batch of its own, and `retry` must see a correction to the table that it reads.
        # Reading that table can outlast the deadline, so the staged value is tried first.
        try:
            with transaction.connection.atomic():
                changed = self._run_staged(transaction, chunk, rows)
                transaction.run("SET CONSTRAINTS ALL IMMEDIATE")
                return changed
        except DatabaseError as error:
            if classify(error) is not ErrorKind.BAD_ROW:
                raise
            try:
                return self._run_fresh(transaction, rows)
            except DatabaseError as again:
                raise (error if classify(again) is ErrorKind.DEADLINE else again) from None

    @property
    def _is_last_round(self) -> bool:
        return self._context.record.staging_rounds >= self.rounds

    def _run_fresh(self, transaction: DeadlineSession, rows: str) -> int:
        assert self.fresh_batch
        result = self.saver.run(transaction, rows.join(self.fresh_batch), self.saved_tables)
        return int(result.rows[0]["n0"]) if self.fresh_returns_count else result.count

    def _run_staged(self, transaction: DeadlineSession, chunk: Chunk, rows: str) -> int:
        result = self.saver.run(transaction, rows.join(self.batch), self.saved_tables)
        changed = int(result.rows[0]["n0"]) if self.returns_count else result.count
        if self.unwritten and changed < chunk.rows:
            written = set(json.loads(result.rows[0].get("written") or "[]")) if result.rows else set()
            found = [row["number"] for row in transaction.run(rows.join(self.unwritten)).rows]
            self._record_changed(transaction, chunk, changed, [n for n in found if n not in written])
        return changed

    def _record_changed(
        self, transaction: DeadlineSession, chunk: Chunk, changed: int, unwritten: list[int]
    ) -> None:
        walker, record = self._context.walker, self._context.record
        assert isinstance(walker, StagedWalker)
        if not walker.is_keyless:
            keys = staged.names(transaction, record, unwritten, walker.named_by) if unwritten else []
            rows = [staged.ChangedRow(number, key) for number, key in zip(unwritten, keys, strict=True)]
        else:
            moved = chunk.rows - changed - len(unwritten)
            rows = [staged.ChangedRow(int(chunk.span.high[0]), (), moved)] if moved > 0 else []
        staged.add_changed(transaction, record, rows, is_due=not self._is_last_round)
