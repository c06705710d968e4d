"""Looks at what a batch's triggers and functions have written, before the batch commits.

The backend's own locks name the tables that it has written. Its row counters, read before and after the writes, say
how. Whatever the step's own statements do not account for was done by a trigger, a rule or a function.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from bgops.db import routines
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import REFUSED
from bgops.db.queries import query
from bgops.db.quoting import Sql, literal
from bgops.db.session import Reply, Row, Session
from bgops.errors import DatabaseError
from bgops.steps.saved_tables import DELETE, INSERT, UPDATE
from bgops.steps.stops import Again, TriggerWrites
from bgops.store.operations import Record

# Deferred triggers would otherwise run in COMMIT, which no timeout covers.
RUN_DEFERRED = "SET CONSTRAINTS ALL IMMEDIATE"
VERBS = (INSERT, UPDATE, DELETE)
UNDO_GUARD = "undo-trigger"

# Rows by table and verb. A partition counts as the table that it belongs to.
Writes: TypeAlias = Mapping[tuple[int, str], float]


class Observer:
    """Each slot has one, which remembers the tables that its batches have written."""

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._at_start: Reply | None = None
        self._before: dict[int, Sequence[int]] = {}
        self._is_certain = True
        self._locked: list[int] = []

    def begin(self, session: Session) -> None:
        tables = Sql(f"{literal(sorted(self._known))}::oid[]")
        self._at_start, self._before = session.later(query("steps.touched", tables=tables, untracked=0)), {}

    @contextmanager
    def ignoring(self, session: Session) -> Iterator[None]:
        earlier = {row["oid"]: row["counts"] for row in self._of_locked(session)}
        yield
        for row in self._of_locked(session):
            oid, before = row["oid"], self._before.get(row["oid"], (0, 0, 0))
            start = earlier.get(oid, before)
            self._before[oid] = [
                b + now - was for b, now, was in zip(before, row["counts"], start, strict=True)
            ]

    def others(self, session: Session, own: Writes) -> dict[int, list[str]]:
        """Runs the deferred triggers, and returns by table the verbs that `own` does not account for."""
        rows = self._of_locked(session, first=f"{RUN_DEFERRED}; ")
        # The counters run on from earlier transactions, so those of a table that is met for the first time may be high.
        self._is_certain = all(row["oid"] in self._known for row in rows)
        self._locked = [row["oid"] for row in rows]
        self._known.update(self._locked)
        totals: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for row in rows:
            for verb, now, before in zip(
                VERBS, row["counts"], self._before.get(row["oid"], (0, 0, 0)), strict=True
            ):
                totals[row["root"]][verb] += now - before
        for root in {
            row["root"] for row in rows if row["root"] != row["oid"] and (row["root"], UPDATE) in own
        }:
            # A row that moves to another partition is counted as deleted and inserted.
            moved = min(totals[root][INSERT], totals[root][DELETE])
            totals[root].update({INSERT: -moved, DELETE: -moved, UPDATE: moved})
        found = {
            root: [v for v in VERBS if counts[v] > own.get((root, v), 0)] for root, counts in totals.items()
        }
        return {root: verbs for root, verbs in found.items() if verbs}

    def require_certain(self) -> None:
        if not self._is_certain:
            raise Again

    def require_undoable(
        self,
        session: Session,
        others: Mapping[int, Sequence[str]],
        restored: Collection[int],
        allowed: Collection[str],
    ) -> None:
        """Triggers may add rows to a table that is not restored, as an audit log does. Nothing else can be put back."""
        harmed = [table for table, verbs in others.items() if table in restored or list(verbs) != [INSERT]]
        if not harmed or UNDO_GUARD in allowed:
            return
        self.require_certain()
        found, blamed = routines.triggers(session, {*self._locked, *others, *restored}), {}
        for table in harmed:
            writers = routines.writers(session, found, table)
            guilty = routines.not_waived(writers, UNDO_GUARD, allowed)
            if guilty or not writers:
                blamed[session.value("catalog.label", table=table)] = guilty
        if blamed:
            triggers = list({each.name: each for some in blamed.values() for each in some}.values())
            raise undo_refusal(triggers, f"changes rows of {', '.join(blamed)}")

    def _of_locked(self, session: Session, first: str = "") -> list[Row]:
        tables = Sql(query("steps.locked_for_writing"))
        rows = session.run(first + query("steps.touched", tables=tables, untracked=1)).rows
        if self._at_start:
            self._before = {row["oid"]: row["counts"] for row in self._at_start.rows}
            self._at_start = None
        return rows


def undo_refusal(triggers: Sequence[routines.Trigger], effect: str) -> DatabaseError:
    flags = routines.allow_flags(UNDO_GUARD, triggers) or f"--allow {UNDO_GUARD}"
    return DatabaseError(
        f"{' or '.join(map(str, triggers)) or 'a function'} {effect}, so an undo could not put everything back as it "
        f"was; to accept that, repeat the command with {flags}",
        REFUSED,
    )


# Undoes what these saving statements have saved, in a savepoint that it rolls back, and raises if that is not exact.
TryUndo: TypeAlias = Callable[[DeadlineSession, Record, Sequence[int], Observer], None]


@dataclass(frozen=True)
class TableWrite:
    table: int
    verb: str
    is_counted: bool = False  # whether the step's count of changed rows is exactly these


@dataclass
class Watch:
    """What a step that sets off the user's code must look for."""

    own: Sequence[TableWrite]
    read: Sequence[int]  # it is compiled again if triggers write one of these tables
    expected: Sequence[TableWrite]  # those writes of triggers that it was compiled for
    keeps_undo: bool
    allowed: Sequence[str]
    observer: Observer = field(init=False, default_factory=Observer, repr=False, compare=False)

    def own_writes(self, changed: int) -> Writes:
        return {(each.table, each.verb): changed if each.is_counted else math.inf for each in self.own}

    def look(self, session: Session, own: Writes, restored: Collection[int]) -> bool:
        """Raises unless the batch may commit. Returns whether the user's code has written anything."""
        others = self.observer.others(session, own)
        if self.keeps_undo:
            self.observer.require_undoable(session, others, restored, self.allowed)
        news = {
            table: verbs
            for table, verbs in others.items()
            if table in self.read and any(TableWrite(table, verb) not in self.expected for verb in verbs)
        }
        if news:
            self.observer.require_certain()
            raise TriggerWrites(
                {
                    session.value("catalog.topmost", tables=[table]): [
                        verb for verb in VERBS if verb in verbs or TableWrite(table, verb) in self.expected
                    ]
                    for table, verbs in news.items()
                }
            )
        return bool(others)
