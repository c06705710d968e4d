"""Why a slot stops working an operation. `statuses` turns each of these into a status."""

from dataclasses import dataclass
from typing import TypeAlias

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


# None means that the slot has no reason of its own, and what is left of the jobs decides.
StopReason: TypeAlias = Hold | CanaryReached | TooManyBadRows | KeysAreWaiting | Failure | None


class Stop(Exception):
    def __init__(self, reason: StopReason = None) -> None:
        self.reason = reason
