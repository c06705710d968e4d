"""Applies a repeat's options to the unfinished operation that it repeats, or refuses those that cannot apply."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bgops.config import Database
from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning import kinds, repeats, storing
from bgops.planning import plan as planning
from bgops.planning.plan import Plan
from bgops.planning.tuning import tune
from bgops.statuses import Status
from bgops.store import jobs, operations, steps
from bgops.store.operations import Record


def amend(
    session: Session,
    operation: int,
    options: Options,
    database: Database,
    make_plans: Callable[[Options], list[Plan]],
) -> Sequence[str]:
    """Returns warnings."""
    record = operations.load(session, operation)
    fixed = kinds.load(record).fixed
    if options.method not in ("auto", fixed.method, record.request.get("method")):
        raise Conflict(
            f"this work is already operation {operation}, which has the method {fixed.method}, and --method cannot "
            f"change that; leave out --method, or run bgops cancel {operation} and queue what is left with --again"
        )
    key = [column.name for column in fixed.key]
    if options.key and _plain(options.key) not in (_plain(key), _plain(record.request.get("key", ()))):
        raise Conflict(
            f"this work is already operation {operation}, which walks the key ({', '.join(key)}), and "
            f"--key cannot change that; leave out --key, or run bgops cancel {operation} and queue what is left"
        )
    if options.follow and sorted(set(options.follow)) != record.request.get("follow"):
        raise Conflict(
            f"this work is already operation {operation}, and --follow cannot change which links it follows; leave out "
            f"--follow, or run bgops cancel {operation} and queue it with --again"
        )
    if options.keep_undo not in (None, record.request.get("keep_undo")):
        raise Conflict(
            f"this work is already operation {operation}, and --keep-undo cannot change what it saves; leave out "
            f"--keep-undo, or run bgops cancel {operation} and queue it with --again"
        )
    options = replace(options, keep_undo=record.request.get("keep_undo"))
    adds_cascade = options.cascade and not record.request.get("cascade")
    warnings = _add_cascade(session, record, make_plans(options), options) if adds_cascade else []
    named = [storing.predecessor(session, reference, database) for reference in options.after]
    if after := [predecessor for predecessor in named if predecessor not in record.after_ids]:
        _require_can_follow(session, record, after)
    settings = repeats.tuning_settings(options.set) | (
        {"row_security": "on"} if "row-security" in options.allow else {}
    )
    allowed = record.request.get("allow", [])
    request = {"allow": sorted({*allowed, *options.allow})} if set(options.allow) - set(allowed) else {}
    # A repeat that changes nothing must not lock the operation, as an application may commit it much later.
    if (
        after
        or request
        or (options.unordered and record.ordered)
        or not settings.items() <= record.settings.items()
    ):
        operations.amend(
            session,
            record,
            settings=settings,
            request=request,
            ordered=not options.unordered,
            after_ids=after,
        )
    if request:
        steps.outdate(session, record, {})
    return [*warnings, *tune(session, operation, options.pacing, database)]


def _plain(columns: Sequence[str]) -> list[str]:
    return [name.strip('"').replace('""', '"').lower() for name in columns]


def _require_can_follow(session: Session, record: Record, predecessors: Sequence[int]) -> None:
    """The locks keep the answer true until the transaction ends."""
    operations.lock_order(session)
    operations.lock(session, record)
    has_started = operations.load(session, record.id).has_started
    for predecessor in predecessors:
        if operations.waits_for(session, predecessor, record.id):
            raise Conflict(
                f"--after {predecessor} would make operation {record.id} wait for itself; leave it out"
            )
        if has_started and operations.load(session, predecessor).status is not Status.FINISHED:
            raise Conflict(
                f"this work is already operation {record.id}, which has started, so --after {predecessor} comes too "
                f"late; leave out --after, or run bgops wait {predecessor} first"
            )


def _add_cascade(session: Session, record: Record, plans: Sequence[Plan], options: Options) -> list[str]:
    """A DELETE can start again from the beginning, as the rows that it has deleted no longer match."""
    operations.lock(session, record)
    record = operations.load(session, record.id)
    if record.request.get("cascade"):
        return []
    way_out = f"run bgops cancel {record.id}, and queue it with --cascade and --again"
    if max(record.step_count, len(plans)) > 1 and steps.tables(session, record) != [
        plan.table.sql_name for plan in plans
    ]:
        raise Conflict(f"this work is already operation {record.id}, but other schemas match now; {way_out}")
    current = plans[record.step - 1]
    if current.compiled.is_cascade and current.step.method == "snapshot" and jobs.totals(session, record)[1]:
        raise Conflict(
            f"operation {record.id} has deleted rows already, so its filter may no longer match the same rows; if it "
            f"does, {way_out}"
        )
    storing.replace(session, record, plans, options)
    return planning.warnings_of(plans)
