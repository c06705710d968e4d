"""Counts rows along a key. It is sized and paced like any other work, but needs no slot and no stored cursor."""

import logging
import time
from collections.abc import Mapping

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify
from bgops.db.session import Connection, Session
from bgops.db.settings import for_reading
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.pacing.pacer import Allowance, Pacer
from bgops.pacing.protocol import Delay, PacingContext
from bgops.pacing.sizing import BatchStats, Sizing
from bgops.steps.counts import Count
from bgops.steps.key_walk import WALKING, after_walking
from bgops.store.operations import Record
from bgops.store.pace import SlotState
from bgops.waits import Hold

# Reading locks no rows, so these batches can be longer than those that write.
_DEFAULTS = {"batch_time": "200ms", "batch_timeout": "10s"}
_FIRST_SIZE = 1000


def run(
    connection: Connection,
    record: Record,
    count: Count,
    options: Mapping[str, str],
    log: Log,
    most_rows: float,
) -> tuple[int, int]:
    """Returns the rows examined, which are more than `most_rows` if it gave up, and those that match."""
    walker, settings = count.walker, for_reading(record.settings)
    pacer = Pacer(PacingContext(connection, record, None, _DEFAULTS, log, {}), Sizing(size=_FIRST_SIZE))
    state = SlotState(options=options)
    pacer.follow(state)
    if walker is None:
        # One piece cannot be made smaller, so no deadline applies to it.
        _await_allowance(pacer, state, record, log)
        with connection.transaction(settings, {"statement_timeout": 0}, read_only=True):
            examined = connection.run(f"SELECT count(*) FROM {count.target.source}").rows[0]["count"]
            return examined, _matching(connection, count, "true")

    with connection.transaction(settings, read_only=True):
        span = walker.bounds(connection)
        examined, matching = 0, _matching(connection, count, walker.unreachable())
    while span and examined <= most_rows:
        allowance = _await_allowance(pacer, state, record, log)
        rows, began = int(min(allowance.rows, most_rows + 1 - examined)), time.monotonic()
        try:
            with connection.transaction(settings, WALKING, read_only=True):
                timed = DeadlineSession(connection, allowance.deadline)
                chunk = walker.next_chunk(timed, span, rows)
                conditions = walker.conditions(timed, chunk.span)
                connection.run(after_walking(record.settings))
                found = sum(_matching(timed, count, condition) for condition in conditions)
        except DatabaseError as error:
            if classify(error) is not ErrorKind.DEADLINE or rows == 1:
                raise
            pacer.sizing = pacer.sizing.narrowed(rows, too_slow=True)
            continue
        # Every row that is read costs about the same, so sizing treats them all as changed.
        pacer.record(BatchStats(chunk.rows, chunk.rows, time.monotonic() - began))
        examined, matching = examined + chunk.rows, matching + found
        span = chunk.rest_of(span)
    return examined, matching


def _matching(session: Session, count: Count, condition: str) -> int:
    return int(
        session.run(f"SELECT count(*) FROM ({count.matching.fill(condition)}) matching").rows[0]["count"]
    )


def _await_allowance(pacer: Pacer, state: SlotState, record: Record, log: Log) -> Allowance:
    last = None
    while not isinstance(answer := pacer.decide(state), Allowance):
        assert isinstance(answer, Delay | Hold), "only queued work has a canary"
        if isinstance(answer, Hold) and answer != last:
            log.event("held", logging.WARNING, operation=record.id, reason=answer.cause)
        last = answer
        time.sleep(answer.seconds)
    return answer
