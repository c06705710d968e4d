"""Work that is one SQL statement."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk
from bgops.walkers.protocol import Walker
from bgops.work.protocol import Work


@dataclass(kw_only=True)
class StatementWork(Work):
    kind = "statement"

    batch: tuple[str, str]  # the statement's text before the range, and after it
    returns_count: bool  # whether its row count comes as the value `n0`

    def sql(self, walker: Walker, condition: str) -> str:
        return self._with_range(condition)

    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        results = (transaction.run(self._with_range(condition)) for condition in conditions)
        return sum(result.rows[0]["n0"] if self.returns_count else result.count for result in results)

    def _with_range(self, condition: str) -> str:
        return f"({condition})".join(self.batch)
