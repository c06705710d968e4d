"""Chooses where in a table, or in the rows that would be staged, a dry run's batches go."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise

from bgops.api.dry_run.bench import Bench
from bgops.db import queries
from bgops.db.keys import Key, Range
from bgops.db.quoting import literal, set_local
from bgops.db.session import Session
from bgops.db.settings import EXACT_TEXT
from bgops.planning.plan import Plan
from bgops.walkers.protocol import Walker
from bgops.walkers.staged import StagedColumn, StagedWalker, numbers
from bgops.work.protocol import Recheck

PLACES = 6
_SAMPLED_PAGES = 200
_LISTING_SHARE = 0.55
_STAGED_IN_EACH = 3000


@dataclass(frozen=True)
class Places:
    walker: Walker
    spans: Sequence[Range]  # in order, with no overlap, each standing for an equal share of the rows
    rows: float  # that the whole operation would examine
    listing_seconds: float = 0.0


def along_key(bench: Bench, plan: Plan, pages: int) -> Places:
    walker, span = plan.step.walker, plan.span
    if span is None:
        return Places(walker, [], 0)
    with bench.rolled_back():
        inside = " OR ".join(walker.conditions(bench.connection, span))
    percent = min(100 * _SAMPLED_PAGES / max(pages, 1), 100)
    found = bench.ask(
        f"SELECT DISTINCT ON (part) key FROM (SELECT ntile({PLACES}) OVER keys AS part, row_number() OVER "
        "keys AS place, "
        f"{_key_text(walker, walker.qualifier)} AS key FROM {walker.source} TABLESAMPLE SYSTEM ({percent:.10f}) "
        f"WHERE {inside} WINDOW keys AS (ORDER BY {walker.order()})) AS sampled WHERE part > 1 ORDER BY part, place",
        0.1,
        EXACT_TEXT,
    )
    cuts = list(dict.fromkeys([*(tuple(row["key"]) for row in found or ()), span.high]))
    spans = [Range(span.low, cuts[0], includes_low=True), *(Range(low, high) for low, high in pairwise(cuts))]
    return Places(walker, spans, plan.rows)


def matching_keys(bench: Bench, walker: Walker, matching: Recheck, most: int) -> list[Key] | None:
    same = " AND ".join(
        f"{column.reference(walker.qualifier)} {column.operators[2]} {column.reference('bgops_outer')}"
        for column in walker.columns
    )
    found = bench.ask(
        f"SELECT {_key_text(walker, 'bgops_outer')} AS key FROM {walker.table} AS bgops_outer "
        f"WHERE EXISTS ({f'({same})'.join(matching)}) LIMIT {most}",
        0.3,
    )
    return None if found is None else list(dict.fromkeys(tuple(row["key"]) for row in found))


def _key_text(walker: Walker, qualifier: str) -> str:
    texts = (f'concat({column.reference(qualifier)}) COLLATE "C"' for column in walker.columns)
    return f"ARRAY[{', '.join(texts)}]"


@dataclass(kw_only=True)
class _SampleWalker(StagedWalker):
    """Its staged rows are in memory, as a dry run stores nothing."""

    sample: Sequence[Sequence[str | None]] = field(default_factory=list)

    def conditions(self, session: Session, span: Range) -> list[str]:
        first, last = numbers(span)
        for place, values in enumerate(zip(*self.sample[first - 1 : last], strict=True)):
            array = (
                f"ARRAY(SELECT json_array_elements_text({literal(json.dumps(values, ensure_ascii=False))}))"
            )
            session.run(f"SELECT set_config('bgops.staged{place}', {array}::text, true) = ''")
        return [self.probe_condition()]

    def name_of(self, session: Session, key: Key) -> Key:
        row = self.sample[int(key[0]) - 1]
        return tuple(str(row[place]) for place in self.named_by) or key


@dataclass(frozen=True)
class _Listed:
    rows: float
    sample: Sequence[Sequence[str | None]]
    seconds: float


def among_staged(bench: Bench, plan: Plan, pages: int) -> Places | None:
    """Runs the listing whole if that is quick, and otherwise on a few parts of the table."""
    walker = plan.step.walker
    assert isinstance(walker, StagedWalker)
    staged = [column for place, column in enumerate(walker.staged) if place != walker.cycle_place]
    time_limit = bench.share_of_time(_LISTING_SHARE)
    listed = _list(bench, walker, staged, str(plan.listing), _LISTING_SHARE) or _list_in_part(
        bench, walker, staged, plan, pages, time_limit
    )
    if listed is None:
        return None
    own = {each.name: getattr(walker, each.name) for each in fields(walker) if each.init}
    in_memory = replace(_SampleWalker(**own), staged=staged, cycle_place=None, sample=listed.sample)
    cuts = sorted({len(listed.sample) * n // PLACES for n in range(PLACES + 1)})
    spans = [Range((str(low),), (str(high),)) for low, high in pairwise(cuts)]
    return Places(in_memory, spans, listed.rows, listed.seconds)


def _list_in_part(
    bench: Bench,
    walker: StagedWalker,
    staged: Sequence[StagedColumn],
    plan: Plan,
    pages: int,
    time_limit: float,
) -> _Listed | None:
    """`time_limit` is how long the whole listing ran without ending."""
    if walker.inserts or walker.cycle_place is not None:
        first = f"SELECT * FROM ({plan.listing}) AS whole LIMIT {PLACES * _STAGED_IN_EACH}"
        found = _list(bench, walker, staged, first, 0.25)
        return found and _Listed(
            max(plan.rows, found.rows), found.sample, found.seconds * plan.rows / max(found.rows, 1)
        )
    width, ctid = min(_SAMPLED_PAGES, pages) // PLACES + 1, f"{walker.qualifier}.ctid"
    starts = (pages * n // PLACES for n in range(PLACES))
    parts = (
        f"({ctid} >= '({start},0)' AND {ctid} < '({start + width},0)')".join(walker.listing)
        for start in starts
    )
    query = f"({') UNION ALL ('.join(parts)})"
    if not (found := _list(bench, walker, staged, query, 0.25)) or not found.rows:
        return None
    # Each part may have read all of a joined table, so the time does not grow with the number of pages.
    whole, part = (bench.cost(each, walker.planner_settings) for each in (str(plan.listing), query))
    seconds = max(found.seconds * whole / max(part, 1), time_limit)
    return _Listed(found.rows * pages / (PLACES * width), found.sample, seconds)


def _list(
    bench: Bench, walker: StagedWalker, staged: Sequence[StagedColumn], query: str, share: float
) -> _Listed | None:
    texts = ", ".join(
        f'CASE num_nulls({c.name}) WHEN 0 THEN concat({c.name}) END COLLATE "C"' for c in staged
    )
    raising = "" if "work_mem" in bench.settings else f"{queries.query('staged.raise_work_mem')}; "
    began = time.monotonic()
    found = bench.ask(
        f"{raising}WITH listed AS MATERIALIZED (SELECT *, row_number() OVER () AS bgops_place FROM "
        f"({query}) AS found), "
        f"counted AS MATERIALIZED (SELECT count(*) AS rows, greatest(count(*) / {PLACES}, 1) AS stride FROM listed), "
        f"exact AS MATERIALIZED ({set_local(EXACT_TEXT)} FROM counted) "
        f"SELECT rows, ARRAY(SELECT ARRAY[{texts}] FROM listed WHERE (bgops_place - 1) % stride < "
        f"{_STAGED_IN_EACH}) AS sample "
        "FROM counted WHERE EXISTS (TABLE exact)",
        share,
        walker.planner_settings,
    )
    return None if found is None else _Listed(found[0]["rows"], found[0]["sample"], time.monotonic() - began)
