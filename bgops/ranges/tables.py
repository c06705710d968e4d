"""Compiles a step over a table and a condition, for work that is not a statement."""

from collections.abc import Callable
from dataclasses import replace

from bgops.analysis import guards, keys, once
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.analysis.dependencies import Recorder
from bgops.db.catalog import find_table, require_walkable
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.errors import InvalidOption
from bgops.options import Options
from bgops.ranges import compiling
from bgops.ranges.step import RangeStep
from bgops.statement import recheck, self_reads, shape, warnings
from bgops.steps.key_walk import KeyWalker
from bgops.steps.protocol import Fixed


def compile_table_walk(
    session: Session,
    name: str,
    where: str | None,
    options: Options,
    make_step: Callable[[KeyWalker, str, Template | None], RangeStep],
    fixed: Fixed | None,
) -> Compiled:
    """`make_step` is given the walker, the checked condition, and the query with which `verify` rechecks it."""
    if options.table is not None:
        raise InvalidOption(f"--table is for a statement with :batch; this work is declared on {name}")
    if options.method not in ("auto", "range"):
        raise InvalidOption(f"--method {options.method} is only for a statement; leave it out")
    if options.keep_undo:
        raise InvalidOption(
            "--keep-undo cannot see what a handler or a sweep writes; leave it out, or give a statement"
        )
    table = find_table(session, name)
    require_walkable(table)
    condition = "true" if where is None else recheck.condition(where, "where")
    # This DELETE is never run. It is the simplest statement with this table and filter.
    found, recorder = shape.read(f"DELETE FROM {table.sql_name} WHERE {condition}"), Recorder(session)
    recorder.find_all(found)
    guards.require_runnable(session, f"SELECT FROM {table.sql_name} WHERE {condition}", options)
    analysis = replace(Analysis.of_reader(session, found, options), fixed=fixed)
    facts = analysis.facts
    recorder.watch_reach(facts, ())
    guards.require_no_self_read(
        [f"{cause}, {once.SEES_WRITES}" for cause in self_reads.mentions(facts, found.scope)], options
    )
    guards.require_local(session, analysis.family, options)
    key = keys.choose_key(analysis, whole_only=True)
    step = make_step(keys.key_walker(analysis, key), condition, None if where is None else analysis.matching)
    step.matching = analysis.matching
    step.dependencies = recorder.dependencies(facts)
    cautions = [*warnings.surprises(session, facts, table.label, analysis.family, "ANY")]
    return analysis.compiled(
        step,
        warnings=[*cautions, *warnings.about_reading(facts, key)],
        unindexed=compiling.unindexed_joins(analysis),
        **compiling.for_plan(analysis, step, *compiling.extent(analysis, step.walker)),
    )
