"""Work that is one SQL statement over a range of keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.db.deadline import DeadlineSession
from bgops.db.keys import Chunk, Range
from bgops.walkers.protocol import Walker
from bgops.work.protocol import Work, WorkContext


@dataclass(kw_only=True)
class StatementWork(Work):
    kind = "statement"

    batch: tuple[str, str]  # the statement's text before the range, and after it
    returns_count: bool  # whether its row count comes as the value `n0`
    # The same statement with the range carried into what it joins. Between its pieces of text, 1 stands for the range,
    # and 2 and 3 for its first and last key. A runner that ignores this gets the same result, more slowly.
    carrying: Sequence[str | int] | None = None

    _walker: Walker = field(init=False)

    def open(self, context: WorkContext) -> None:
        self._walker = context.walker

    def sql(self, walker: Walker, condition: str, span: Range | None = None) -> str:
        if not (self.carrying and span):
            return f"({condition})".join(self.batch)
        holes = {
            1: condition,
            2: walker.columns[0].constant(span.low[0]),
            3: walker.columns[0].constant(span.high[0]),
        }
        return "".join(piece if isinstance(piece, str) else f"({holes[piece]})" for piece in self.carrying)

    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        texts = (self.sql(self._walker, condition, chunk.span) for condition in conditions)
        results = (self.saver.run(transaction, text, self.saved_tables) for text in texts)
        return sum(result.rows[0]["n0"] if self.returns_count else result.count for result in results)
