"""A statement that runs on some of its staged rows at a time.

For `UPDATE t SET rank = r.n FROM ranks r WHERE r.id = t.id`, a snapshot stages each key and value, and a batch is:

    UPDATE t SET rank = bgops_value0
    FROM (SELECT bgops_key0::int8, bgops_value0::bigint, ... FROM unnest(<the batch's staged texts>)) AS bgops_staged
    WHERE t.id = bgops_staged.bgops_key0

Under `list` only the key is staged, and a batch is the user's own statement with `EXISTS (<those rows>)` added.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from bgops.batches.protocol import Selection
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Chunk, Key, RowName
from bgops.db.queries import query
from bgops.db.quoting import Sql
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings
from bgops.errors import DatabaseError
from bgops.staging import sampling
from bgops.staging.rows import numbers
from bgops.staging.step import StagedStep
from bgops.staging.store import ChangedRow, StoredRows
from bgops.steps import bad_rows
from bgops.steps.capture import Write
from bgops.steps.protocol import Fixed, Worker
from bgops.steps.stops import Again, Failure, Stop
from bgops.steps.watch import RUN_DEFERRED
from bgops.text import plural

NO_KEY = "with no key, they cannot be found again"


def probe(sql: Template) -> str:
    """A batch's SQL as it is planned before any row is staged."""
    return sql.fill(low="1")


@dataclass(kw_only=True)
class StagedStatement(StagedStep):
    kind = "staged"

    # With the value `written`, it also returns the numbers of the rows that it wrote.
    batch: Write = field(default_factory=Write)
    # A query for the numbers of staged rows that were not written. With a key, those that have changed since they were
    # staged. With no key, those that are still there, so that any others have moved.
    unwritten: Template | None = None
    rounds: int = 1  # how many times rows are staged before those that keep changing count as bad
    fresh_batch: Write | None = None  # for the last round, with the statement reading everything anew
    cannot_stage_again: str | None = None  # why `retry` must not evaluate changed rows afresh, if it must not
    may_leave_changed: bool = False  # whether `retry` then accepts them as they are
    # A single row whose staged value has failed, with the error.
    _failed: tuple[Key, DatabaseError] | None = field(init=False, default=None)

    @property
    def fixed(self) -> Fixed:
        return replace(super().fixed, stages_again=self.rounds > 1)

    def continue_from(self, session: Session, earlier: Self) -> None:
        super().continue_from(session, earlier)
        if self.record.bounded and len(self.rows.staged) > len(earlier.rows.staged):
            # The rows have come to refer to each other, but were not staged in that order.
            self.rows.staged, self.rows.ordering = self.rows.staged[:-1], None

    def listings(self, session: Session, largest_batch: float) -> list[str]:
        rows = self.rows
        condition = self._due() if self.record.bounded and not rows.is_keyless else self.within_range(session)
        if rows.ordering:
            return [rows.ordering.fill(rows.listing.fill(condition))]
        return [each.fill(condition) for each in (rows.listing, rows.unfiltered_listing) if each]

    def _due(self) -> str:
        keys = [self.rows.staged[place] for place in self.rows.named_by]
        columns = ", ".join(f"{each.read(f'key[{n}]')} AS {each.name}" for n, each in enumerate(keys, 1))
        due = query("staging.due_keys", id=self.record.id, columns=Sql(columns))
        return f"EXISTS (SELECT FROM ({due}) AS bgops_staged WHERE {self.rows.match})"

    def rows_due(self, session: Session) -> int:
        return 0 if self.may_leave_changed else StoredRows(self.record).changed(session).due

    def forget_due(self, session: Session) -> None:
        session.rows("staging.forget_due", id=self.record.id)

    def begin_round(self, worker: Worker) -> None:
        if self.record.bounded and self.cannot_stage_again:
            raise Stop(self._left_alone(f"rows of {self.record.table_name} changed after being staged"))
        super().begin_round(worker)

    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        holes = conditions[0], str(numbers(chunk.span)[0])
        if self.fresh_batch and self._is_last_round:
            return self._write_fresh(transaction, self.fresh_batch, holes)
        if not self.fresh_batch or chunk.rows > 1:
            return self._write_staged(transaction, chunk, holes)
        # A bad row ends up in a batch of its own, and `retry` must see a correction to the table that it reads.
        # Reading that table can outlast the deadline, so the staged value is tried first.
        failed, self._failed = self._failed, None
        if failed and failed[0] == chunk.span.high:
            try:
                return self._write_fresh(transaction, self.fresh_batch, holes)
            except DatabaseError as error:
                raise (failed[1] if classify(error) is ErrorKind.DEADLINE else error) from None
        try:
            changed = self._write_staged(transaction, chunk, holes)
            transaction.run(RUN_DEFERRED)
        except DatabaseError as error:
            if classify(error) is not ErrorKind.BAD_ROW:
                raise
            self._failed = chunk.span.high, error
            raise Again from None
        return changed

    def _left_alone(self, message: str, logged: str | None = None) -> Failure:
        if self.may_leave_changed:
            return Failure(
                f"{message}; {self.cannot_stage_again}", logged, "Check those rows, which stay as they are"
            )
        if self.cannot_stage_again:
            way_out = f"Correct those rows yourself, then run: bgops cancel {self.record.id}"
            return Failure(f"{message}; {self.cannot_stage_again}. {way_out}", logged, fix=None)
        purpose = "list the table again" if self.rows.is_keyless else "evaluate such rows afresh"
        return Failure(message, logged, f"If bgops may {purpose}")

    @property
    def _is_last_round(self) -> bool:
        return self.store.rounds >= self.rounds

    def _write_fresh(self, session: Session, fresh: Write, holes: tuple[str, str]) -> int:
        return fresh.count(self.saver.run(session, fresh.sql.fill(*holes), fresh.saves))

    def _write_staged(self, session: Session, chunk: Chunk, holes: tuple[str, str]) -> int:
        result = self.saver.run(session, self.batch.sql.fill(*holes), self.batch.saves)
        changed = self.batch.count(result)
        if self.unwritten and changed < chunk.rows:
            written = set(json.loads(result.rows[0].get("written") or "[]")) if result.rows else set()
            found = [row["number"] for row in session.run(self.unwritten.fill(*holes)).rows]
            self._record_changed(session, chunk, changed, [n for n in found if n not in written])
        return changed

    def _record_changed(self, session: Session, chunk: Chunk, changed: int, unwritten: list[int]) -> None:
        if self.rows.is_keyless:
            moved = chunk.rows - changed - len(unwritten)
            rows = [ChangedRow(int(chunk.span.high[0]), (), moved)] if moved > 0 else []
        else:
            keys = self.store.values(session, unwritten, self.rows.named_by) if unwritten else []
            rows = [ChangedRow(number, key) for number, key in zip(unwritten, keys, strict=True)]
        self.store.add_changed(session, rows, is_due=not self._is_last_round)

    def why_unfinished(self, session: Session) -> Failure | None:
        record, changed = self.record, StoredRows(self.record).changed(session)
        if record.bad_rows:
            return bad_rows.at_the_end(session, record, record.bad_rows + changed.bad)
        if not changed.bad:
            return None
        count = plural(changed.bad, "row")
        summary = f"the rest is done, but {count} changed after being staged, and had to be left alone"
        names = [column.name for column in self.rows.columns]
        example = f", such as the one with {RowName(names, changed.example)}" if changed.example else ""
        return self._left_alone(summary + example, summary)

    def row_name(self, session: Session, key: Key) -> RowName:
        names = [column.name for column in self.rows.columns] or ["row number"]
        return RowName(names, self.rows.name_of(session, self.store, key))

    def selection(self, chunk: Chunk, conditions: Sequence[str]) -> Selection | None:
        rows = self.rows
        if rows.inserts:
            return None
        clause = rows.joined.fill(conditions[0], str(numbers(chunk.span)[0]))
        return Selection(rows.qualifier, rows.key, not rows.is_keyless, [clause])

    @property
    def captures_rows(self) -> bool:
        return bool(self.batch.saves)

    @property
    def deletes_in_order(self) -> bool:
        return self.rows.ordering is not None

    def require_runnable(self, session: Session) -> None:
        session.run(f"EXPLAIN {probe(self.batch.sql)}")

    def try_out(self, bench: Bench) -> Findings:
        return sampling.try_out(bench, self)
