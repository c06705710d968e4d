"""Compiles a statement for the method `list`: its matching keys are listed once, and it runs on each part of them."""

from dataclasses import replace

from bgops.db.catalog import Index
from bgops.planning import ranges, staging
from bgops.planning.analysis import Analysis
from bgops.planning.steps import Compiled
from bgops.statement import names, rewriting, shape, tree, warnings
from bgops.walkers.key_ranges import KeyWalker
from bgops.work.staged import StagedWork

# A table with no key is listed again while rows keep moving, at most this many times.
_KEYLESS_ROUNDS = 10


def compile_list(analysis: Analysis, key: Index | None, ranged: KeyWalker | None, reason: str) -> Compiled:
    """`ranged` is the walk that `range` would have had, if it could run."""
    facts = analysis.facts
    is_target = facts.shape.scope.relation is facts.walked
    terms = [
        f"({facts.shape.source.text(*span)})"
        for term, span in facts.shape.terms.items()
        # A term such as random() < 0.1 must be applied only once, which the batch does.
        if not facts.calls(term, "volatile") and (is_target or rewriting.reads_only_walked_row(facts, term))
    ]
    walker = staging.target_walker(analysis, key, terms, bounds_of=ranged)
    dropped = rewriting.drop_key_lists(facts, key.names) if key else []
    if terms and not dropped:
        identifying = [(each.expression, each.column.name) for each in staging.identity(analysis, key)[0]]
        walker = replace(
            walker, unfiltered_listing=shape.split(staging.listing(analysis, identifying, [])[0])
        )
    batch, returns_count = batch_sql(analysis, key, drops_key_lists=True)
    work = StagedWork(
        text=analysis.text,
        batch=batch,
        returns_count=returns_count,
        unwritten=None if key else (f"SELECT bgops_number AS number FROM {walker.source}, ", ""),
        rounds=1 if key else _KEYLESS_ROUNDS,
        side_effects=analysis.side_effects,
        recheck=analysis.recheck,
    )
    analysis.require_runnable(work.sql(walker, walker.probe_condition()))
    return Compiled(
        analysis.step(walker, work, "list"),
        [*analysis.warnings, *warnings.about_reading(facts, analysis.flow, key)],
        "true".join(walker.listing),
        reason,
        reads="The matching rows are listed once, when it starts. Each batch checks its rows against the whole "
        "filter again, and reads every table as it is then.",
    )


def batch_sql(
    analysis: Analysis, key: Index | None, *, drops_key_lists: bool
) -> tuple[tuple[str, str], bool]:
    """The user's own statement, limited to some staged rows."""
    facts = analysis.facts
    edits = rewriting.keep_on_key_index(facts, ranges.other_indexed_columns(analysis, key))
    if key and drops_key_lists:
        edits += rewriting.drop_key_lists(facts, key.names)
    text, returns_count = analysis.runnable(edits)
    head, tail = shape.split(text)
    return (f"{head}EXISTS (SELECT FROM ", f"){tail}"), returns_count


def is_safe_to_repeat(analysis: Analysis) -> bool:
    """Whether running it on a row for a second time changes nothing, as far as bgops can see."""
    facts = analysis.facts
    write = facts.shape.scope
    if write.relation is not facts.walked:
        return False
    if write.tag == "DeleteStmt":
        return not any(facts.calls(term, "volatile") for term in facts.shape.filter)
    # A join chooses the values that are assigned. With a map of old values to new, a second run would map again.
    joins = [term for term in facts.shape.filter if not rewriting.reads_only_walked_row(facts, term)]
    deciding = [*write.targetList, *(joins if tree.sources(write) else ())]
    read = {name for node in deciding for name in names.columns_read(facts, node, facts.walked)}
    reads_own_result = bool(read & {names.WHOLE_ROW, *analysis.changed_columns})
    is_steady = not reads_own_result and not facts.calls(write, "volatile")
    fills_nulls = any(
        term.nulltesttype == "IS_NULL" and tree.column_of(term.arg, facts.walked) in tree.assigned(write)
        for term in facts.shape.filter
    )
    # A row that was filled no longer matches. If it got NULL, it is still as it was, provided that nothing else is set.
    return (
        len(facts.shape.writes) == 1
        and write is facts.shape.root
        and (is_steady or (fills_nulls and len(tree.assigned(write)) == 1))
    )
