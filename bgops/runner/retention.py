"""Opens a new partition of bgops's own tables when it is time, and drops those that are past their retention."""

from bgops.db.errors import skip_if_locked
from bgops.db.session import Connection
from bgops.errors import Error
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
    with skip_if_locked():
        control.free_saved_rows(connection)
    if not leftovers.sweep(connection):
        raise Error(
            "what a cancelled file added to its tables is still there; a runner removes it once the tables "
            "are not locked, if its role owns them"
        )
    return now + min(max(shortest / 2, 0.5), _EVERY)
