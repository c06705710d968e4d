"""Walks an operation's saved rows from the last to the first. A cursor is a statement, a chunk and a position in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bgops.db.keys import Chunk, Key, KeyColumn, Range, RowName
from bgops.db.session import Session
from bgops.store import saved
from bgops.store.operations import Record
from bgops.store.saved import Slice
from bgops.walkers.protocol import Walker

_MOST_CHUNKS = 200


@dataclass(kw_only=True)
class SavedWalker(Walker):
    kind = "saved"

    operation: int
    rows: int
    is_ordered: bool
    table: str  # the first of those that it restores
    # A runner of the first release cannot read the operation without these.
    only: bool = False
    alias: str | None = None
    columns: Sequence[KeyColumn] = ()
    index: str = ""
    unique: bool = True
    signature: str = ""
    bounding: Sequence[str] = ()

    _due_in: int | None = field(init=False, default=None)

    def open(self, record: Record) -> None:
        self._due_in = record.id if record.staging_rounds else None

    def bounds(self, session: Session) -> Range | None:
        ends = saved.ends(session, self.operation)
        return Range(*ends, includes_low=True) if ends else None

    def estimate(self, session: Session, span: Range, family: Sequence[int]) -> int:
        return self.rows

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        found, taken = self._next_slices(session, span, rows), list[Slice]()
        for each in found:
            wanted = rows - sum(len(one.numbers) for one in taken)
            is_inside = bool(taken) and each.table.is_atomic and taken[-1].statement == each.statement
            if each.table.is_atomic and not is_inside:
                whole = self.slices(
                    session,
                    Range(
                        _key(each, each.high),
                        max(span.high, (str(each.statement), "0", "1"), key=_numbers),
                        True,
                    ),
                )
                if taken and sum(len(one.numbers) for one in whole) > wanted:
                    break
                taken += whole
            elif not is_inside:
                if wanted <= 0:
                    break
                taken.append(replace(each, low=max(each.low, each.high - wanted + 1)))
                if taken[-1].low > each.low:
                    break
        end = _key(taken[-1], taken[-1].low) if taken else span.high
        return Chunk(
            Range(span.low, end, span.includes_low),
            sum(len(each.numbers) for each in taken),
            end == span.high,
        )

    def _next_slices(self, session: Session, span: Range, rows: int) -> list[Slice]:
        """Most chunks are at least half full, so it first reads only as many as a batch would then need."""
        found = self.slices(session, span, limit=min(2 * rows // saved.ROWS_IN_A_CHUNK + 2, _MOST_CHUNKS))
        is_enough = sum(len(each.numbers) for each in found) >= rows
        return found if is_enough else self.slices(session, span, limit=_MOST_CHUNKS)

    def slices(self, session: Session, span: Range, limit: int | None = None) -> list[Slice]:
        start, end = _numbers(span.low), _numbers(span.high)
        trimmed = (
            replace(
                each,
                high=start[2] - (not span.includes_low) if each.chunk == start[1] else each.high,
                low=end[2] if each.chunk == end[1] else 1,
            )
            for each in saved.chunks(session, self.operation, start, end, due_in=self._due_in, limit=limit)
        )
        return [each for each in trimmed if each.numbers]

    def conditions(self, session: Session, span: Range) -> list[str]:
        return []

    def row_name(self, session: Session, key: Key) -> RowName:
        row, *_ = replace(self).slices(session, Range(key, key, includes_low=True))
        if not row.table.key:
            return RowName(["saved row"], [str(row.numbers[0])], row.table.label)
        return RowName([column.name for column in row.table.key], saved.key_of(session, row), row.table.label)


def _numbers(key: Key) -> list[int]:
    return [int(part) for part in key]


def _key(row: Slice, position: int) -> Key:
    return str(row.statement), str(row.chunk), str(position)
