"""What a pacing check is given, and what it may answer."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from bgops.config import Database
from bgops.db.session import FAST_BOOKKEEPING, Connection, Session
from bgops.log import Log
from bgops.options import Pacing
from bgops.pacing.sizing import BatchStats
from bgops.store import operations
from bgops.store.operations import Record
from bgops.store.pace import SlotState
from bgops.waits import Hold

# Under a rate, one batch uses at most this many seconds of the budget, so that the load is even.
BURST = 0.2


@dataclass(frozen=True)
class Delay:
    """The slot keeps the operation, and asks again after this long."""

    seconds: float


@dataclass(frozen=True)
class CanaryReached:
    canary: int
    rows_changed: int


Objection: TypeAlias = Delay | Hold | CanaryReached


@dataclass(frozen=True)
class Limit:
    """How many rows the next batch should change."""

    rows: float = math.inf
    overrides_batch_size: bool = False
    roll_back_above: float = math.inf
    names_keys: bool = False
    seconds: float = math.inf  # how long it should take, if less than --batch-time


@dataclass(frozen=True)
class PacingContext:
    connection: Connection
    record: Record
    slot: str | None  # None for work that runs outside the queue, such as `verify`
    defaults: Mapping[str, Any]  # from the runner's config, over those that the operation was queued under
    log: Log
    shared: dict[type, Any]  # what checks remember for the whole database, by its type


@dataclass(frozen=True)
class Review:
    """What a check needs to judge its options when they are given."""

    session: Session
    pacing: Pacing
    database: Database
    relation: int = 0  # 0 where a database's defaults are judged, with no table
    table_name: str = ""


class Blocker(str):
    """A warning about something that will hold work until a person fixes it."""

    __slots__ = ()


class _Warned(set[tuple[int, str]]):
    """The warnings that this process has given, each with its operation."""


class Check:
    """One reason to slow down. A slot makes its checks anew whenever the operation's options change."""

    def __init__(self, context: PacingContext, pacing: Pacing) -> None:
        self.context, self.connection, self.pacing = context, context.connection, pacing

    @staticmethod
    def review(given: Review) -> Iterable[str]:
        """Refuses options that cannot work, and returns warnings about those that may surprise."""
        return ()

    def objection(self, state: SlotState) -> Objection | None:
        """Why the next batch may not run yet, if it may not."""
        return None

    def limit(self, state: SlotState) -> Limit:
        """Asked once no check objects."""
        return Limit()

    def record(self, batch: BatchStats) -> float:
        """Called after each batch. Returns the seconds for which it will delay the next one."""
        return 0.0

    def warn_once(self, problem: str, level: int = logging.WARNING) -> None:
        """Writes to the log and the operation's history, once however many slots this process takes."""
        operation, warned = self.context.record.id, self.context.shared.setdefault(_Warned, _Warned())
        if (operation, problem) in warned:
            return
        warned.add((operation, problem))
        self.context.log.event("warning", level, operation=operation, reason=problem)
        with self.connection.transaction(FAST_BOOKKEEPING):
            operations.note(self.connection, operation, "warning", problem, routine=True)

    def repeat_warning(self, problem: str) -> None:
        """For what `review` also warns of. `run` has printed that, and hides this level; `schedule` shows it."""
        self.warn_once(problem, logging.INFO)


class ServerCheck(Check):
    """A check of the server's health, which is too costly to make before every batch."""

    _EVERY = 0.25
    _checked_at = -math.inf
    is_urgent = False  # whether it must be made before every batch all the same

    def objection(self, state: SlotState) -> Objection | None:
        if time.monotonic() - self._checked_at < self._EVERY and not self.is_urgent:
            return None
        objection = self.probe(state)
        if objection is None:
            self._checked_at = time.monotonic()
        return objection

    def probe(self, state: SlotState) -> Delay | Hold | None:
        raise NotImplementedError
