"""Compiles an UPDATE or DELETE for the method `snapshot`: what it reads beyond the target row is evaluated once."""

from collections.abc import Sequence
from dataclasses import dataclass

from bgops.analysis import guards, keys, rechecks
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Index
from bgops.db.quoting import identifier
from bgops.errors import InvalidStatement
from bgops.staging import listing, lists
from bgops.staging.rows import StagedRows
from bgops.staging.statement import NO_KEY, StagedStatement, probe
from bgops.statement import names, rewriting, self_reads, shape, snapshots, spans, tree, warnings
from bgops.statement.shape import MARKER
from bgops.statement.snapshots import Split
from bgops.statement.source import Clauses
from bgops.steps.key_walk import KeyWalker

# An UPDATE that was moved here for its cost stages changed rows twice more, and then runs as written on any left.
_ROUNDS_WHEN_MOVED = 4


def can_split(analysis: Analysis) -> bool:
    """The other writes of a statement can follow a DELETE's rows, but an UPDATE must stand alone."""
    found = analysis.facts.shape
    is_alone = found.scope is found.root and len(found.writes) == 1
    return found.scope.relation is analysis.facts.walked and (found.scope.tag == "DeleteStmt" or is_alone)


def without_locking(analysis: Analysis) -> Analysis:
    """Staging locks no row, and a batch locks its own."""
    found = analysis.facts.shape
    if not (clauses := spans.of_locking_clauses(found.source)):
        return analysis
    unlocked = shape.of(found.source.edited([(span, "") for span in clauses]))
    walked = unlocked.scope.relation or unlocked.root.relation
    return analysis.rewritten(unlocked, walked)


def require_idle_returning(analysis: Analysis) -> None:
    """A snapshot drops the RETURNING of the statement that it stages, which must therefore do nothing."""
    found = analysis.facts.shape
    clause = found.root.returningClause if found.scope is found.root else None
    if clause and analysis.facts.calls(clause, "volatile"):
        raise InvalidStatement("a snapshot cannot run the functions in this RETURNING clause; leave it out")


def compile_snapshot(
    analysis: Analysis, reason: str, *, moved_from: KeyWalker | None = None, lists_again: bool = False
) -> Compiled:
    """With `moved_from`, the statement would have read fresh values, so rows that change are evaluated again.

    `lists_again` says the same of a statement on a table with no key, whose filter leaves out what is done.
    """
    if not can_split(analysis):
        raise InvalidStatement(
            "--method snapshot runs an UPDATE by itself, a DELETE, or an INSERT ... SELECT with no :batch; "
            "split this statement into those, or leave the option out"
        )
    require_idle_returning(analysis)
    analysis = without_locking(analysis)
    facts, key = analysis.facts, keys.identifying_key(analysis)
    once = analysis.once
    if both := sorted(once.columns & tree.assigned(facts.shape.scope)):
        guards.require_no_self_read([f"{once.hidden[0]}, and both set {both[0]}"], analysis.options)
    unsteady = analysis.set_by_foreign_keys | (
        once.columns - tree.assigned(facts.shape.scope) - set(key.names if key else ())
    )
    split = snapshots.Splitter(facts, unsteady, once.functions).split()
    # With no key, any change to a row is noticed anyway.
    checksums = _checksums(analysis, key, split, is_moved=bool(moved_from)) if key else []
    values = [(text, snapshots.value_name(n)) for n, text in enumerate(split.values)]
    values += [(each.value, each.name) for each in checksums]
    rows = listing.target_rows(analysis, key, split.listing_filter, values, bounds_of=moved_from)
    unchanged = [each.is_unchanged for each in checksums]
    rechecked = _rechecked(analysis, unsteady)
    if facts.shape.scope.tag == "UpdateStmt":
        batch, returns_count = _update(analysis, rows, split, unchanged)
    else:
        batch, returns_count = _delete(analysis, rows, split, unchanged, rechecked)
    step = StagedStatement(
        text=analysis.text,
        method="snapshot",
        rows=rows,
        batch=analysis.write(batch, returns_count, probe),
        side_effects=analysis.side_effects,
        recheck=analysis.recheck,
        cannot_stage_again=_why_not_again(analysis, key),
    )
    step.may_leave_changed = bool(key and step.cannot_stage_again) and facts.shape.scope.tag == "DeleteStmt"
    if checksums:
        step.unwritten = listing.unwritten(rows, _has_changed(analysis, split, unchanged, rechecked))
    elif key is None:
        step.unwritten = listing.unwritten(rows)
    if lists_again:
        step.rounds, step.cannot_stage_again = lists.KEYLESS_ROUNDS, None
    if moved_from:
        step.rounds = _ROUNDS_WHEN_MOVED
        step.fresh_batch = analysis.write(*lists.batch_sql(analysis, rows, key, drops_key_lists=False), probe)
    return listing.compiled(
        analysis,
        step,
        batch,
        key,
        warnings=[*_cautions(analysis, key), *analysis.warnings],
        reason=reason,
        reads=f"{_read_once(analysis)} read once, when it starts. Each row of {facts.table.label} is itself read when "
        "its batch runs. If it has changed in a column that was read once, it is "
        + ("evaluated again." if moved_from else "left alone and reported as a bad row."),
    )


@dataclass(frozen=True)
class _Checksum:
    name: str
    value: str
    otherwise: str = "false"  # when a difference does not count

    @property
    def is_unchanged(self) -> str:
        return f"({self.value} = {self.name} OR {self.otherwise})"


def _checksums(analysis: Analysis, key: Index, split: Split, *, is_moved: bool) -> list[_Checksum]:
    """Of the columns in which a change makes a row's staged values stale."""
    read = split.depends_on | (analysis.changed_columns if is_moved else set())
    # The statement's own foreign keys set these to NULL, so any other new value is the application's.
    cleared = sorted(split.read_once & analysis.cleared_by_foreign_keys - analysis.once.columns)
    is_cleared = " OR ".join(f"{analysis.qualifier}.{identifier(name)} IS NULL" for name in cleared)
    wanted = [
        ("bgops_checksum", read, "false"),
        ("bgops_overwritten", split.overwrites - read, "false"),
        ("bgops_cleared", set(cleared), is_cleared),
    ]
    return [
        _Checksum(name, listing.checksum(analysis, sorted(columns - set(key.names))), otherwise)
        for name, columns, otherwise in wanted
        # Rows that are staged already cannot get another column.
        if columns - set(key.names)
        and (not analysis.fixed or name in ("bgops_checksum", *analysis.fixed.staged))
    ]


def _rechecked(analysis: Analysis, unsteady: set[str]) -> list[str]:
    """The terms of a DELETE's filter that each batch tests again. There are none unless something was read once."""
    if analysis.facts.shape.scope.tag != "DeleteStmt" or not analysis.once.causes:
        return []
    return rechecks.conditions(analysis, analysis.updated_by_foreign_keys, unsteady)


def _why_not_again(analysis: Analysis, key: Index | None) -> str | None:
    """A changed row can be evaluated afresh only if the operation's own writes cannot have changed the answer."""
    if key is None:
        return NO_KEY
    if analysis.once.hidden or self_reads.depends_on_own_writes(analysis.facts, analysis.changed_columns):
        return "evaluating them afresh would read rows that the operation has already changed, or give other values"
    return None


def _read_once(analysis: Analysis) -> str:
    labels = sorted(
        {
            table.label
            for each, table in analysis.facts.tables.items()
            if each is not analysis.facts.walked and tree.is_read(each)
        }
    )
    return (
        f"{', '.join(labels)} {'are' if len(labels) > 1 else 'is'}"
        if labels
        else "The list of matching rows is"
    )


def _unindexable(terms: Sequence[str]) -> list[str]:
    """This leaves the staged key as the only way to the table."""
    return [rewriting.opaque(term) for term in terms]


def _and(terms: list[str]) -> str:
    return "".join(f" AND {term}" for term in terms)


def _update(analysis: Analysis, rows: StagedRows, split: Split, unchanged: list[str]) -> tuple[str, bool]:
    found = analysis.facts.shape
    clauses = Clauses.of(found.source, found.scope)
    target = found.source.text(clauses.target, clauses.target_end)
    terms = _and(_unindexable([*unchanged, *split.own_filter, *split.mixed_filter]))
    update = f"UPDATE {target} {split.assignments} FROM {listing.batch_rows(rows)}{terms}"
    if not unchanged:
        return update, False
    count = "SELECT count(*) AS n0, json_agg(bgops_number)::text AS written FROM bgops_rows"
    return f"WITH bgops_rows AS ({update} RETURNING bgops_number) {count}", True


def _delete(
    analysis: Analysis,
    rows: StagedRows,
    split: Split,
    unchanged: list[str],
    rechecked: list[str],
) -> tuple[str, bool]:
    found = analysis.facts.shape
    source, write = found.source, found.scope
    clauses = Clauses.of(source, write)
    passed_on = None if write is found.root else write.returningClause
    if passed_on and any(
        names.columns_read(analysis.facts, passed_on, item) for item in names.from_items(write)[1:]
    ):
        raise InvalidStatement(
            "RETURNING includes columns of USING, which are not staged; return only those of the deleted "
            f"rows, such as {tree.visible_name(write.relation)}.*"
        )
    end = clauses.end if write is found.root else clauses.returning
    where = f"WHERE {MARKER}{_and(_unindexable(split.own_filter))}"
    if write is not found.root:
        rest = shape.of(source.edited([((clauses.sources, end), where)]))
        guards.require_no_self_read(
            analysis.rewritten(rest, rest.scope.relation).once.causes, analysis.options
        )
    where += _and(_unindexable([*unchanged, *split.mixed_filter, *rechecked]))
    return listing.with_staged_rows(found, rows, [((clauses.sources, end), where)])


def _has_changed(analysis: Analysis, split: Split, unchanged: list[str], rechecked: list[str]) -> str:
    """The end of a query for rows that were passed over, although nothing in the row itself rules them out."""
    facts = analysis.facts
    is_steady = not any(facts.calls(term, "volatile") for term in facts.shape.filter)
    changed = f"NOT ({' AND '.join(unchanged)})"
    # A row can also have changed and changed back. Unless a trigger or policy may keep it, it should have been written.
    if is_steady and not analysis.side_effects and "row-security" not in analysis.options.allow:
        changed = f"({changed} OR true{_and(split.mixed_filter)})"
    return _and([changed, *(split.own_filter if is_steady else ()), *rechecked])


def _cautions(analysis: Analysis, key: Index | None) -> list[str]:
    facts = analysis.facts
    found = list(warnings.about_limits(facts))
    if key is None:
        found.append(
            f"{facts.table.label} has no key that this statement can use, so the operation fails if the application "
            "changes one of its rows first, or if the table is rewritten"
        )
    elif (
        analysis.options.key
        and [keys.column_named(facts.table, n) for n in analysis.options.key] != key.names
    ):
        found.append(
            f"--key is not used, because staged rows are found by the unique key ({', '.join(key.names)})"
        )
    return found
