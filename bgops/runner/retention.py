"""Opens a new partition of bgops's own tables when it is time, and drops those that are past their retention."""

import logging

from bgops.db.errors import skip_if_locked
from bgops.db.session import Connection
from bgops.log import Log
from bgops.store import control, leftovers

_EVERY = 60.0


def rotate_partitions(connection: Connection, log: Log, now: float) -> float:
    shortest = _EVERY
    with skip_if_locked():
        with connection.transaction():
            opened, shortest = control.open_partition(connection)
        if opened:
            log.event("partition opened", partition=opened)
    with skip_if_locked():
        while True:
            with connection.transaction():
                dropped = control.drop_partition(connection)
            if not dropped:
                break
            log.event("partition dropped", partition=dropped)
    with skip_if_locked():
        while True:
            with connection.transaction():
                deleted = control.delete_expired(connection)
            if not deleted:
                break
            log.event("operations deleted", count=deleted)
    control.free_staged_rows(connection)
    if not leftovers.sweep(connection):
        log.event(
            "cleanup postponed",
            logging.WARNING,
            reason="what a cancelled file added to its tables is still there",
        )
        shortest = min(shortest, 10.0)
    with skip_if_locked():
        control.free_saved_rows(connection)
    return now + min(max(shortest / 2, 0.5), _EVERY)
