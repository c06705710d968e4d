"""Compiles a statement for the method `list`: its matching keys are listed once, and it runs on each part of them."""

from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Index
from bgops.db.template import Template
from bgops.ranges.compiling import other_indexed_columns
from bgops.staging import listing
from bgops.staging.rows import StagedRows
from bgops.staging.statement import NO_KEY, StagedStatement, probe
from bgops.statement import names, rewriting, shape, tree, warnings
from bgops.steps.key_walk import KeyWalker

# A table with no key is listed again while rows keep moving, at most this many times.
KEYLESS_ROUNDS = 10


def compile_list(
    analysis: Analysis,
    key: Index | None,
    ranged: KeyWalker | None,
    reason: str,
    *,
    partial_match: str | None = None,
) -> Compiled:
    """`ranged` is the walk that `range` would have had, if it could run.

    With `partial_match`, several rows can have a value of the key, and that condition helps to find them.
    """
    facts = analysis.facts
    is_target = facts.shape.scope.relation is facts.walked
    terms = [
        text
        for term, text in analysis.terms.items()
        # A term such as random() < 0.1 must be applied only once, which the batch does.
        if not facts.calls(term, "volatile") and (is_target or rewriting.reads_only_walked_row(facts, term))
    ]
    rows = listing.target_rows(analysis, key, terms, bounds_of=ranged)
    if terms and not (key and rewriting.drop_key_lists(facts, key.names)):
        identifying = [(each.expression, each.column.name) for each in listing.identity(analysis, key)[0]]
        rows.unfiltered_listing = shape.template(listing.of_target(analysis, identifying, [])[0])
    if partial_match:
        rows.match += f" AND {partial_match}"
        rows.listing, rows.unfiltered_listing = (
            _distinct(rows.listing),
            rows.unfiltered_listing and _distinct(rows.unfiltered_listing),
        )
        rows.joined = shape.template(f"FROM {rows.source}, {listing.batch_rows(rows)}")
    batch, returns_count = batch_sql(analysis, rows, key, drops_key_lists=True)
    may_list_again = key is None and skips_what_is_done(analysis)
    step = StagedStatement(
        text=analysis.text,
        method="list",
        rows=rows,
        batch=analysis.write(batch, returns_count, probe),
        unwritten=None if key else listing.unwritten(rows),
        rounds=KEYLESS_ROUNDS if may_list_again else 1,
        cannot_stage_again=None if key or may_list_again else NO_KEY,
        side_effects=analysis.side_effects,
        recheck=analysis.recheck,
    )
    return listing.compiled(
        analysis,
        step,
        batch,
        key,
        warnings=[*analysis.warnings, *warnings.about_reading(facts, key)],
        reason=reason,
        reads="The matching rows are listed once, when it starts. Each batch checks its rows against the whole "
        "filter again, and reads every table as it is then.",
    )


def _distinct(query: Template) -> Template:
    return Template(["SELECT DISTINCT * FROM (", *query.pieces, ") AS bgops_keys ORDER BY 1"])


def skips_what_is_done(analysis: Analysis) -> bool:
    """Whether a second listing leaves out the rows that have been written, even those that were edited since."""
    return analysis.facts.shape.scope.tag == "DeleteStmt" or _fills_nulls(analysis)


def _fills_nulls(analysis: Analysis) -> bool:
    facts = analysis.facts
    return any(
        term.nulltesttype == "IS_NULL"
        and tree.column_of(term.arg, facts.walked) in tree.assigned(facts.shape.scope)
        for term in facts.shape.filter
    )


def batch_sql(
    analysis: Analysis, rows: StagedRows, key: Index | None, *, drops_key_lists: bool
) -> tuple[str, bool]:
    """The user's own statement, limited to some staged rows."""
    facts = analysis.facts
    pruning = {row["name"] for row in analysis.partition_columns}
    edits = rewriting.hide_walked_table(facts, other_indexed_columns(analysis, key), pruning)
    if key and drops_key_lists:
        edits.update(rewriting.drop_key_lists(facts, key.names))
    return listing.with_staged_rows(facts.shape, rows, list(edits.items()))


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
    # A row that was filled no longer matches. If it got NULL, it is still as it was, provided that nothing else is set.
    return (
        len(facts.shape.writes) == 1
        and write is facts.shape.root
        and (is_steady or (_fills_nulls(analysis) and len(tree.assigned(write)) == 1))
    )
