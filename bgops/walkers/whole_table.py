"""Reads a table in one piece. It is only for `verify`, where there is no key to walk."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.db.keys import Chunk, KeyColumn, Range
from bgops.db.session import Session
from bgops.walkers.protocol import Walker


@dataclass(kw_only=True)
class WholeTableWalker(Walker):
    kind = "whole table"

    table: str
    only: bool
    alias: str | None
    columns: Sequence[KeyColumn] = ()

    def bounds(self, session: Session) -> Range | None:
        return Range((), ())

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        return Chunk(span, session.run(f"SELECT count(*) FROM {self.source}").rows[0]["count"], is_last=True)

    def conditions(self, session: Session, span: Range) -> list[str]:
        return ["true"]
