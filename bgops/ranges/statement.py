"""A statement that runs on one range of keys at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk, KeyColumn, Range
from bgops.db.template import Template
from bgops.ranges.step import RangeStep
from bgops.steps.capture import Write


def with_range(sql: Template, first: KeyColumn, condition: str, span: Range | None) -> str:
    """The statement may carry the ends of its range into the tables that it joins."""
    if span is None:
        return sql.fill(condition, f"SELECT NULL::{first.type}", f"SELECT NULL::{first.type}")
    return sql.fill(condition, first.constant(span.low[0]), first.constant(span.high[0]))


@dataclass(kw_only=True)
class RangeStatement(RangeStep):
    kind = "range"

    batch: Write = field(default_factory=Write)

    def sql(self, condition: str, span: Range | None = None) -> str:
        return with_range(self.batch.sql, self.walker.columns[0], condition, span)

    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        texts = (self.sql(condition, chunk.span) for condition in conditions)
        return sum(self.batch.count(self.saver.run(transaction, text, self.batch.saves)) for text in texts)

    @property
    def captures_rows(self) -> bool:
        return bool(self.batch.saves)
