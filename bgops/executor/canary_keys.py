"""Finds out which rows a canary's batch changes."""

from collections.abc import Sequence

from bgops.db.keys import Chunk, format_key
from bgops.db.session import Session
from bgops.walkers.protocol import Walker


class CanaryKeys:
    """Compares the batch's rows before the work and after it, so it needs nothing from the work itself."""

    def __init__(self, session: Session, walker: Walker, chunk: Chunk, conditions: Sequence[str]) -> None:
        self._session, self._walker, self._conditions = session, walker, conditions
        self._before = self._rows()
        # It is named now, as the row may be gone later.
        self._last = None if self._before else walker.row_name(session, chunk.span.high)

    def changed(self) -> list[str]:
        """Where the work writes other rows than those that it walks, this says how far the batch got."""
        if not self._before:
            return [f"the rows up to {self._last}"]
        after = self._rows()
        changed = [key for place, key in self._before.items() if place not in after]
        keys = list(self._before.values())
        return changed or [f"those made from {keys[0]} to {keys[-1]}"]

    def _rows(self) -> dict[str, str]:
        """Each row's key by its place, which changes when the row is written."""
        table = self._walker.qualifier
        key = ", ".join(f"concat({column.reference(table)})" for column in self._walker.columns)
        return {
            row["place"]: format_key(row["key"])
            for condition in self._conditions
            if (rows := self._walker.rows_in(condition))
            for row in self._session.run(
                f"SELECT concat({table}.tableoid, {table}.ctid) AS place, ARRAY[{key}] AS key {rows}"
            ).rows
        }
