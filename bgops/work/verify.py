"""Work that changes nothing, and counts the rows that still match a filter."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk, Range
from bgops.db.session import Session
from bgops.walkers.protocol import Walker
from bgops.work.protocol import Recheck, Work


@dataclass(kw_only=True)
class VerifyWork(Work):
    kind = "verify"

    matching: Recheck
    finding: str | None = None  # what to say of the rows that it counts, if they are not simply the filter's

    def sql(self, walker: Walker, condition: str, span: Range | None = None) -> str:
        return self._count_query(condition)

    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        """The rows that it counts as changed are those that match."""
        return sum(self.count(transaction, condition) for condition in conditions)

    def count(self, session: Session, condition: str) -> int:
        return int(session.run(self._count_query(condition)).rows[0]["count"])

    def _count_query(self, condition: str) -> str:
        head, tail = self.matching
        return f"SELECT count(*) FROM ({head}({condition}){tail}) matching"
