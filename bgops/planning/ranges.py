"""Compiles a statement for the method `range`, in the form that keeps each batch's cost closest to its own rows."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from bgops.db.catalog import Index, indexes
from bgops.db.errors import as_refusal
from bgops.db.keys import Range
from bgops.planning import costs, keys
from bgops.planning.analysis import Analysis
from bgops.planning.steps import Compiled
from bgops.statement import rewriting, shape, tree, warnings
from bgops.statement.source import Edit
from bgops.walkers.key_ranges import KeyWalker
from bgops.work.statement import StatementWork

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
    session, facts = analysis.session, analysis.facts
    walker = keys.key_walker(analysis, key)
    plain = rewriting.keep_on_key_index(facts, other_indexed_columns(analysis, key))
    work = _work(analysis, plain, [])
    present = " AND ".join(f"{column.reference(walker.qualifier)} IS NOT NULL" for column in walker.columns)
    analysis.require_runnable(work.sql(walker, present))
    reads: Counter[str] = Counter()
    with as_refusal():
        span = walker.bounds(session)
        rows = walker.estimate(session, span, analysis.family) if span else 0
        if span and _joined_tables(analysis):
            work, reads = _cheapest(analysis, walker, span, plain)
        elif carrying := _carrying(analysis, walker):
            # There are no rows to judge a plan by, but an earlier operation may yet fill the table.
            work = _work(analysis, plain, carrying)
    compiled = Compiled(
        analysis.step(walker, work, "range"),
        [*analysis.warnings, *warnings.about_reading(facts, analysis.flow, key)],
        analysis.matching and "true".join(analysis.matching),
        unindexed=unindexed_joins(analysis) if reads.total() > _TINY else {},
    )
    return Ranged(compiled, walker, span, rows, reads)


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


def _work(analysis: Analysis, edits: list[Edit], carrying: list[Edit]) -> StatementWork:
    text, returns_count = analysis.runnable(edits)
    return StatementWork(
        text=analysis.text,
        batch=shape.split(text),
        carrying=shape.template(analysis.runnable([*edits, *carrying])[0]) if carrying else None,
        returns_count=returns_count,
        side_effects=analysis.side_effects,
        recheck=analysis.recheck,
    )


def _carrying(analysis: Analysis, walker: KeyWalker) -> list[Edit]:
    facts, first, others = analysis.facts, walker.columns[0], _joined_tables(analysis)
    if len(walker.columns) > 1 or not others:
        return []
    alike = analysis.session.rows(
        "catalog.columns_alike", table=facts.table.oid, name=first.name, others=others
    )
    return rewriting.carry_range(facts, first, [(row["table"], row["name"]) for row in alike])


def _cheapest(
    analysis: Analysis, walker: KeyWalker, span: Range, plain: list[Edit]
) -> tuple[StatementWork, Counter[str]]:
    session, facts, first = analysis.session, analysis.facts, walker.columns[0]
    others, carrying = _joined_tables(analysis), _carrying(analysis, walker)
    conditions, example = walker.example(session, span, _JUDGED_SIZE)

    def judged(edits: list[Edit]) -> tuple[StatementWork, Counter[str]]:
        work, name = _work(analysis, edits, carrying), tree.visible_name(facts.walked)
        texts = [work.sql(walker, condition, example) for condition in conditions]
        return work, max(
            (costs.fixed_reads(session, text, name, _JUDGED_SIZE) for text in texts), key=Counter.total
        )

    unsteered = judged(plain)
    if carrying and unsteered[1].total() <= _HARMLESS:
        return unsteered
    steered = judged([*plain, *rewriting.steer_to_lookups(facts, first.reference(walker.qualifier))])
    is_large = session.value("catalog.family_extent", tables=others) > _HARMLESS
    if steered[1].total() <= _TINY and is_large:
        return steered
    return steered if unsteered[1].total() > _HARMLESS >= steered[1].total() else unsteered
