"""A runner's two halves as separate calls, for a queue to carry from one machine to another.

A pick is only a suggestion. The slot is claimed by whoever works it, so a lost, late or doubled one is harmless.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from bgops.config import Database
from bgops.db.session import Connection
from bgops.engine.imported import Imported
from bgops.engine.runner import Runner
from bgops.engine.scheduler import Goal
from bgops.store import control, schema

# Refreshing reconcilers can keep a pick going, and the next one is due by then.
PICK_EVERY = 5.0


def pick(
    databases: Sequence[Database],
    imported: Imported,
    send: Callable[[str, int], None],
    most: float = math.inf,
) -> None:
    """Sends up to `most` picks. It also takes over, fires recurring entries, does upkeep and refreshes."""
    sent: set[tuple[str, int]] = set()

    def send_once(database: str, operation: int) -> None:
        if (database, operation) not in sent and len(sent) < most:
            sent.add((database, operation))
            send(database, operation)

    Runner(databases, Goal(hand_over=send_once), replace(imported, registries={})).run_as_guest(PICK_EVERY)


def work_slice(database: Database, imported: Imported, operation: int) -> bool:
    """Works the operation for one time slice, if it can have a slot. Returns whether it could."""
    with Connection(database.url or "") as connection:
        schema.require(connection)
        seconds = control.time_slice(connection)
    runner = Runner([database], Goal(operation=operation, one_slot=True), imported)
    for error in runner.run_as_guest(seconds).values():
        raise error
    return runner.has_had_a_turn
