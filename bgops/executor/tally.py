"""Counts what a batch writes to each table."""

from typing import TypeAlias

from bgops.db.session import Session
from bgops.work.protocol import Work

# By table, the rows inserted, updated and deleted.
Written: TypeAlias = dict[str, list[int]]

_VERBS = ("INSERT", "UPDATE", "DELETE")


class Tally:
    """Unless the work makes one simple write, this reads the server's counters before and after it.

    They include what foreign keys, triggers and upserts do, which no statement reports.
    """

    def __init__(self, session: Session, work: Work) -> None:
        self._session, self._work = session, work
        self._before = self._counters()

    def written(self, changed: int) -> Written:
        if self._work.verb:
            found = {
                label: [changed * (verb == self._work.verb) for verb in _VERBS] for label in self._work.tables
            }
        else:
            found = {
                label: [after - before for after, before in zip(counts, self._before[label], strict=True)]
                for label, counts in self._counters().items()
            }
        return {label: counts for label, counts in found.items() if any(counts)}

    def _counters(self) -> Written:
        if self._work.verb or not self._work.tables:
            return {}
        return {
            row["label"]: row["counts"]
            for row in self._session.rows("catalog.rows_written", tables=self._work.tables)
        }


def total(written: Written) -> int:
    return sum(map(sum, written.values()))
