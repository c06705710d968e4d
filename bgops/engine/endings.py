"""What becomes of an operation when a slot lets go of it."""

import logging

from bgops.db.session import Connection, Session
from bgops.keys.walk import show
from bgops.log import Log
from bgops.pacing.governor import RECHECK
from bgops.store import jobs, marks, operations, slots
from bgops.store.operations import Ending, Record, Status
from bgops.store.slots import Slot
from bgops.text import plural


def for_bad_rows(session: Session, record: Record, count: int, *, rest_is_done: bool) -> Ending:
    failure = jobs.latest_failure(session, record) or {"last_key": ("?",), "sqlstate": "", "error": ""}
    state = f"SQLSTATE {failure['sqlstate']}"
    row = f"{show(tuple(record.walk.names))} = {show(failure['last_key'])}: {failure['error']} ({state})"
    if rest_is_done:
        summary = f"the rest is done, with {plural(count, 'bad row')} set aside"
        why = f"{summary}; the last is {row}. Correct them, then: bgops retry {record.id}"
    else:
        summary = "stopped at a bad row"
        why = f"{summary}, {row}. Correct it or raise --skip-errors, then: bgops retry {record.id}"
    return Ending(Status.FAILED, why, logged=f"{summary} ({state}); bgops show {record.id} has the keys")


def for_waiting_jobs(left: jobs.Left) -> Ending:
    return Ending(Status.HELD, left.reason, hold=max(left.wait, RECHECK))


def release(connection: Connection, slot: Slot, asked: Ending | None, log: Log) -> None:
    """Gives the slot up. If it was the last, what is left of the jobs decides the operation's status."""
    with connection.transaction():
        record = operations.load(connection, slot.operation)
        before = operations.lock(connection, record)
        was_held, others = slots.delete(connection, slot)
        if before is None:
            return
        operations.sample(connection, record)
        left = jobs.left(connection, record)
        ending: Ending | None = None
        if before["bounded"] and not left.pending and not left.waiting:
            ending = Ending(Status.FINISHED)
            if awaited := marks.awaited_by(connection, record.id):
                ending = Ending(Status.HELD, awaited, hold=RECHECK, logged="the refreshes of what it found")
            elif before["bad_rows"]:
                ending = for_bad_rows(connection, record, before["bad_rows"], rest_is_done=True)
        elif before["running"] and was_held and asked:
            ending = asked
        elif before["running"] and not others:
            ending = for_waiting_jobs(left) if left.waiting and not left.pending else Ending(Status.QUEUED)
        if ending is None or not operations.transition(connection, record.id, ending):
            return
        if ending.canary:
            operations.pass_canary(connection, record.id, ending.canary)
        examined, changed = jobs.totals(connection, record)
    if ending.status is Status.FINISHED:
        log.event("finished", operation=record.id, rows_examined=examined, rows_changed=changed)
    elif ending.why is None or ending.why != before["waiting_for"]:
        level = logging.ERROR if ending.status is Status.FAILED else logging.INFO
        event = "handed back" if ending.status is Status.QUEUED else str(ending.status)
        log.event(event, level, operation=record.id, reason=ending.logged or ending.why)
