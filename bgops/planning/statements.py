"""Compiles a user's statement into a step, or refuses it. The statement's settings must be in force."""

from contextlib import suppress
from dataclasses import replace

from bgops.analysis import guards, saved_tables
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.analysis.dependencies import Recorder
from bgops.batches.protocol import Batches
from bgops.cascade import compiling
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.options import Options
from bgops.planning import copies, deletes, methods, row_order, schemas, upserts
from bgops.statement import calls, names, recheck, times
from bgops.statement.locate import Located, locate
from bgops.steps.protocol import Fixed, Step


def compile_statement(
    session: Session,
    located: Located,
    options: Options,
    *,
    schema: str | None,
    is_in_script: bool,
    shows_rows: bool = False,
    fixed: Fixed | None = None,
) -> Compiled:
    located, time_use = times.pinned(session, calls.spelled_out(session, located))
    recorder = Recorder(session)
    recorder.find_all(located.shape)
    analysis = Analysis.of(session, located.text, located.shape, located.walked, options)
    analysis = replace(analysis, is_in_script=is_in_script, shows_rows=shows_rows, fixed=fixed)
    facts = analysis.facts
    recorder.watch_reach(facts, analysis.written)
    for table in [facts.tables[write.relation] for write in facts.shape.writes] or [facts.table]:
        schemas.require_within(table, schema)
    is_delete = any(write.tag == "DeleteStmt" for write in facts.shape.writes)
    guards.require_steady_defaults(session, facts, analysis.written, options)

    def attempt(chosen: Analysis) -> Compiled:
        cascade = compiling.compile_cascade(chosen, recorder) if options.cascade and is_delete else None
        return cascade or _without_cascade(chosen)

    compiled = None
    if analysis.triggers or options.cascade:
        # A trigger may never act on these rows. So what its source shows can change the method, but refuses nothing.
        with suppress(InvalidStatement), session.atomic():
            compiled = attempt(replace(analysis, foresees=True))
    compiled = compiled or attempt(analysis)
    compiled.step.dependencies = recorder.dependencies(facts)
    compiled.step.uses_time = time_use != times.TimeUse()
    compiled.step.obstacles = upserts.duplicate_checks(analysis)
    if isinstance(compiled.step, Batches) and facts.shape.marker:
        compiled.step.without_partner = recheck.without_partner(facts, analysis.flow)
    inserts = [write.selectStmt for write in facts.shape.writes if write.selectStmt]
    copied = {
        oid for select in inserts for item in names.from_items(select) for oid in facts.reach.get(item, ())
    }
    return replace(
        compiled,
        time_use=time_use,
        deletes=is_delete,
        copies_from=sorted(copied - analysis.written),
        erases=_erased_columns(analysis),
    )


def _erased_columns(analysis: Analysis) -> list[str]:
    """The columns whose new value takes nothing from the row but its key, as in `email = 'deleted-' || id`."""
    facts = analysis.facts
    assignments = facts.shape.scope.items("targetList") if facts.shape.scope.tag == "UpdateStmt" else []
    key = {name for index in facts.indexes if index.primary for name in index.names}
    return [each.name for each in assignments if names.columns_read(facts, each, facts.walked) <= key]


def again(session: Session, step: Step, options: Options, fixed: Fixed | None) -> Compiled:
    located, record = locate(session, step.text, options.table), step.record
    return compile_statement(
        session, located, options, schema=record.schema, is_in_script=record.step_count > 1, fixed=fixed
    )


def _without_cascade(analysis: Analysis) -> Compiled:
    found, options = analysis.facts.shape, analysis.options
    if fixed := analysis.fixed:
        options = replace(options, method=fixed.method or "auto", table=fixed.table)
    analysis = replace(analysis, options=options)
    analysis = replace(analysis, capture=saved_tables.of_statement(analysis))
    if not found.marker:
        return copies.compile_copy(analysis)
    if found.scope.tag == "DeleteStmt" and found.scope.relation is analysis.facts.walked:
        return deletes.compile_delete(analysis)
    return row_order.for_shifts(analysis, methods.compile_marked(analysis))
