"""Writes plans to bgops's tables as an operation."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from bgops.config import Database
from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning import kinds
from bgops.planning.plan import Plan
from bgops.statuses import Status
from bgops.store import identities, operations, steps
from bgops.store.operations import Record


def insert(
    session: Session, plans: Sequence[Plan], shared: Mapping[str, str], options: Options, database: Database
) -> int:
    first = plans[0]
    operation, is_due = operations.insert(
        session,
        name=options.name,
        table_name=first.table.label,
        relation=first.table.oid,
        family=first.compiled.family,
        writes=_other_tables(plans),
        handler=first.step.requires,
        settings=shared,
        step_count=len(plans),
        later_rows=sum(plan.rows for plan in plans[1:]),
        request=options.to_stored(),
        options=options.pacing,
        defaults=database.defaults,
        ordered=not options.unordered,
        after_ids=[predecessor(session, reference, database) for reference in options.after],
    )
    _store_steps(session, operation, plans, range(len(plans)), compiled=0 if is_due else None)
    if options.keep_undo:
        session.rows("operations.keep_undo", id=operation, seconds=options.keep_undo)
    if is_due:
        first.step.record = operations.load(session, operation)
        first.step.begin(session, first.rows)
    return operation


def replace(session: Session, record: Record, plans: Sequence[Plan], options: Options) -> None:
    """Gives the steps that are not done the work of these plans, where that is a cascade."""
    places = [n for n in range(record.step - 1, len(plans)) if plans[n].compiled.is_cascade]
    added = {
        name: value for name, value in options.to_stored().items() if name in ("cascade", "follow", "method")
    }
    steps.amend(session, record, added, plans[record.step - 1].table.oid, _other_tables(plans))
    _store_steps(session, record.id, plans, places, compiled=record.step - 1)
    if record.step - 1 in places:
        steps.restart(session, record, keeps_range=False)


def _other_tables(plans: Sequence[Plan]) -> list[int]:
    every = {table for plan in plans for table in (*plan.compiled.family, *plan.compiled.writes)}
    return sorted(every - set(plans[0].compiled.family))


def _store_steps(
    session: Session, operation: int, plans: Sequence[Plan], places: Iterable[int], *, compiled: int | None
) -> None:
    """`compiled` is the place of the step that starts now, if one does. The others are compiled again later."""
    rows_from = list(accumulate((plan.rows for plan in reversed(plans)), initial=0))[::-1]
    for place in places:
        plan = plans[place]
        kinds.store(
            session,
            operation,
            place + 1,
            plan.step,
            table_name=plan.table.label,
            table=(plan.table.schema, plan.table.name),
            family=plan.compiled.family,
            is_compiled=place == compiled,
            schema=plan.schema,
            settings=plan.settings,
            later_rows=rows_from[place + 1],
        )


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
