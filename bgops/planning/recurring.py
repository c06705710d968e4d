"""The work of a recurring entry. A runner queues it, and `bgops check` only tries it."""

from dataclasses import replace

from bgops.config import Database, Recurring
from bgops.db.session import Session
from bgops.options import Options
from bgops.planning import parts, queueing, requests, scripts, storing, sweeps
from bgops.planning import plan as planning
from bgops.planning.imported import Imported
from bgops.reconciler.definition import spec_of
from bgops.reconciler.sweep import NO_REPLICA


def enqueue(session: Session, entry: Recurring, imported: Imported, database: Database) -> int:
    if entry.kind == "reconcile":
        return sweeps.enqueue(session, imported.reconciler(entry.subject), _options(entry), database).id
    return queueing.enqueue(session, _request(entry, imported), _options(entry), database, remember=False).id


def check(session: Session, entry: Recurring, imported: Imported, database: Database) -> list[str]:
    """Raises what `enqueue` would, and returns its warnings."""
    request, options, warnings = _request(entry, imported), _options(entry), []
    if entry.kind == "reconcile":
        options, warnings = sweeps.options_for(options), [] if database.replica_url else [NO_REPLICA]
    settings = planning.enter(session, options)
    plans = scripts.make_all(
        session, parts.of(session, request, options), settings, options, database, may_lock=False
    )
    for reference in options.after:
        storing.predecessor(session, reference, database)
    return [*planning.warnings_of(plans), *warnings]


def _options(entry: Recurring) -> Options:
    return replace(entry.options, name=entry.options.name or entry.name, unordered=True)


def _request(entry: Recurring, imported: Imported) -> requests.Request:
    if entry.kind == "sql":
        return requests.Statement(entry.subject)
    if entry.kind == "handler":
        return requests.Call(imported.handler(entry.subject), entry.arguments)
    if entry.kind == "reconcile":
        return sweeps.Sweep(spec_of(imported.reconciler(entry.subject)))
    return requests.Marking(entry.kind, entry.subject)
