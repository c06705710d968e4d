"""Chooses how a statement is run: by `range`, `list` or `snapshot`."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from bgops.analysis import costs, guards, keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Index, require_walkable
from bgops.errors import InvalidStatement
from bgops.planning import list_reasons
from bgops.ranges import compiling as ranges
from bgops.ranges.compiling import Ranged
from bgops.staging import lists, moving_rows, snapshots
from bgops.statement import ordering, rewriting, tree

GIVEN = "it was given with --method"


def compile_marked(analysis: Analysis) -> Compiled:
    """For a pasted UPDATE or DELETE, and for any statement with `:batch`."""
    facts, options = analysis.facts, analysis.options
    require_walkable(facts.table)
    analysis.flow.check()
    guards.require_filter(facts, options)
    if analysis.fixed and analysis.fixed.method == "snapshot" and analysis.fixed.stages_again:
        # It was moved to a snapshot for its cost, and its last round still runs the statement as written.
        guards.require_no_self_read(analysis.once.causes, options)
        if not analysis.fixed.key:
            return snapshots.compile_snapshot(analysis, GIVEN, lists_again=True)
        return snapshots.compile_snapshot(
            analysis, GIVEN, moved_from=keys.key_walker(analysis, keys.choose_key(analysis))
        )
    if options.method == "snapshot":
        return snapshots.compile_snapshot(analysis, GIVEN)
    # Whoever writes :batch, or allows a self-read, is asking for fresh values in each batch.
    is_free = (
        options.method == "auto" and not facts.shape.has_placeholder and "self-read" not in options.allow
    )
    may_snapshot = is_free and snapshots.can_split(analysis)
    if may_snapshot and analysis.once.causes:
        return snapshots.compile_snapshot(analysis, analysis.once.causes[0])
    return compile_row_by_row(analysis, may_move=may_snapshot and facts.shape.scope.tag == "UpdateStmt")


def compile_row_by_row(analysis: Analysis, *, may_move: bool = False) -> Compiled:
    """Runs the statement as written on some rows at a time."""
    session, facts, options = analysis.session, analysis.facts, analysis.options
    analysis.flow.check()
    guards.require_no_self_read(analysis.once.causes, options, can_snapshot=snapshots.can_split(analysis))
    if _may_list(analysis) and (lasting := moving_rows.lasting_key(analysis)):
        return moving_rows.compile_list(analysis, lasting)
    try:
        key = keys.choose_key(analysis)
    except InvalidStatement as error:
        if options.key or options.method == "range":
            raise
        return _without_walkable_key(analysis, error, may_move=may_move)
    ordering.require_order_is_kept(session, facts, analysis.flow, key)
    if changed := _set_by_triggers(analysis, key):
        identifying = keys.identifying_key(analysis)
        if options.method == "range" or not identifying or not _may_list(analysis):
            raise InvalidStatement(
                f"a trigger may change {changed}, which is part of the key that it walks, so rows could be processed "
                "twice; leave out --method, or use --key to name an indexed column that no trigger changes"
            )
        walker = keys.key_walker(analysis, key)
        return lists.compile_list(
            analysis, identifying, walker, f"a trigger may change {changed}, which is in the key"
        )
    if options.method == "auto" and (listed := _for_long_list(analysis, key)):
        return listed
    ranged = ranges.compile_range(analysis, key)
    batch_size = options.batch_size
    is_linear = ranges.is_linear(ranged.fixed_reads, ranged.rows, batch_size)
    if options.method == "list":
        ordering.require_order_is_kept(session, facts, analysis.flow, None)
        identifying = keys.identifying_key(analysis)
        _require_listable(analysis, identifying)
        return lists.compile_list(analysis, identifying, ranged.walker, GIVEN)
    if options.method == "auto" and (listed := _better_as_list(analysis, ranged, is_linear)):
        return listed
    if is_linear:
        return replace(ranged.compiled, reason=GIVEN) if options.method == "range" else ranged.compiled
    if may_move and keys.identifying_key(analysis):
        # A statement that cannot be staged still gives the right result by range.
        with suppress(InvalidStatement), session.rolled_back():
            return snapshots.compile_snapshot(
                analysis, _for_cost(ranged.fixed_reads), moved_from=ranged.walker
            )
    warning = _cost_warning(analysis, ranged.fixed_reads)
    reason = GIVEN if options.method == "range" else "it must read fresh values, although that is slow here"
    return replace(
        ranged.compiled, warnings=[warning, *ranged.compiled.warnings], reason=reason, is_linear=False
    )


def _set_by_triggers(analysis: Analysis, key: Index) -> str | None:
    """A column of the key by which an updated row may move ahead of the cursor."""
    if analysis.fixed or not analysis.changed_columns:
        return None
    return next(filter(analysis.triggers_may_set, key.names), None)


def _may_list(analysis: Analysis) -> bool:
    facts = analysis.facts
    return facts.shape.scope.relation is facts.walked and not ordering.sorted_queries(facts, analysis.flow)


def _for_long_list(analysis: Analysis, key: Index) -> Compiled | None:
    """This is decided first, because each query that has the list takes long to plan."""
    if not _may_list(analysis) or not any(rewriting.long_key_lists(analysis.facts, key.names)):
        return None
    if (identifying := keys.identifying_key(analysis)) is None:
        return None
    walker = keys.key_walker(analysis, key).unfiltered()
    reason = "its long list of keys would otherwise be sent and planned in every batch"
    return lists.compile_list(analysis, identifying, walker, reason)


def _better_as_list(analysis: Analysis, ranged: Ranged, is_linear: bool) -> Compiled | None:
    if not _may_list(analysis):
        return None
    reason = list_reasons.find(analysis, ranged)
    if (reason is None and is_linear) or (key := keys.identifying_key(analysis)) is None:
        return None
    listed = lists.compile_list(
        analysis, key, ranged.walker, reason or "only a few rows join to the other tables"
    )
    reads = _fixed_reads(analysis, listed)
    return listed if ranges.is_linear(reads, listed.rows, analysis.options.batch_size) else None


def _without_walkable_key(analysis: Analysis, error: InvalidStatement, *, may_move: bool) -> Compiled:
    key = keys.identifying_key(analysis)
    if key is None and not lists.is_safe_to_repeat(analysis):
        can_snapshot = snapshots.can_split(analysis) and not set(analysis.changed_columns) & {
            name for index in analysis.facts.indexes if index.unique for name in index.names
        }
        if can_snapshot:
            raise InvalidStatement(
                f"{error}. If nothing else writes to these rows meanwhile, --method snapshot can run it"
            )
        raise error
    ordering.require_order_is_kept(analysis.session, analysis.facts, analysis.flow, None)
    reason = (
        "only the partitions have keys"
        if key
        else "there is no key to walk, and the statement is safe to repeat"
    )
    listed = lists.compile_list(analysis, key, None, reason)
    reads = _fixed_reads(analysis, listed)
    if ranges.is_linear(reads, listed.rows, analysis.options.batch_size):
        return listed
    if may_move:
        lists_again = key is None and lists.skips_what_is_done(analysis)
        with suppress(InvalidStatement), analysis.session.rolled_back():
            return snapshots.compile_snapshot(analysis, _for_cost(reads), lists_again=lists_again)
    return replace(listed, warnings=[_cost_warning(analysis, reads), *listed.warnings], is_linear=False)


def _fixed_reads(analysis: Analysis, listed: Compiled) -> Counter[str]:
    (sql,) = listed.first_batch(1)
    return costs.fixed_reads(analysis.session, sql, tree.visible_name(analysis.facts.walked), 1000)


def _for_cost(reads: Counter[str]) -> str:
    return f"every batch would otherwise read all of {', '.join(name for name, _ in reads.most_common(3))}"


def _require_listable(analysis: Analysis, key: Index | None) -> None:
    if key is None and not lists.is_safe_to_repeat(analysis):
        raise InvalidStatement(
            f"--method list needs a unique key of {analysis.facts.table.label} that the statement does not change, or "
            "a statement that is safe to repeat; leave the option out"
        )


def _cost_warning(analysis: Analysis, reads: Counter[str]) -> str:
    table, rows = reads.most_common(1)[0]
    columns = ranges.unindexed_joins(analysis).get(table)
    ways = [f"create an index on {table} ({', '.join(columns)})"] if columns else []
    if snapshots.can_split(analysis):
        ways.append(
            f"give --method snapshot, which reads {table} once and so does not see later changes to it"
        )
    advice = ", or ".join(ways) or f"first copy what it needs from {table} into an indexed table"
    return (
        f"each batch scans the whole table {table} (about {rows:,} rows), so this will take far longer than the plain "
        f"statement; {advice}"
    )
