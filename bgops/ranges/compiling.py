"""Compiles a statement for the method `range`, in the form that keeps each batch's cost closest to its own rows."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from bgops.analysis import costs, keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Index, indexes
from bgops.db.errors import as_refusal
from bgops.db.keys import Range
from bgops.db.template import Template
from bgops.ranges.statement import RangeStatement, with_range
from bgops.ranges.step import RangeStep
from bgops.statement import ordering, rewriting, shape, tree, warnings
from bgops.statement.source import Edit
from bgops.steps.capture import Write
from bgops.steps.key_walk import KeyWalker

# The size of batch whose plan is judged. Plans tend toward whole scans as batches grow.
_JUDGED_SIZE = 10_000
_TYPICAL_SIZE = 5000
# Reading this many rows in every batch goes unnoticed, and reading the second many misses the deadline.
_HARMLESS, _TOO_MANY = 5000, 1_000_000
# Steering makes the planner underestimate, so it may scan a table once for each row. That must be a tiny table.
_TINY = 300


@dataclass(frozen=True)
class Ranged:
    compiled: Compiled
    walker: KeyWalker
    span: Range | None
    rows: int
    fixed_reads: Counter[str]


def is_linear(fixed_reads: Counter[str], rows: int, batch_size: int | None) -> bool:
    """Whether all batches together read no more than a few times what the plain statement does."""
    fixed, batches = fixed_reads.total(), math.ceil(rows / (batch_size or _TYPICAL_SIZE))
    return fixed <= _HARMLESS or (fixed < _TOO_MANY and fixed * batches <= 2 * (rows + fixed) + 100_000)


def compile_range(analysis: Analysis, key: Index) -> Ranged:
    facts, walker = analysis.facts, keys.key_walker(analysis, key)
    plain = rewriting.keep_on_key_index(facts, other_indexed_columns(analysis, key))
    present = " AND ".join(f"{column.reference(walker.qualifier)} IS NOT NULL" for column in walker.columns)

    def probe(sql: Template) -> str:
        return with_range(sql, walker.columns[0], present, None)

    batch = analysis.write(*analysis.runnable(plain), probe)
    span, rows = extent(analysis, walker)
    reads: Counter[str] = Counter()
    # Even with no rows to judge a plan by, the range is carried, as an earlier operation may yet fill the table.
    edits = [*plain, *_carrying(analysis, walker)]
    if span and _joined_tables(analysis):
        with as_refusal():
            edits, reads = _cheapest(analysis, walker, span, edits, carries=edits != plain)
    text, returns_count = analysis.runnable(edits)
    if edits != plain:
        batch = analysis.write(text, returns_count, probe)
    step = RangeStatement(
        text=analysis.text,
        walker=walker,
        batch=batch,
        matching=analysis.matching,
        recheck=analysis.recheck,
        side_effects=analysis.side_effects,
        is_ordered=bool(ordering.sorted_queries(facts, analysis.flow)),
    )
    shown = replace(step, batch=Write(shape.template(text)))
    compiled = analysis.compiled(
        step,
        warnings=[*analysis.warnings, *warnings.about_reading(facts, key)],
        unindexed=unindexed_joins(analysis) if reads.total() > _TINY else {},
        **for_plan(analysis, shown, span, rows),
    )
    return Ranged(compiled, walker, span, rows, reads)


def extent(analysis: Analysis, walker: KeyWalker) -> tuple[Range | None, int]:
    """The range to walk, and about how many rows it has."""
    with as_refusal():
        span = walker.bounds(analysis.session)
        return span, walker.estimate(analysis.session, span, analysis.family) if span else 0


def for_plan(analysis: Analysis, step: RangeStep, span: Range | None, rows: int) -> dict[str, Any]:
    """The fields of `Compiled` that every step over ranges has."""
    walker = step.walker

    def first_batch(size: int) -> list[str]:
        if span is None:
            return []
        conditions, first = walker.example(analysis.session, span, size)
        return [step.sql(condition, first) for condition in conditions]

    return {
        "rows": rows,
        "key": walker.names,
        "index": walker.index,
        "span": span,
        "narrowed_by": walker.bounding,
        "matching": analysis.matching and analysis.matching.fill(),
        "first_batch": first_batch,
    }


def other_indexed_columns(analysis: Analysis, key: Index | None) -> set[str]:
    """Conditions on the key and on partition keys must stay visible to the planner."""
    found = analysis.session.value("catalog.indexed_columns", tables=analysis.family)
    return set(found) - set(key.names if key else ()) - {row["name"] for row in analysis.partition_columns}


def unindexed_joins(analysis: Analysis) -> dict[str, list[str]]:
    facts = analysis.facts
    found: dict[str, list[str]] = defaultdict(list)
    for joined in dict.fromkeys(rewriting.join_columns(facts)):
        table = facts.tables[joined.item]
        leading = {index.names[0] for index in indexes(analysis.session, table, only=True)}
        if joined.item is not facts.walked and joined.column not in (*leading, *found[table.name]):
            found[table.name].append(joined.column)
    return found


def _joined_tables(analysis: Analysis) -> list[int]:
    """What it reads besides the walked table, views and partitions included."""
    facts = analysis.facts
    read = [each for each in facts.tables if each is not facts.walked and tree.is_read(each)]
    return sorted(frozenset().union(*(facts.reach[each] for each in read)))


def _carrying(analysis: Analysis, walker: KeyWalker) -> list[Edit]:
    facts, first, others = analysis.facts, walker.columns[0], _joined_tables(analysis)
    if len(walker.columns) > 1 or not others:
        return []
    alike = analysis.session.rows(
        "catalog.columns_alike", table=facts.table.oid, name=first.name, others=others
    )
    return rewriting.carry_range(facts, first, [(row["table"], row["name"]) for row in alike])


def _cheapest(
    analysis: Analysis, walker: KeyWalker, span: Range, edits: list[Edit], *, carries: bool
) -> tuple[list[Edit], Counter[str]]:
    """Chooses between these edits, and the same with the planner steered to look up each joined row."""
    session, facts, first = analysis.session, analysis.facts, walker.columns[0]
    conditions, example = walker.example(session, span, _JUDGED_SIZE)

    def judged(chosen: list[Edit]) -> tuple[list[Edit], Counter[str]]:
        sql, name = shape.template(analysis.runnable(chosen)[0]), tree.visible_name(facts.walked)
        texts = [with_range(sql, first, condition, example) for condition in conditions]
        return chosen, max(
            (costs.fixed_reads(session, text, name, _JUDGED_SIZE) for text in texts), key=Counter.total
        )

    unsteered = judged(edits)
    if carries and unsteered[1].total() <= _HARMLESS:
        return unsteered
    steered = judged([*edits, *rewriting.steer_to_lookups(facts, first.reference(walker.qualifier))])
    is_large = session.value("catalog.family_extent", tables=_joined_tables(analysis)) > _HARMLESS
    if steered[1].total() <= _TINY and is_large:
        return steered
    return steered if unsteered[1].total() > _HARMLESS >= steered[1].total() else unsteered
