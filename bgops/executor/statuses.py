"""The one place in Python that decides an operation's status."""

import logging
from dataclasses import replace

from bgops.db.session import Connection, Session
from bgops.executor.context import RunnerContext
from bgops.pacing.clock import deadline_backoff
from bgops.pacing.protocol import CanaryReached
from bgops.statuses import Status
from bgops.steps import bad_rows
from bgops.steps.protocol import Step
from bgops.steps.stops import CutShort, Failure, KeysAreWaiting, StopReason, TooManyBadRows
from bgops.store import control, jobs, operations, pace, slots, steps, transitions
from bgops.store.jobs import Remaining
from bgops.store.operations import Record
from bgops.store.slots import Slot
from bgops.store.transitions import Transition
from bgops.text import plural
from bgops.units import format_duration
from bgops.waits import RECHECK, Hold, WaitKind

# These holds throw work away each time, so they back off, up to this many seconds.
_LONGEST_HOLD = {WaitKind.DEADLINE: 3600.0, WaitKind.STAGING: 180.0, WaitKind.INTERRUPTED: 180.0}
_CANARY_KEYS_SHOWN = 50
_MOST_CUTS = 3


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
    connection: Connection,
    slot: Slot,
    reason: StopReason,
    context: RunnerContext,
    *,
    made_progress: bool = False,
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
        if ending := _for_ending(connection, context.load_step(record), remaining):
            reason, change = None, ending
        elif before["running"] and had_slot and reason:
            change = _for_reason(connection, record, reason, remaining)
        elif before["running"] and not other_slots:
            only_waits = remaining.waiting and not remaining.pending
            reason, change = None, _for_waiting_keys(remaining) if only_waits else Transition(Status.QUEUED)
        else:
            return
        if change.status is Status.FAILED and record.step_count > 1:
            on_table = f", on {record.table_name}" if record.table_name else ""
            change = replace(
                change, reason=f"in step {record.step} of {record.step_count}{on_table}: {change.reason}"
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
            control.free_staged_rows(connection)
        context.log.event("finished", operation=record.id, rows_examined=examined, rows_changed=changed)
    elif change.reason is None or change.reason != before["waiting_for"]:
        level = logging.ERROR if change.status is Status.FAILED else logging.INFO
        event = "handed back" if change.status is Status.QUEUED else str(change.status)
        context.log.event(event, level, operation=record.id, reason=change.logged or change.reason)


def begin_next_step(connection: Connection, record: Record, context: RunnerContext) -> bool:
    """Returns whether the operation is now at a later step than the record."""
    if record.step == record.step_count:
        return False
    with connection.transaction():
        row = operations.lock(connection, record)
        if row is None or row["step"] != record.step:
            return row is not None
        ending = context.load_step(operations.load(connection, record.id)).ending(connection)
        if may_go_on := bool(row["running"] and ending and ending.reason is None):
            steps.begin_next(connection, record)
    return may_go_on


def _for_ending(session: Session, step: Step, remaining: Remaining) -> Transition | None:
    """The status that follows if the step has ended, unless the next step is to begin."""
    record = step.record
    if (ending := step.ending(session)) is None:
        return None
    if ending.reason:
        return _for_reason(session, record, ending.reason, remaining)
    return Transition(Status.FINISHED) if record.step == record.step_count else None


def _for_reason(session: Session, record: Record, reason: StopReason, remaining: Remaining) -> Transition:
    match reason:
        case Hold():
            return Transition(Status.HELD, reason.text(record.id), reason.logged, reason.kind, reason.seconds)
        case KeysAreWaiting() | None:
            return _for_waiting_keys(remaining)
        case CanaryReached():
            return _for_canary(session, record, reason)
        case CutShort():
            return _for_reason(session, record, _for_cut(session, record, reason), remaining)
        case TooManyBadRows():
            return _for_reason(session, record, bad_rows.too_many(session, record), remaining)
        case Failure():
            command = retry_command(record)
            steps.note_progress(session, record, discreet_error=reason.text(command, is_discreet=True))
            return Transition(Status.FAILED, reason.text(command), reason.logged)


def retry_command(record: Record) -> str:
    undone = record.request.get("undoes")
    return f"bgops undo {undone}" if undone else f"bgops retry {record.id}"


def _for_cut(session: Session, record: Record, cut: CutShort) -> Hold | Failure:
    cuts = record.progress.get("cuts", 0) + 1
    steps.note_progress(session, record, cuts=cuts % _MOST_CUTS)
    if cuts < _MOST_CUTS:
        return Hold(WaitKind.INTERRUPTED, "its connection was lost")
    return Failure(
        "its connection keeps being cut in a long statement, "
        f"the last time after {format_duration(round(cut.seconds))}. "
        "A pooler or proxy may limit a statement's time, as PgBouncer's query_timeout does",
        fix="Lift that limit, or give the runner a direct URL",
    )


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


def _for_waiting_keys(remaining: Remaining) -> Transition:
    """The operation takes its reason from the key that is tried next. That reason may name the key."""
    kind = WaitKind.ROW_LOCK if remaining.sqlstate == "55P03" else WaitKind.DEADLINE
    return Transition(Status.HELD, remaining.error, f"{kind.sentence}.", kind, max(remaining.wait, RECHECK))
