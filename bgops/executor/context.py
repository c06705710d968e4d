"""What all the slots that one process has in one database share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bgops.config import Database
from bgops.db.session import Connection
from bgops.log import Log
from bgops.steps.protocol import Code, Step
from bgops.store.operations import Record
from bgops.store.slots import Slot


@dataclass(frozen=True)
class RunnerContext:
    database: Database
    log: Log
    code: Code
    wake_scheduler: Callable[[], None]
    load_step: Callable[[Record], Step]
    # Returns the operation's present step, compiled against its tables as they are now. None if it is to be skipped.
    start_step: Callable[[Connection, Record, Slot], Step | None]
    shared: dict[type, Any] = field(default_factory=dict)  # for the pacing checks
