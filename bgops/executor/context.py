"""What all the slots that one process has in one database share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bgops.config import Database
from bgops.log import Log
from bgops.work.protocol import Code


@dataclass(frozen=True)
class RunnerContext:
    database: Database
    log: Log
    code: Code
    wake_scheduler: Callable[[], None]
    shared: dict[type, Any] = field(default_factory=dict)  # for the pacing checks
