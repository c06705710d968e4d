"""Compiles a step over a table and a condition, for work that is not a statement."""

from collections.abc import Callable

from bgops.db.catalog import Table, require_walkable
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.options import Options
from bgops.planning import guards, keys, ranges
from bgops.planning.analysis import Analysis
from bgops.planning.steps import Compiled
from bgops.statement import recheck, self_reads, shape, warnings
from bgops.work.protocol import Recheck, Work


def compile_table_walk(
    session: Session,
    table: Table,
    where: str | None,
    options: Options,
    make_work: Callable[[str, Recheck | None], Work],
) -> Compiled:
    """`make_work` is given the checked condition, and the query with which `verify` rechecks it."""
    if options.table is not None:
        raise InvalidOption(f"--table is for a statement with :batch; this work is declared on {table.label}")
    if options.method not in ("auto", "range"):
        raise InvalidOption(f"--method {options.method} is only for a statement; leave it out")
    if options.keep_undo:
        raise InvalidOption(
            "--keep-undo cannot see what a handler or a sweep writes; leave it out, or give a statement"
        )
    require_walkable(table)
    name = identifier(table.schema, table.name)
    condition = "true" if where is None else recheck.condition(where, "where")
    matching = f"SELECT FROM {name} WHERE {condition}"
    guards.require_runnable(session, matching, options)

    # This DELETE is never run. It is the simplest statement with this table and filter.
    found = shape.read(f"DELETE FROM {name} WHERE {condition}")
    analysis = Analysis.of_reader(session, found, options)
    facts = analysis.facts
    guards.require_no_self_read(self_reads.mentions(facts, found.scope), options)
    guards.require_local(session, analysis.family, options)
    key = keys.choose_key(analysis, whole_only=True)
    work = make_work(condition, None if where is None else analysis.matching)
    cautions = [*warnings.surprises(session, analysis.facts, table.label, analysis.family, "ANY")]
    cautions += warnings.about_reading(facts, analysis.flow, key)
    step = analysis.step(keys.key_walker(analysis, key), work, "range")
    return Compiled(
        step, cautions, matching, filter=analysis.matching, unindexed=ranges.unindexed_joins(analysis)
    )
