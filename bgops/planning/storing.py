"""Writes plans to bgops's tables as an operation."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from bgops.config import Database
from bgops.db.catalog import find_table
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
    first, is_file = plans[0], any(plan.lines for plan in plans)
    operation, is_due = operations.insert(
        session,
        name=options.name,
        table_name=next((plan.table.label for plan in plans if plan.table.label), ""),
        relation=first.table.oid,
        family=first.compiled.family,
        # Files keep their order among themselves, as one may need what another makes.
        writes=_written(plans) + ([find_table(session, "bgops.steps").oid] if is_file else []),
        reads=_read(plans),
        handler=first.step.requires,
        settings=shared,
        step_count=len(plans),
        later_rows=sum(plan.rows for plan in plans[1:]),
        request=_request(plans, options),
        options=options.pacing,
        defaults=database.defaults,
        ordered=not options.unordered,
        after_ids=[predecessor(session, reference, database) for reference in options.after],
    )
    starts_now = is_due and not is_file
    _store_steps(session, operation, plans, range(len(plans)), compiled=0 if starts_now else None)
    if options.keep_undo:
        session.rows("operations.keep_undo", id=operation, seconds=options.keep_undo)
    if starts_now:
        first.step.record = operations.load(session, operation)
        first.step.begin(session, first.rows)
    return operation


def replace(session: Session, record: Record, plans: Sequence[Plan], options: Options) -> None:
    """Gives the steps that are not done the work of these plans, where that is a cascade."""
    places = [n for n in range(record.step - 1, len(plans)) if plans[n].compiled.is_cascade]
    added = {
        name: value for name, value in options.to_stored().items() if name in ("cascade", "follow", "method")
    }
    steps.amend(session, record, added, plans[record.step - 1].table.oid, _written(plans), _read(plans))
    _store_steps(session, record.id, plans, places, compiled=record.step - 1)
    if record.step - 1 in places:
        steps.restart(session, record, keeps_range=False)


def correct(session: Session, record: Record, plans: Sequence[Plan], kept: int, options: Options) -> None:
    """Replaces all but the first `kept` steps with these. None of those that go has changed anything."""
    where = {"first": kept + 1, **record.where}
    session.rows(
        "steps.cut", count=kept + len(plans), later_rows=sum(plan.rows for plan in plans[1:]), **where
    )
    _store_steps(session, record.id, plans, range(len(plans)), compiled=None, first=kept + 1)
    session.rows("steps.note_changed_before", **where)
    relation = record.relation if record.step <= kept else 0
    steps.amend(session, record, _request(plans, options), relation, _written(plans), _read(plans))
    operations.note(session, record.id, "corrected", f"from step {kept + 1}")


def split(session: Session, record: Record, plans: Sequence[Plan]) -> None:
    """Replaces the present step, which has done nothing, with these."""
    session.rows("ddl.make_room", more=len(plans) - 1, **record.where)
    _store_steps(session, record.id, plans, range(len(plans)), compiled=None, first=record.step)
    session.rows("steps.note_changed_before", first=record.step, **record.where)
    operations.note(session, record.id, "split", f"step {record.step} was too slow for one transaction")


def _request(plans: Sequence[Plan], options: Options) -> dict[str, Any]:
    request = options.to_stored()
    if _filters_by_written_time(plans):
        request["writes_use_filter_time"] = True
    return request


def _written(plans: Sequence[Plan]) -> list[int]:
    return sorted({table for plan in plans for table in plan.compiled.writes})


def _read(plans: Sequence[Plan]) -> list[int]:
    return sorted({table for plan in plans for table in plan.compiled.reads_tables} - set(_written(plans)))


def _filters_by_written_time(plans: Sequence[Plan]) -> bool:
    """After `SET at = now()`, a later step's `WHERE at <= now()` must match. The two then have the same time."""
    stamped = set[int]()
    for compiled in (plan.compiled for plan in plans):
        if compiled.time_use.in_filter and stamped.intersection(compiled.reads_tables):
            return True
        stamped.update(compiled.writes if compiled.time_use.in_assignment else ())
    return False


def _store_steps(
    session: Session,
    operation: int,
    plans: Sequence[Plan],
    places: Iterable[int],
    *,
    compiled: int | None,
    first: int = 1,
) -> None:
    """`compiled` is the place of the step that starts now, if one does. The others are compiled again later."""
    rows_from = list(accumulate((plan.rows for plan in reversed(plans)), initial=0))[::-1]
    for place in places:
        plan = plans[place]
        kinds.store(
            session,
            operation,
            place + first,
            plan.stored or plan.step,
            table_name=plan.table.label,
            table=(plan.table.schema, plan.table.name) if plan.table.name else None,
            family=plan.compiled.family,
            is_compiled=place == compiled,
            schema=plan.schema,
            settings=plan.settings,
            later_rows=rows_from[place + 1],
            line=plan.line,
            changes=plan.changes,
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
