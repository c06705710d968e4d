"""Why a slot stops working a step. `bgops.executor.statuses` turns each reason into a status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from bgops.errors import DatabaseError
from bgops.pacing.protocol import CanaryReached
from bgops.waits import Hold


@dataclass(frozen=True)
class TooManyBadRows:
    """More rows have failed than --skip-errors allows."""


@dataclass(frozen=True)
class KeysAreWaiting:
    """So many keys are waiting that the whole operation should wait with them."""


@dataclass(frozen=True)
class Failure:
    message: str
    logged: str | None = None  # the message without any row's values, where that differs
    # What to do before it is tried again. It is None if the message itself gives another way out.
    fix: str | None = "Fix the cause"
    quotes_server: bool = False  # whether the message has an error of the server's, which can show any value

    def text(self, command: str, *, is_discreet: bool = False) -> str:
        message = self.message
        if is_discreet and self.quotes_server:
            message = self.logged or ""
        return f"{message.removesuffix('.')}. {self.fix}, then run: {command}" if self.fix else message


@dataclass(frozen=True)
class CutShort:
    """The connection was lost in a long statement, which a pooler or a proxy may do every time."""

    seconds: float


# None means that the slot has no reason of its own, and what is left of the jobs decides.
StopReason: TypeAlias = Hold | CanaryReached | TooManyBadRows | KeysAreWaiting | CutShort | Failure | None


class Stop(Exception):
    def __init__(self, reason: StopReason = None) -> None:
        self.reason = reason


class Failed(Exception):
    """A piece of a step met an error and was rolled back, or its COMMIT got no reply."""

    def __init__(self, error: DatabaseError) -> None:
        self.error = error


class Again(Exception):
    """Raised by a batch that wants to be rolled back, and will do it differently the next time."""


class SchemaChanged(Exception):
    """A table is no longer as it was when the step was compiled."""


class TriggerWrites(Exception):
    """A batch has seen triggers write tables that the step reads. It has the verbs, by each table's name."""

    def __init__(self, tables: Mapping[str, Sequence[str]]) -> None:
        self.tables = tables


@dataclass(frozen=True)
class Ending:
    """How a step that has no work left has ended. With no reason, it has finished."""

    reason: Hold | Failure | None = None
