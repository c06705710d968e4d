"""Queues work inside an open transaction, or recognises it as a repeat."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from bgops.config import Database
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning import plan as planning
from bgops.planning.plan import Plan
from bgops.planning.requests import Request, Subject
from bgops.planning.tuning import tune
from bgops.schema.version import require_schema
from bgops.store import identities, operations
from bgops.store.identities import Earlier
from bgops.store.operations import Status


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
        fingerprint = _fingerprint(subject, options)
        identity = identities.of(options.name, fingerprint)
        earlier = identities.find(session, identity) if remember else None
        is_new = earlier is None or _runs_again(earlier, fingerprint, options)
        plan = planning.make(session, subject, settings, options, database) if is_new else None
    if plan is None:
        assert earlier is not None
        tunes = options.pacing and not earlier.status.is_final
        return Queued(earlier.id, False, tune(session, earlier.id, options.pacing, database) if tunes else ())
    operation = _insert(session, plan, options, database)
    if remember and not identities.claim(session, identity, fingerprint, operation, earlier):
        raise _LostRace
    return Queued(operation, True, plan.warnings)


def _fingerprint(subject: Subject, options: Options) -> str:
    """Identifies the table by name. Its OID changes in a dump and restore, so the work would run twice."""
    parts = [subject.fingerprint, subject.table.schema, subject.table.name, options.set]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _runs_again(earlier: Earlier, fingerprint: str, options: Options) -> bool:
    if earlier.fingerprint != fingerprint:
        raise Conflict(
            f"the name {options.name} is taken by operation {earlier.id}, which does other work; choose another name"
        )
    if not earlier.status.is_final:
        return False
    if not options.again and (earlier.status is Status.CANCELLED or options.name is None):
        done = (
            "was cancelled, perhaps partway" if earlier.status is Status.CANCELLED else "has already finished"
        )
        raise Conflict(f"this work {done} as operation {earlier.id}; to do it all once more, give --again")
    return options.again


def _insert(session: Session, plan: Plan, options: Options, database: Database) -> int:
    table = plan.table
    operation, is_due = operations.insert(
        session,
        name=options.name,
        table_name=table.label,
        relation=table.oid,
        family=plan.step.family,
        work=plan.step.work.to_json(),
        walker=plan.step.walker.to_json(),
        settings=plan.settings,
        options=options.pacing,
        defaults=database.defaults,
        ordered=not options.unordered,
        after_ids=[_predecessor(session, reference, database) for reference in options.after],
    )
    if is_due:
        # Read again, as a predecessor may have finished since the plan was made.
        with session.rolled_back():
            session.run(set_local(plan.settings))
            span = plan.step.walker.bounds(session)
        operations.set_bounds(session, operation, span, plan.rows)
    return operation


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
