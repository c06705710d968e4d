"""Queues a reconciler's sweep."""

from dataclasses import dataclass, replace

from bgops.config import Database
from bgops.db.catalog import find_table, indexes
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.options import Options
from bgops.planning import queueing
from bgops.planning.queueing import Queued
from bgops.planning.requests import Subject
from bgops.planning.steps import Compiled
from bgops.planning.tables import compile_table_walk
from bgops.reconciler.definition import Reconciler, spec_of
from bgops.reconciler.fitting import fit
from bgops.reconciler.spec import ReconcilerSpec
from bgops.reconciler.sweep import NO_REPLICA, SweepWork
from bgops.store import marks, operations

# A sweep's batch locks no rows, and a recursive query has a high cost to start with.
_BATCH_TIME = "250ms"


@dataclass(frozen=True)
class Sweep:
    reconciler: ReconcilerSpec

    def locate(self, session: Session, options: Options) -> Subject:
        reconciler = self.reconciler
        session.run(set_local({"row_security": "off"}))
        derived = fit(session, reconciler).table
        *parts, column = reconciler.owner or (derived.schema, derived.name, reconciler.swept)
        owner = find_table(session, identifier(*parts))
        if column not in owner.columns:
            raise InvalidOption(f"{owner.label} has no column {column}; correct the reconciler's sweep=")

        def compile_sweep() -> Compiled:
            session.run(set_local({"row_security": "off"}))
            key = identifier(column)
            if not any(index.names[0] == column for index in indexes(session, owner, only=False)):
                raise InvalidOption(
                    f"a sweep walks {owner.label}.{column}, and no B-tree index begins with that; "
                    "create one, or name another owner with the reconciler's sweep="
                )
            work = SweepWork(text=f"sweep of {reconciler.name}", requires=reconciler.target)
            keyed = replace(options, key=(key,), allow=(*options.allow, "foreign-table"))
            compiled = compile_table_walk(session, owner, f"{key} IS NOT NULL", keyed, lambda *_: work)
            # It only reads the walked table, so it has no writes to count.
            return replace(compiled, step=replace(compiled.step, work=work), warnings=[])

        return Subject(replace(owner, label=derived.label), reconciler.name, compile_sweep)


def enqueue(session: Session, reconciler: Reconciler, options: Options, database: Database) -> Queued:
    if options.after:
        raise InvalidOption("a sweep cannot wait for another operation; leave out after")
    if options.schemas:
        raise InvalidOption("a sweep has the one table of its reconciler; leave out schemas")
    options = replace(options, unordered=True, pacing={"batch_time": _BATCH_TIME, **options.pacing})
    spec = spec_of(reconciler)
    with session.atomic():
        queued = queueing.enqueue(session, Sweep(spec), options, database, remember=False)
        # With no owners there is no range to walk, and whatever the table holds is left over.
        if operations.load(session, queued.id).first_key is None:
            marks.add_scopes(session, spec.target, [{}], is_background=True, operation=queued.id)
    return replace(queued, warnings=[*queued.warnings, *([] if database.replica_url else [NO_REPLICA])])
