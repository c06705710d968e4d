"""Picking and working as separate calls, so that Celery can run them on different machines.

A pick is only a suggestion. The slot is claimed by whoever works it, so a lost, late or doubled one is harmless.
"""

import math
from collections.abc import Callable, Sequence

from bgops.config import Database
from bgops.db.session import Connection
from bgops.planning.imported import Imported
from bgops.runner.modes import CeleryPick, CelerySlice
from bgops.runner.process import Runner
from bgops.schema.version import require_schema
from bgops.store import control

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

    runner = Runner([CeleryPick(database, imported, send_once) for database in databases])
    for error in runner.run_embedded(PICK_EVERY).values():
        raise error


def work_slice(database: Database, imported: Imported, operation: int) -> bool:
    """Works the operation for one time slice, if it can have a slot. Returns whether it could."""
    with Connection(database.url or "") as connection:
        require_schema(connection)
        seconds = control.time_slice(connection)
    scheduler = CelerySlice(database, imported, operation)
    for error in Runner([scheduler]).run_embedded(seconds).values():
        raise error
    return scheduler.slot_threads.completed > 0
