"""Keeps what the catalog said of an undo's tables from batch to batch."""

from collections.abc import Sequence

from bgops.db.queries import query
from bgops.db.session import Session
from bgops.errors import DatabaseError, Refused
from bgops.steps.saved_tables import SavedTable
from bgops.undo import target
from bgops.undo.target import UndoTable

CONFLICT = "55000"  # the row is not in the state that is needed


class Targets:
    def __init__(self) -> None:
        self._found: dict[str, UndoTable | None] = {}
        self._checks: dict[str, str] = {}  # SQL that locks a table, and fails if it has changed
        self.were_reused = False

    def read(self, session: Session, tables: Sequence[SavedTable], *, force: bool) -> None:
        """Must be called in each transaction. If it then fails and `were_reused`, a table may have changed."""
        self.were_reused = False
        for name, table in {repr(each): each for each in tables}.items():
            if name in self._checks:
                session.later(self._checks[name])
                self.were_reused = True
                continue
            signature = session.later(query("undo.signature", name=table.name))
            try:
                found = self._found[name] = target.look_up(session, table, force=force, lock=True)
            except Refused as refusal:
                raise DatabaseError(str(refusal), CONFLICT) from None
            if found and found.saved.name == table.name:
                check = query("steps.require_signature", names=[table.name], **signature.rows[0])
                self._checks[name] = f"{target.locking(table)}; {check}"

    def __getitem__(self, table: SavedTable) -> UndoTable | None:
        """None if its whole schema was dropped."""
        return self._found[repr(table)]
