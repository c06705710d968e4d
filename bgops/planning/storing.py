"""Writes plans to bgops's tables as an operation."""

from collections.abc import Mapping, Sequence

from bgops.config import Database
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning.plan import Plan
from bgops.store import identities, operations, saved, staged, steps
from bgops.store.operations import Record, Status
from bgops.walkers.staged import StagedWalker


def insert(
    session: Session, plans: Sequence[Plan], shared: Mapping[str, str], options: Options, database: Database
) -> int:
    first = plans[0]
    operation, is_due = operations.insert(
        session,
        name=options.name,
        table_name=first.table.label,
        relation=first.table.oid,
        family=first.step.family,
        method=first.step.method,
        writes=_other_tables(plans),
        work=first.step.work.to_json(),
        walker=first.step.walker.to_json(),
        settings={**shared, **(first.settings if len(plans) == 1 else {})},
        step_count=len(plans),
        later_rows=sum(plan.rows for plan in plans[1:]),
        request=_request(options),
        options=options.pacing,
        defaults=database.defaults,
        ordered=not options.unordered,
        after_ids=[predecessor(session, reference, database) for reference in options.after],
    )
    _store_steps(session, operation, plans, range(len(plans)))
    if options.keep_undo:
        saved.keep(session, operation, options.keep_undo)
    if is_due:
        _fix_bounds(session, operations.load(session, operation), first)
    return operation


def replace(session: Session, record: Record, plans: Sequence[Plan], options: Options) -> None:
    """Gives the steps that are not done the work of these plans, where that is a cascade."""
    places = [n for n in range(record.step - 1, len(plans)) if plans[n].compiled.is_cascade]
    steps.amend_request(session, record, _request(options), _other_tables(plans))
    _store_steps(session, record.id, plans, places)
    if record.step - 1 in places:
        current = plans[record.step - 1]
        if len(plans) == 1:
            step = current.step
            steps.replace_only(session, record, step.work.to_json(), step.walker.to_json(), current.settings)
        steps.reopen(session, record, current.step.method)


def _request(options: Options) -> dict[str, object]:
    """The options that a repeat is compared with."""
    return {"cascade": options.cascade, "follow": sorted(set(options.follow)), "keep_undo": options.keep_undo}


def _other_tables(plans: Sequence[Plan]) -> list[int]:
    every = {table for plan in plans for table in (*plan.step.family, *plan.step.writes)}
    return sorted(every - set(plans[0].step.family))


def _store_steps(session: Session, operation: int, plans: Sequence[Plan], places: Sequence[int]) -> None:
    later = [0] * len(plans)
    for place in reversed(range(len(plans) - 1)):
        later[place] = later[place + 1] + plans[place + 1].rows
    for place in places if len(plans) > 1 else ():
        plan = plans[place]
        steps.store(
            session,
            operation,
            number=place + 1,
            schema=plan.schema,
            table_name=plan.table.label,
            full_name=plan.full_name,
            family=plan.step.family,
            method=plan.step.method,
            work=plan.step.work.to_json(),
            walker=plan.step.walker.to_json(),
            settings=plan.settings,
            later_rows=later[place],
        )


def _fix_bounds(session: Session, record: Record, plan: Plan) -> None:
    """Staging is left to a runner, but it keeps to the keys that `range` would have had."""
    walker = plan.step.walker
    keys = walker.key_walker if isinstance(walker, StagedWalker) else walker
    if keys is None:
        return
    # Read again, as a predecessor may have finished since the plan was made.
    with session.rolled_back():
        session.run(set_local(record.settings))
        span = keys.bounds(session)
    if keys is walker or span is None:
        operations.set_bounds(session, record, span, plan.rows)
    else:
        staged.set_key_bounds(session, record.id, span, plan.rows)


def predecessor(session: Session, reference: str, database: Database) -> int:
    home, _, local = reference.rpartition(":")
    if home not in ("", database.name):
        raise Conflict(
            f"--after {reference} is in another database; run bgops wait {reference} first instead"
        )
    record = operations.load(session, identities.resolve(session, local))
    if record.undone_by:
        raise Conflict(
            f"--after names operation {record.id}, which was undone; run its work with --again first"
        )
    if record.status is Status.CANCELLED:
        raise Conflict(f"--after names operation {record.id}, which was cancelled and will never finish")
    return record.id
