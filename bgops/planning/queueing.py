"""Queues work inside an open transaction, or recognises it as a repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.batches.protocol import Batches
from bgops.config import Database
from bgops.db.session import Connection, Session
from bgops.executor import statuses
from bgops.options import Options
from bgops.planning import corrections, parts, repeats, scripts, storing
from bgops.planning import plan as planning
from bgops.planning.amending import amend
from bgops.planning.plan import Plan
from bgops.planning.requests import Request, Script
from bgops.planning.tuning import tune
from bgops.schema.version import require_schema
from bgops.store import identities
from bgops.text import some


@dataclass(frozen=True)
class Queued:
    id: int
    is_new: bool
    warnings: Sequence[str] = ()


class _LostRace(Exception):
    """Another enqueue of the same identity committed first."""


def enqueue(
    session: Session,
    request: Request | Script,
    options: Options,
    database: Database,
    *,
    remember: bool = True,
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
    session: Session, request: Request | Script, options: Options, database: Database, remember: bool
) -> Queued:
    require_schema(session)
    with session.rolled_back():
        settings = planning.enter(session, options)
    found = parts.of(session, request, options)
    subject = parts.subject(session, found, settings, options)

    def make_plans(chosen: Options) -> list[Plan]:
        return scripts.make_all(session, found, settings, chosen, database, subject)

    identity = repeats.identify(subject, options)
    # Two commands that differ only in their name or tuning claim different identities, so they take turns here.
    # An application's transaction does not, as it may stay open for long, and may queue more work than fits in locks.
    if remember and isinstance(session, Connection):
        identities.lock_work(session, subject.table.oid)
    claimed = identities.find(session, identity.key) if remember else None
    is_other_work = claimed is None or claimed.fingerprint != identity.fingerprint
    may_correct = (
        remember and is_other_work and found[0].changes and not identities.with_same_work(session, identity)
    )
    if may_correct and (correction := corrections.find(session, found, options)):
        operation = correction.record.id
        plans = scripts.make_all(session, found, settings, options, database, correction=correction)
        storing.correct(session, correction.record, plans, correction.kept, options)
        identities.replace(session, operation, identity)
        statuses.steer(session, operation, "retry")
        return Queued(
            operation,
            False,
            [*planning.warnings_of(plans), *tune(session, operation, options.pacing, database)],
        )
    verdict = repeats.judge(session, identity, claimed, subject, options) if remember else repeats.Repeat()
    if earlier := verdict.repeats:
        left_out = parts.left_out(session, found, earlier.id)
        if earlier.status.is_final:
            return Queued(earlier.id, False, left_out)
        # What the first release queued is recognised by its settings, which this repeat may now change.
        identities.add_work_hash(session, earlier.id, identity)
        return Queued(
            earlier.id, False, [*left_out, *amend(session, earlier.id, options, database, make_plans)]
        )
    plans = make_plans(options)
    copies = _other_copies(session, plans) if remember and not options.keep_undo else []
    operation = storing.insert(session, plans, settings, options, database)
    if remember and not identities.claim(session, identity, operation, claimed):
        raise _LostRace
    return Queued(operation, True, [*verdict.warnings, *planning.warnings_of(plans), *copies])


def _other_copies(session: Session, plans: Sequence[Plan]) -> list[str]:
    """An erasure does not reach the rows that other operations have saved."""
    found = [
        row
        for plan in plans
        if isinstance(plan.step, Batches) and (plan.compiled.deletes or plan.compiled.erases)
        for row in session.rows(
            "undo.other_copies",
            tables=list(plan.step.tables.values()),
            columns=None if plan.compiled.deletes else plan.compiled.erases,
        )
    ]
    tables = {
        row["id"]: some(sorted({each["label"] for each in found if each["id"] == row["id"]})) for row in found
    }
    return [
        f"operation {operation} has saved rows of {labels}, which this does not reach; if it is an erasure, also run: "
        f"bgops undo {operation} --discard"
        for operation, labels in tables.items()
    ]
