"""The one place in Python that decides an operation's status."""

import logging
from dataclasses import replace

from bgops.db.keys import RowName, format_key
from bgops.db.session import Connection, Row, Session
from bgops.executor.stops import Failure, KeysAreWaiting, StopReason, TooManyBadRows
from bgops.log import Log
from bgops.pacing.clock import deadline_backoff
from bgops.pacing.protocol import CanaryReached
from bgops.store import jobs, marks, operations, pace, saved, slots, staged, steps, transitions
from bgops.store.jobs import Remaining
from bgops.store.operations import Record, Status
from bgops.store.slots import Slot
from bgops.store.transitions import Transition
from bgops.text import plural
from bgops.waits import RECHECK, Hold, WaitKind

# These holds throw work away each time, so they back off, up to this many seconds.
_LONGEST_HOLD = {WaitKind.DEADLINE: 3600.0, WaitKind.STAGING: 180.0}
_CANARY_KEYS_SHOWN = 50


def steer(session: Session, operation: int, command: str) -> str:
    """Carries out `pause`, `resume`, `cancel` or `retry`, and returns the status after it.

    The rules are in the function `bgops.steer`, because psql can give the same commands.
    """
    return transitions.steer(session, operation, command)


def interrupt(session: Session, operation: int) -> None:
    transitions.apply(session, operation, Transition(Status.PAUSED, "Ctrl-C", paused_by="interrupt"))


def claim(session: Session, operation: int, *, most_slots: int) -> tuple[Slot, bool] | None:
    """Takes a slot for the operation. Returns it, and whether that made the operation active."""
    if (found := slots.lock_claimable(session, operation, most_slots=most_slots)) is None:
        return None
    status, partition = found
    if status is Status.QUEUED:
        transitions.apply(session, operation, Transition(Status.ACTIVE))
    elif status is Status.HELD:
        transitions.begin_probing(session, operation, partition)
    return slots.insert(session, operation), status is Status.QUEUED


def end_hold(session: Session, record: Record) -> bool:
    """A held operation becomes active again once a batch has succeeded. Returns whether it did."""
    row = operations.lock(session, record)
    return bool(row and row["running"] and transitions.apply(session, record.id, Transition(Status.ACTIVE)))


def requeue_abandoned(session: Session) -> None:
    for operation in slots.lock_abandoned(session):
        transitions.apply(session, operation, Transition(Status.QUEUED, "its runner stopped answering"))


def release(
    connection: Connection, slot: Slot, reason: StopReason, log: Log, *, made_progress: bool = False
) -> None:
    """Gives up the slot, and sets the status that follows from its reason and from the jobs that are left."""
    with connection.transaction():
        before = operations.lock(connection, operations.load(connection, slot.operation))
        # Another slot may have begun the next step before the lock was had.
        record = operations.load(connection, slot.operation)
        had_slot, other_slots = slots.delete(connection, slot)
        if before is None:
            return
        pace.sample(connection, record)
        remaining = jobs.remaining(connection, record)
        if ending := _when_all_is_done(connection, record, before, remaining):
            reason, change = None, ending
        elif before["running"] and had_slot and reason:
            change = _for_reason(connection, record, reason, remaining)
        elif before["running"] and not other_slots:
            only_waits = remaining.waiting and not remaining.pending
            reason, change = None, _for_waiting_keys(remaining) if only_waits else Transition(Status.QUEUED)
        else:
            return
        if change.status is Status.FAILED and record.step_count > 1:
            change = replace(
                change,
                reason=f"in step {record.step} of {record.step_count}, on {record.table_name}: {change.reason}",
            )
        setbacks = 0 if made_progress else before["setbacks"]
        if change.wait_kind in _LONGEST_HOLD:
            change = replace(
                change,
                hold=max(change.hold or 0, min(deadline_backoff(setbacks), _LONGEST_HOLD[change.wait_kind])),
            )
            setbacks += 1
        if setbacks != before["setbacks"]:
            operations.set_setbacks(connection, record, setbacks)
        if not transitions.apply(connection, record.id, change):
            return
        if isinstance(reason, CanaryReached):
            pace.pass_canary(connection, record.id, reason.canary)
        examined, changed = jobs.totals(connection, record)
    if change.status is Status.FINISHED:
        if record.staged_rows:
            staged.free(connection)
        log.event("finished", operation=record.id, rows_examined=examined, rows_changed=changed)
    elif change.reason is None or change.reason != before["waiting_for"]:
        level = logging.ERROR if change.status is Status.FAILED else logging.INFO
        event = "handed back" if change.status is Status.QUEUED else str(change.status)
        log.event(event, level, operation=record.id, reason=change.logged or change.reason)


def begin_next_step(connection: Connection, record: Record) -> bool:
    """Returns whether the operation is now at a later step than the record."""
    if record.step == record.step_count:
        return False
    with connection.transaction():
        row = operations.lock(connection, record)
        if row is None or row["step"] != record.step:
            return row is not None
        is_done = _is_step_done(connection, record, row, jobs.remaining(connection, record))
        if (
            may_go_on := is_done
            and row["running"]
            and _unfinished(connection, record, row["bad_rows"]) is None
        ):
            steps.begin_next(connection, record)
    return may_go_on


def _is_step_done(session: Session, record: Record, row: Row, remaining: Remaining) -> bool:
    """Rows that are to be staged again still count as work that is left."""
    if not row["bounded"] or remaining.pending or remaining.waiting:
        return False
    return record.method == "range" or not staged.changed(session, record).due


def _when_all_is_done(session: Session, record: Record, row: Row, remaining: Remaining) -> Transition | None:
    if not _is_step_done(session, record, row, remaining):
        return None
    is_last = record.step == record.step_count
    return _unfinished(session, record, row["bad_rows"]) or (Transition(Status.FINISHED) if is_last else None)


def _unfinished(session: Session, record: Record, bad_rows: int) -> Transition | None:
    """Why a step that has no job left has not finished, if it has not."""
    unrefreshed, error = marks.of_operation(session, record.id)
    if unrefreshed:
        return _held(
            record, Hold(WaitKind.REFRESHES, error and f"they fail with an error ({error})", is_private=True)
        )
    changed = staged.changed(session, record) if record.method != "range" else staged.Changed(0, 0, None)
    if changed.bad and "undoes" in record.request:
        return _for_conflicts(session, record, changed.bad)
    if changed.bad and not bad_rows:
        return _for_changed_rows(record, changed)
    if bad_rows:
        summary = f"the rest is done, with {plural(bad_rows + changed.bad, 'bad row')} set aside"
        return _for_bad_rows(session, record, summary, "; the last is", "Correct them")
    return None


def _for_reason(session: Session, record: Record, reason: StopReason, remaining: Remaining) -> Transition:
    match reason:
        case Hold():
            return _held(record, reason)
        case KeysAreWaiting() | None:
            return _for_waiting_keys(remaining)
        case CanaryReached():
            return _for_canary(session, record, reason)
        case TooManyBadRows():
            return _for_bad_rows(
                session, record, "stopped at a bad row", ",", "Correct it or raise --skip-errors"
            )
        case Failure():
            return Transition(Status.FAILED, reason.message, reason.logged)


def _for_canary(session: Session, record: Record, reached: CanaryReached) -> Transition:
    summary = f"its canary has changed {plural(reached.rows_changed, 'row')}, which you should check"
    keys = jobs.canary_keys(session, record)
    shown = ", ".join(keys[:_CANARY_KEYS_SHOWN])
    if len(keys) > _CANARY_KEYS_SHOWN:
        shown += f" and more, up to {keys[-1]}; bgops show {record.id} lists the first {len(keys):,}"
    if record.request.get("keep_undo"):
        shown += f"; bgops changes {record.id} shows their values"
    return Transition(
        Status.PAUSED, f"{summary} (keys: {shown})" if keys else summary, summary, paused_by="canary"
    )


def _for_conflicts(session: Session, record: Record, count: int) -> Transition:
    summary = f"the rest is undone, but {plural(count, 'conflict')} had to be left alone"
    first = saved.first_conflict(session, record)
    force = "" if record.work["force"] else ", with --force to overwrite values that have been edited"
    row = (
        f"{format_key(first['key'])} in {first['table_name']}"
        if first["key"]
        else f"a row of {first['table_name']}"
    )
    return Transition(
        Status.FAILED,
        f"{summary}, such as {row}: {first['reason']}. bgops show {record.id} lists them. To try them again, run: "
        f"bgops undo {record.request['undoes']}{force}. To leave them as they are, "
        f"run: bgops cancel {record.id}",
        logged=summary,
    )


def _for_changed_rows(record: Record, changed: staged.Changed) -> Transition:
    summary = f"the rest is done, but {plural(changed.bad, 'row')} changed after being staged, and had to be left alone"
    if changed.example:
        key = RowName(record.key_names, changed.example)
        advice = f", such as {key}. To evaluate such rows afresh, run: bgops retry {record.id}"
    elif record.method == "list":
        advice = f". To list the table again, run: bgops retry {record.id}"
    else:
        advice = (
            ". With no key they cannot be found again; cancel it, and use --again if it is safe to repeat"
        )
    return Transition(Status.FAILED, summary + advice, logged=summary)


def _held(record: Record, hold: Hold) -> Transition:
    return Transition(Status.HELD, hold.text(record.id), hold.logged, hold.kind, hold.seconds)


def _for_waiting_keys(remaining: Remaining) -> Transition:
    """The operation takes its reason from the key that is tried next. That reason may name the key."""
    kind = WaitKind.ROW_LOCK if remaining.sqlstate == "55P03" else WaitKind.DEADLINE
    return Transition(Status.HELD, remaining.error, f"{kind.sentence}.", kind, max(remaining.wait, RECHECK))


def _for_bad_rows(session: Session, record: Record, summary: str, link: str, advice: str) -> Transition:
    failure = jobs.latest_failure(session, record) or {"last_key": ("?",), "sqlstate": "", "error": ""}
    name = (
        RowName(**failure["bad_row"])
        if failure.get("bad_row")
        else RowName(record.key_names, failure["last_key"])
    )
    state = f"SQLSTATE {failure['sqlstate']}"
    row = f"{name}: {failure['error']} ({state})"
    return Transition(
        Status.FAILED,
        f"{summary}{link} {row}. {advice}, then run: bgops retry {record.id}",
        logged=f"{summary} ({state}); bgops show {record.id} has the keys",
    )
