"""What runners do besides batches: recurring ticks and partition upkeep. Any runner may; none leads."""

import logging
from dataclasses import replace

from bgops.config import Database, Recurring
from bgops.db.failures import unless_busy
from bgops.db.session import BOOKKEEPING, Connection
from bgops.engine.imported import Imported
from bgops.errors import Refused
from bgops.log import Log
from bgops.pacing.clock import next_tick
from bgops.store import control, operations
from bgops.store.operations import Status

_UPKEEP_EVERY = 60.0
_WHEN_BUSY = 2.0


def do(connection: Connection, database: Database, log: Log, now: float, *, ticks: Imported | None) -> float:
    """Returns when there is next something to do. Without `ticks` it leaves recurring entries alone."""
    times = [_tick(connection, database, ticks, entry, log, now) for entry in database.recurring if ticks]
    return min([now + _upkeep(connection, log), *times])


def _upkeep(connection: Connection, log: Log) -> float:
    shortest = _UPKEEP_EVERY
    with unless_busy():
        with connection.transaction():
            opened, shortest = control.open_partition(connection)
        if opened:
            log.event("partition opened", partition=opened)
    with unless_busy():
        while True:
            with connection.transaction():
                dropped = control.drop_partition(connection)
            if not dropped:
                break
            log.event("partition dropped", partition=dropped)
    return min(max(shortest / 2, 0.5), _UPKEEP_EVERY)


def _tick(
    connection: Connection, database: Database, imported: Imported, entry: Recurring, log: Log, now: float
) -> float:
    """However many ticks were missed, one run is queued."""
    # The first tick loads the parser while the transaction is open.
    with unless_busy(), connection.transaction({**BOOKKEEPING, "idle_in_transaction_session_timeout": "15s"}):
        last = control.lock_recurring(connection, entry)
        due = next_tick(entry.cron, entry.zone, last.ticked_at)
        if due > last.now:
            return due
        operation = error = None
        if last.status is not None and (last.status.goes_on or last.status is Status.PAUSED):
            log.event(
                "tick skipped", recurring=entry.name, reason=f"operation {last.operation_id} is {last.status}"
            )
        else:
            try:
                operation = _enqueue(connection, database, imported, entry)
            except Refused as refusal:
                error = str(refusal)
                log.event("tick refused", logging.ERROR, recurring=entry.name, reason=error)
        if operation:
            if last.operation_id and last.status is Status.FAILED:
                operations.steer(connection, last.operation_id, "cancel")
            log.event("enqueued", operation=operation, recurring=entry.name)
        control.record_tick(connection, entry, last.now, operation, error)
        return next_tick(entry.cron, entry.zone, last.now)
    return now + _WHEN_BUSY


def _enqueue(connection: Connection, database: Database, imported: Imported, entry: Recurring) -> int:
    from bgops.engine import enqueue, requests, sweeps

    options = replace(entry.options, name=entry.options.name or entry.name, unordered=True)
    if entry.kind == "reconcile":
        return sweeps.enqueue(connection, imported.reconciler(entry.subject), options, database).id
    request: requests.Request
    if entry.kind == "sql":
        request = requests.Statement(entry.subject)
    elif entry.kind == "handler":
        request = requests.Call(imported.handler(entry.subject), entry.arguments)
    else:
        request = requests.Marking(entry.kind, entry.subject)
    return enqueue.enqueue(connection, request, options, database, remember=False).id
