"""Finds out which rows a canary's batch changes."""

from collections.abc import Sequence

from bgops.batches.protocol import Batches
from bgops.db.keys import Chunk, format_key
from bgops.db.session import Session
from bgops.db.values import as_texts


class CanaryKeys:
    """Compares the batch's rows before its writes and after them, so it needs nothing from the writes themselves."""

    def __init__(self, session: Session, step: Batches, chunk: Chunk, conditions: Sequence[str]) -> None:
        self._session, self._selection = session, step.selection(chunk, conditions)
        self._before = self._rows()
        # It is named now, as the row may be gone later.
        self._last = None if self._before else step.row_name(session, chunk.span.high)

    def changed(self) -> list[str]:
        """Where the step writes other rows than those that it walks, this says how far the batch got."""
        if not self._before:
            return [f"the rows up to {self._last}"]
        after = self._rows()
        changed = [key for place, key in self._before.items() if place not in after]
        keys = list(self._before.values())
        return changed or [f"those made from {keys[0]} to {keys[-1]}"]

    def _rows(self) -> dict[str, str]:
        """Each row's key by its place, which changes when the row is written."""
        if self._selection is None:
            return {}
        table = self._selection.qualifier
        key = as_texts([column.reference(table) for column in self._selection.key] or [f"{table}.ctid"])
        select = f"SELECT concat({table}.tableoid, {table}.ctid) AS place, {key} AS key"
        return {
            row["place"]: format_key([part or "" for part in row["key"]])
            for clause in self._selection.clauses
            for row in self._session.run(f"{select} {clause}").rows
        }
