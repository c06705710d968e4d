"""Runs a work that only reads. It is sized and paced like any other, but needs no slot and no stored cursor."""

import logging
import time
from collections.abc import Iterator, Mapping

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Range
from bgops.db.session import BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.pacing.pacer import Allowance, Pacer
from bgops.pacing.protocol import Delay, PacingContext
from bgops.pacing.sizing import BatchStats, Sizing
from bgops.planning.steps import Step
from bgops.store.operations import Record
from bgops.store.pace import SlotState
from bgops.waits import Hold
from bgops.walkers.protocol import WALKING, after_walking

# Reading locks no rows, so these batches can be longer than those that write.
_DEFAULTS = {"batch_time": "200ms", "batch_timeout": "10s"}
_FIRST_SIZE = 1000


def settings(record: Record) -> Mapping[str, object]:
    return {**record.settings, **BOOKKEEPING, "lock_timeout": 0}


def run(
    connection: Connection,
    record: Record,
    step: Step,
    span: Range,
    options: Mapping[str, str],
    log: Log,
    *,
    most_rows: float,
) -> Iterator[BatchStats]:
    """Yields each batch, until the range ends or `most_rows` have been examined."""
    pacer = Pacer(PacingContext(connection, record, None, _DEFAULTS, log, {}), Sizing(size=_FIRST_SIZE))
    state, last_objection = SlotState(options=options), None
    pacer.follow(state)
    while most_rows > 0:
        allowance = pacer.decide(state)
        if not isinstance(allowance, Allowance):
            assert isinstance(allowance, Delay | Hold), "only queued work has a canary"
            if isinstance(allowance, Hold) and allowance != last_objection:
                log.event("held", logging.WARNING, operation=record.id, reason=allowance.cause)
            last_objection = allowance
            time.sleep(allowance.seconds)
            continue
        rows, began = int(min(allowance.rows, most_rows)), time.monotonic()
        try:
            with connection.transaction(settings(record), WALKING, read_only=True):
                timed = DeadlineSession(connection, allowance.deadline)
                chunk = step.walker.next_chunk(timed, span, rows)
                conditions = step.walker.conditions(timed, chunk.span)
                connection.run(after_walking(record.settings))
                found = step.work.run(timed, chunk, conditions)
        except DatabaseError as error:
            if classify(error) is not ErrorKind.DEADLINE or rows == 1:
                raise
            pacer.sizing = pacer.sizing.narrowed(rows, too_slow=True)
            continue
        seconds = time.monotonic() - began
        # Every row that is read costs about the same, so sizing treats them all as changed.
        pacer.record(BatchStats(chunk.rows, chunk.rows, seconds))
        yield BatchStats(chunk.rows, found, seconds)
        if chunk.is_last:
            return
        span, most_rows = Range(chunk.span.high, span.high), most_rows - chunk.rows
