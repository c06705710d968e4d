"""Queues work inside an open transaction, or recognises it as a repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.config import Database
from bgops.db.quoting import set_local
from bgops.db.session import Connection, Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning import plan as planning
from bgops.planning import repeats
from bgops.planning.plan import Plan
from bgops.planning.requests import Request
from bgops.planning.tuning import tune
from bgops.schema.version import require_schema
from bgops.store import identities, operations, staged
from bgops.store.operations import Record, Status
from bgops.walkers.staged import StagedWalker


@dataclass(frozen=True)
class Queued:
    id: int
    is_new: bool
    warnings: Sequence[str] = ()


class _LostRace(Exception):
    """Another enqueue of the same identity committed first."""


def enqueue(
    session: Session, request: Request, options: Options, database: Database, *, remember: bool = True
) -> Queued:
    """Queues the request, or changes nothing if it raises.

    Without `remember`, it always creates a new operation and stores no identity.
    """
    while True:
        try:
            with session.atomic():
                return _enqueue(session, request, options, database, remember)
        except _LostRace:
            continue


def _enqueue(
    session: Session, request: Request, options: Options, database: Database, remember: bool
) -> Queued:
    require_schema(session)
    with session.rolled_back():
        settings = planning.enter(session, options)
        subject = request.locate(session, options)
    identity = repeats.identify(subject, options)
    # Two commands that differ only in their name or tuning claim different identities, so they take turns here.
    # An application's transaction does not, as it may stay open for long, and may queue more work than fits in locks.
    if remember and isinstance(session, Connection):
        identities.lock_work(session, subject.table.oid)
    claimed = identities.find(session, identity.key) if remember else None
    verdict = repeats.judge(session, identity, claimed, subject, options) if remember else repeats.Verdict()
    if earlier := verdict.repeats:
        if earlier.status.is_final:
            return Queued(earlier.id, False, ())
        # What the first release queued is recognised by its settings, which this repeat may now change.
        identities.add_work_hash(session, earlier.id, identity)
        return Queued(earlier.id, False, _amend(session, earlier.id, options, database))
    with session.rolled_back():
        session.run(set_local(settings))
        plan = planning.make(session, subject, settings, options, database)
    operation = _insert(session, plan, options, database)
    if remember and not identities.claim(session, identity, operation, claimed):
        raise _LostRace
    return Queued(operation, True, [*verdict.warnings, *plan.warnings])


def _amend(session: Session, operation: int, options: Options, database: Database) -> Sequence[str]:
    """Applies a repeat's options to the unfinished operation, or refuses those that cannot apply to it."""
    record = operations.load(session, operation)
    if options.method not in ("auto", record.method):
        raise Conflict(
            f"this work is already operation {operation}, which has the method {record.method}, and --method cannot "
            f"change that; leave out --method, or run bgops cancel {operation} and queue what is left with --again"
        )
    given = [name.strip('"').replace('""', '"').lower() for name in options.key]
    if given and given != [name.lower() for name in record.walker.get("given_key") or record.key_names]:
        raise Conflict(
            f"this work is already operation {operation}, which walks the key ({', '.join(record.key_names)}), and "
            f"--key cannot change that; leave out --key, or run bgops cancel {operation} and queue what is left"
        )
    named = [_predecessor(session, reference, database) for reference in options.after]
    if after := [predecessor for predecessor in named if predecessor not in record.after_ids]:
        _require_can_follow(session, record, after)
    settings = repeats.tuning_settings(options.set) | (
        {"row_security": "on"} if "row-security" in options.allow else {}
    )
    # A repeat that changes nothing must not lock the operation, as an application may commit it much later.
    if after or (options.unordered and record.ordered) or not settings.items() <= record.settings.items():
        operations.amend(session, record, settings=settings, ordered=not options.unordered, after_ids=after)
    return tune(session, operation, options.pacing, database) if options.pacing else ()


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


def _insert(session: Session, plan: Plan, options: Options, database: Database) -> int:
    table = plan.table
    operation, is_due = operations.insert(
        session,
        name=options.name,
        table_name=table.label,
        relation=table.oid,
        family=plan.step.family,
        method=plan.step.method,
        writes=plan.step.writes,
        work=plan.step.work.to_json(),
        walker=plan.step.walker.to_json(),
        settings=plan.settings,
        options=options.pacing,
        defaults=database.defaults,
        ordered=not options.unordered,
        after_ids=[_predecessor(session, reference, database) for reference in options.after],
    )
    if is_due:
        _fix_bounds(session, operation, plan)
    return operation


def _fix_bounds(session: Session, operation: int, plan: Plan) -> None:
    """Staging is left to a runner, but it keeps to the keys that `range` would have had."""
    walker = plan.step.walker
    keys = walker.key_walker if isinstance(walker, StagedWalker) else walker
    if keys is None:
        return
    # Read again, as a predecessor may have finished since the plan was made.
    with session.rolled_back():
        session.run(set_local(plan.settings))
        span = keys.bounds(session)
    if keys is walker or span is None:
        operations.set_bounds(session, operation, span, plan.rows)
    else:
        staged.set_key_bounds(session, operation, span, plan.rows)


def _predecessor(session: Session, reference: str, database: Database) -> int:
    home, _, local = reference.rpartition(":")
    if home not in ("", database.name):
        raise Conflict(
            f"--after {reference} is in another database; run bgops wait {reference} first instead"
        )
    record = operations.load(session, identities.resolve(session, local))
    if record.status is Status.CANCELLED:
        raise Conflict(f"--after names operation {record.id}, which was cancelled and will never finish")
    return record.id
