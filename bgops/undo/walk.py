"""Walks an operation's saved rows from the last to the first. A cursor is a statement, a chunk and a position in it."""

from dataclasses import dataclass, replace

from bgops.db.keys import Chunk, Key, Range, RowName
from bgops.db.session import Session
from bgops.steps.saved_tables import ROWS_IN_A_CHUNK
from bgops.undo import store
from bgops.undo.store import Slice

_MOST_CHUNKS, _MOST_BYTES = 200, 6_000_000


@dataclass(frozen=True)
class SavedWalker:
    operation: int
    due_in: int | None = None  # an undo, if only its conflicts that are to be tried again are wanted

    def bounds(self, session: Session) -> Range | None:
        ends = store.ends(session, self.operation)
        return Range(*ends, includes_low=True) if ends else None

    def next_slices(self, session: Session, span: Range, rows: int) -> tuple[Chunk, list[Slice]]:
        """A batch undoes one unit, or a part of one, so it has the same few statements however many tables
        there are."""
        unit, taken = self._next_unit(session, span, rows), list[Slice]()
        for each in unit:
            wanted = rows - sum(len(one.numbers) for one in taken)
            if each.table.is_atomic:
                taken.append(each)
            elif wanted > 0 and sum(one.bytes for one in taken) < _MOST_BYTES:
                taken.append(replace(each, low=max(each.low, each.high - wanted + 1)))
        end = _key(taken[-1], taken[-1].low) if taken else span.high
        examined = sum(len(each.numbers) for each in taken)
        return Chunk(Range(span.low, end, span.includes_low), examined, end == span.high), taken

    def _next_unit(self, session: Session, span: Range, rows: int) -> list[Slice]:
        """Most chunks are at least half full, so it first reads only as many as a batch would then need."""
        for limit in (min(2 * rows // ROWS_IN_A_CHUNK + 8, _MOST_CHUNKS), _MOST_CHUNKS, None):
            found = self.slices(session, span, limit)
            unit = store.units(found)[0] if found else []
            # The first chunk is left out if its rows are done.
            if limit is None or len(found) < limit - 1 or len(unit) < len(found):
                break
            is_enough = limit == _MOST_CHUNKS or sum(len(each.numbers) for each in unit) >= rows
            if is_enough and not unit[0].table.is_atomic:
                break
        return unit

    def slices(self, session: Session, span: Range, limit: int | None = None) -> list[Slice]:
        start, end = _numbers(span.low), _numbers(span.high)
        trimmed = (
            replace(
                each,
                high=start[2] - (not span.includes_low) if each.chunk == start[1] else each.high,
                low=end[2] if each.chunk == end[1] else 1,
            )
            for each in store.chunks(session, self.operation, start, end, due_in=self.due_in, limit=limit)
        )
        return [each for each in trimmed if each.numbers]

    def row_name(self, session: Session, key: Key) -> RowName:
        row, *_ = replace(self, due_in=None).slices(session, Range(key, key, includes_low=True))
        if not row.table.key:
            return RowName(["saved row"], [str(row.numbers[0])], row.table.label)
        return RowName([column.name for column in row.table.key], store.key_of(session, row), row.table.label)


def _numbers(key: Key) -> list[int]:
    return [int(part) for part in key]


def _key(row: Slice, position: int) -> Key:
    return str(row.statement), str(row.chunk), str(position)
