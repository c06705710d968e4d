"""Writes a scope's difference within a deadline, or splits the scope into parts that can meet it.

The comparison locks no rows, so it may be slow. The writes end before `deadlock_timeout`, so a transaction that
waits for them never gets as far as looking for a deadlock, and cannot be chosen as its victim.
"""

import time
from collections.abc import Sequence

from bgops.db.errors import ErrorKind, classify
from bgops.db.queries import query
from bgops.db.quoting import Sql, milliseconds
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.options import Pacing
from bgops.reconciler.columns import Scope
from bgops.reconciler.comparison import Comparison
from bgops.store import marks
from bgops.units import format_duration

# The most rows that one transaction writes.
_MOST_WRITES = 10_000


class RowTooSlow(DatabaseError):
    """A single row missed the deadline, so there is no smaller part to try."""


class Writer:
    def __init__(self, name: str) -> None:
        self._name = name
        self._most = _MOST_WRITES

    def reset_size(self) -> None:
        self._most = _MOST_WRITES

    def write(
        self, connection: Connection, comparison: Comparison, scope: Scope
    ) -> tuple[int, Sequence[Scope]]:
        """Returns the rows written, or the parts to refresh instead. If it writes, it also commits.

        Each part is compared again in its own turn, so no answer outlives the reconciler's lock.
        """
        deadline = Pacing().deadline(connection.value("health.deadlock_timeout"))
        connection.run("SAVEPOINT bgops_writes")
        while True:
            difference = comparison.open(connection, scope, self._most)
            if difference.parts or not difference.rows:
                marks.count_refresh(connection, self._name, 0)
                return 0, difference.parts
            began = time.monotonic()
            try:
                written = self._commit(connection, comparison, deadline)
            except DatabaseError as error:
                if classify(error) is not ErrorKind.DEADLINE or not connection.in_transaction:
                    raise
                if difference.rows == 1:
                    # One slow row says nothing about the others.
                    self.reset_size()
                    raise _too_slow(comparison, deadline) from None
                connection.run("ROLLBACK TO SAVEPOINT bgops_writes")
                self._most = max(difference.rows // 4, 1)
            else:
                fits = int(difference.rows * deadline / 2 / max(time.monotonic() - began, 0.001))
                self._most = min(max(self._most, fits), _MOST_WRITES)
                return written, []

    def _commit(self, connection: Connection, comparison: Comparison, deadline: float) -> int:
        """Sends the writes and COMMIT in one message, so that a runner that freezes holds no row."""
        block = query(
            "reconciler.write_block",
            write=comparison.write("bgops_compared.writes"),
            count=marks.counting_refresh(self._name, Sql("bgops_written")),
        )
        text = query("reconciler.write_within", milliseconds=milliseconds(deadline), block=block)
        return int(connection.commit_after(text)["written"])


def _too_slow(comparison: Comparison, deadline: float) -> RowTooSlow:
    return RowTooSlow(
        f"one row of {comparison.table.label} cannot be written within {format_duration(deadline)}, which is "
        "half of deadlock_timeout and at most 2s; look for a slow trigger or an unindexed foreign key to it",
        "57014",
    )
