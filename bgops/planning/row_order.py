"""Statements whose rows depend on each other through a constraint, which PostgreSQL checks only at their end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.cascade.graph import Link
from bgops.db.catalog import ask
from bgops.db.quoting import identifier
from bgops.planning import methods
from bgops.staging import listing
from bgops.staging.ordering import put_in_order
from bgops.staging.statement import StagedStatement
from bgops.statement import shape, spans
from bgops.statement.shape import MARKER


def _staged(analysis: Analysis, compiled: Compiled, reason: str) -> Compiled:
    options = analysis.options
    if compiled.step.method != "range" or options.method != "auto" or analysis.facts.shape.has_placeholder:
        return compiled
    return replace(
        methods.compile_marked(replace(analysis, options=replace(options, method="list"))), reason=reason
    )


def for_deletes(analysis: Analysis, compiled: Compiled, links: Sequence[Link]) -> Compiled:
    """A row cannot be deleted before one that refers to it, unless both go in one statement."""
    if not links or keys.identifying_key(analysis) is None:
        return compiled
    reason = f"its rows can refer to each other through {links[0].name}, so children go first"
    compiled = _staged(analysis, compiled, reason)
    if isinstance(step := compiled.step, StagedStatement):
        rows = step.rows
        used = dict.fromkeys(
            ["tableoid", *(name for link in links for name in (*link.columns, *link.referenced))]
        )
        listed = (
            f"SELECT bgops_staged.*, {', '.join(f'{rows.qualifier}.{identifier(name)}' for name in used)}, "
            f"row_number() OVER (ORDER BY {rows.qualifier}.ctid) AS bgops_row "
            f"FROM {MARKER} AS bgops_staged JOIN {rows.source} ON {rows.match}"
        )
        put_in_order(step, listed, [link.join for link in links])
    return compiled


def for_shifts(analysis: Analysis, compiled: Compiled) -> Compiled:
    """Under a deferrable unique key, a row can take another's value. That one must then have moved first."""
    facts = analysis.facts
    is_update = facts.shape.scope.tag == "UpdateStmt" and facts.shape.scope.relation is facts.walked
    shifted = list(_shifted_keys(analysis)) if is_update else []
    if not shifted or (key := keys.identifying_key(analysis)) is None:
        return compiled
    outputs = [(each.expression, each.column.name) for each in listing.identity(analysis, key)[0]]
    identifying, conditions = ", ".join(name for _, name in outputs), []
    for n, (_, columns) in enumerate(shifted):
        for place, (old, new) in enumerate(columns):
            outputs += [(old, f"bgops_old{n}_{place}"), (new, f"bgops_new{n}_{place}")]
        conditions.append(
            " AND ".join(f"p.bgops_new{n}_{i} = c.bgops_old{n}_{i}" for i in range(len(columns)))
        )
    values = shape.unmarked(listing.of_target(analysis, outputs, list(analysis.terms.values()))[0])
    if not ask(analysis.session, f"EXPLAIN {values}", 5.0):
        return compiled
    reason = (
        f"its rows can take each other's values under {shifted[0][0]}, so they are changed in a fitting order"
    )
    compiled = _staged(analysis, compiled, reason)
    if isinstance(step := compiled.step, StagedStatement):
        listed = (
            f"SELECT *, row_number() OVER () AS bgops_row FROM {MARKER} AS bgops_staged "
            f"LEFT JOIN ({values}) AS bgops_shift USING ({identifying})"
        )
        put_in_order(step, listed, [f"{each} AND p.bgops_row <> c.bgops_row" for each in conditions])
    return compiled


def _shifted_keys(analysis: Analysis) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each deferrable key that gets a value which depends on the row, with SQL for its columns' old and new values."""
    facts, session = analysis.facts, analysis.session
    indexes = [
        each
        for each in session.rows("catalog.exclusive_indexes", table=facts.table.oid)
        if each["is_deferrable"]
    ]
    if not indexes:
        return
    types = {row["name"]: row["type"] for row in session.rows("undo.columns", table=facts.table.oid)}
    source, targets = facts.shape.source, {each.name: each for each in facts.shape.scope.targetList}
    for index in indexes:
        assigned = [targets[name] for name in index["columns"] if name in targets]
        if set(index["operators"]) != {"="} or not any(any(each.find("ColumnRef")) for each in assigned):
            continue
        if any(
            facts.calls(each, "volatile") or each.indirection or each.val.tag == "MultiAssignRef"
            for each in assigned
        ):
            continue
        old = {name: f"{analysis.qualifier}.{identifier(name)}" for name in index["columns"]}
        new = {
            each.name: source.text(*spans.of_assigned_value(source, facts.shape.scope, each))
            for each in assigned
        }
        yield (
            index["name"],
            [(value, f"CAST(({new.get(name, value)}) AS {types[name]})") for name, value in old.items()],
        )
