"""Queues a reconciler's sweep."""

from dataclasses import dataclass, replace

from bgops.analysis.compiled import Compiled
from bgops.config import Database
from bgops.db.catalog import find_table
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.options import Options
from bgops.planning import queueing
from bgops.planning.queueing import Queued
from bgops.planning.requests import Subject
from bgops.reconciler.compiling import compile_sweep
from bgops.reconciler.definition import Reconciler, spec_of
from bgops.reconciler.fitting import fit
from bgops.reconciler.spec import ReconcilerSpec
from bgops.reconciler.sweep import NO_REPLICA
from bgops.store import marks, operations

# A sweep's batch locks no rows, and a recursive query has a high cost to start with.
_BATCH_TIME = "250ms"


@dataclass(frozen=True)
class Sweep:
    reconciler: ReconcilerSpec

    def locate(self, session: Session, options: Options, schema: str | None) -> Subject:
        reconciler = self.reconciler
        session.run(set_local({"row_security": "off"}))
        derived = fit(session, reconciler).table
        *parts, column = reconciler.owner or (derived.schema, derived.name, reconciler.swept)
        owner = find_table(session, identifier(*parts))
        if column not in owner.columns:
            raise InvalidOption(f"{owner.label} has no column {column}; correct the reconciler's sweep=")

        def compile_it(_: bool) -> Compiled:
            text = f"sweep of {reconciler.name}"
            return compile_sweep(session, text, reconciler.target, owner.sql_name, column, options)

        return Subject(replace(owner, label=derived.label), reconciler.name, compile_it)


def options_for(options: Options) -> Options:
    if options.after:
        raise InvalidOption("a sweep cannot wait for another operation; leave out after")
    if options.schemas:
        raise InvalidOption("a sweep has the one table of its reconciler; leave out schemas")
    return replace(options, unordered=True, pacing={"batch_time": _BATCH_TIME, **options.pacing})


def enqueue(session: Session, reconciler: Reconciler, options: Options, database: Database) -> Queued:
    options, spec = options_for(options), spec_of(reconciler)
    with session.atomic():
        queued = queueing.enqueue(session, Sweep(spec), options, database, remember=False)
        # With no owners there is no range to walk, and whatever the table holds is left over.
        if operations.load(session, queued.id).first_key is None:
            marks.add_scopes(session, spec.target, [{}], is_background=True, operation=queued.id)
    return replace(queued, warnings=[*queued.warnings, *([] if database.replica_url else [NO_REPLICA])])
