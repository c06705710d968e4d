"""The dry run of a step with staged rows. It lists some of them into memory, as a dry run stores nothing."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from bgops.batches.trials import Trials
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Key, Range
from bgops.db.queries import query
from bgops.db.quoting import literal, set_local
from bgops.db.session import Session
from bgops.db.values import EXACT_TEXT, as_texts
from bgops.dry_run.bench import PLACES, SAMPLED_PAGES, Bench
from bgops.dry_run.findings import Findings
from bgops.errors import DatabaseError
from bgops.staging.rows import CYCLE, StagedRows
from bgops.staging.step import StagedStep
from bgops.staging.store import ChangedRow

_LISTING_SHARE = 0.55
_STAGED_IN_EACH = 3000


@dataclass(frozen=True)
class SampledRows:
    """A `Store` in memory."""

    sample: Sequence[Sequence[str]]
    rounds: int = 1

    def load(
        self, session: Session, first: int, last: int, *, distinct: Sequence[int], after: str
    ) -> Callable[[], dict[int, str]]:
        found = {}
        for place, values in enumerate(zip(*self.sample[first - 1 : last], strict=True)):
            array = (
                f"ARRAY(SELECT json_array_elements_text({literal(json.dumps(values, ensure_ascii=False))}))"
            )
            loading = f"SELECT set_config('bgops.staged{place}', {array}::text, true) AS items"
            found[place] = session.run(loading).rows[0]["items"]
        return lambda: {place: found[place] for place in distinct}

    def values(self, session: Session, numbers: Sequence[int], places: Sequence[int]) -> list[Key]:
        return [tuple(self.sample[number - 1][place] for place in places) for number in numbers]

    def texts(self, session: Session, first: int, last: int, place: int) -> list[str]:
        return [row[place] for row in self.sample[first - 1 : last]]

    def add_changed(self, session: Session, rows: Sequence[ChangedRow], *, is_due: bool) -> None:
        """Nothing is staged again in a dry run."""


@dataclass(frozen=True)
class _Listed:
    rows: float  # that the whole step would stage
    sample: Sequence[Sequence[str]]
    seconds: float


def try_out(bench: Bench, step: StagedStep) -> Findings:
    rows, extent = step.rows, bench.extent(step.rows.table)
    findings = Findings(table_rows=extent["rows"])
    trials = Trials(bench, step, findings)
    time_limit = bench.share_of_time(_LISTING_SHARE)
    try:
        listed = _list(bench, rows, rows.listing.fill(), _LISTING_SHARE)
        listed = listed or _list_in_part(bench, rows, extent["pages"], time_limit)
    except DatabaseError as error:
        if classify(error) is not ErrorKind.BAD_ROW or not (
            page := _failing_page(bench, rows, extent["pages"])
        ):
            raise
        # As in a real run, the batches narrow the error down to its row.
        step.sample = SampledRows(page.sample)
        trials.try_start_of(Range(("0",), (str(len(page.sample)),)))
        if not findings.errors:
            raise
        findings.unknown.append("a row makes its filter fail, so nothing could be measured")
        return findings
    if listed is None:
        findings.rows_changed = rows.estimated_rows
        findings.unknown.append(
            "listing its rows takes longer than a dry run may, so no batch was tried, and the count is the "
            "planner's guess"
        )
        return findings

    step.sample = SampledRows(listed.sample)
    cuts = sorted({len(listed.sample) * n // PLACES for n in range(PLACES + 1)})
    for low, high in pairwise(cuts):
        trials.try_start_of(Range((str(low),), (str(high),)))
    seen = sum(trial.examined for trial in trials.trials)
    total = max(listed.rows, seen)
    findings.table_rows = max(findings.table_rows, total)
    changed = sum(trial.changed for trial in trials.trials) * total / max(seen, 1)
    trials.conclude(trials.trials, total, changed, listed.seconds)
    return findings


def _on_pages(rows: StagedRows, start: int, end: int) -> str:
    return f"{rows.qualifier}.ctid >= '({start},0)' AND {rows.qualifier}.ctid < '({end},0)'"


def _failing_page(bench: Bench, rows: StagedRows, pages: int) -> _Listed | None:
    """Halves the table until it has the page on which the filter fails, and returns all the rows of that page."""
    if rows.unfiltered_listing is None:
        return None
    start, end = 0, pages + 1
    while end - start > 1:
        middle = (start + end) // 2
        try:
            bench.ask(
                f"SELECT count(*) FROM ({rows.listing.fill(_on_pages(rows, start, middle))}) AS found", 0.2
            )
            start = middle
        except DatabaseError as error:
            if classify(error) is not ErrorKind.BAD_ROW:
                raise
            end = middle
    found = _list(bench, rows, rows.unfiltered_listing.fill(_on_pages(rows, start, end)), 0.2)
    return found if found and found.sample else None


def _list_in_part(bench: Bench, rows: StagedRows, pages: int, time_limit: float) -> _Listed | None:
    """Lists a few parts of the table. `time_limit` is how long the whole listing ran without ending."""
    whole = rows.listing.fill()
    if rows.inserts or rows.ordering:
        found = _list(bench, rows, f"SELECT * FROM ({whole}) AS whole LIMIT {PLACES * _STAGED_IN_EACH}", 0.25)
        if found is None:
            return None
        seconds = found.seconds * rows.estimated_rows / max(found.rows, 1)
        return _Listed(max(rows.estimated_rows, found.rows), found.sample, seconds)
    width = min(SAMPLED_PAGES, pages) // PLACES + 1
    starts = (pages * n // PLACES for n in range(PLACES))
    parts = " UNION ALL ".join(
        f"({rows.listing.fill(_on_pages(rows, start, start + width))})" for start in starts
    )
    if not (found := _list(bench, rows, parts, 0.25)) or not found.rows:
        return None
    # Each part may have read all of a joined table, so the time does not grow with the number of pages.
    whole_cost, part_cost = (bench.cost(each, rows.planner_settings) for each in (whole, parts))
    seconds = max(found.seconds * whole_cost / max(part_cost, 1), time_limit)
    return _Listed(found.rows * pages / (PLACES * width), found.sample, seconds)


def _list(bench: Bench, rows: StagedRows, listing: str, share: float) -> _Listed | None:
    """A sample is not put in order, so none of its rows is in a cycle."""
    texts = as_texts("NULL::text" if column.name == CYCLE else column.name for column in rows.staged)
    raising = "" if "work_mem" in bench.settings else f"{query('staging.raise_work_mem')}; "
    began = time.monotonic()
    found = bench.ask(
        f"""{raising}
        WITH listed AS MATERIALIZED (SELECT *, row_number() OVER () AS bgops_place FROM ({listing}) AS found),
             counted AS MATERIALIZED (SELECT count(*) AS rows, greatest(count(*) / {PLACES}, 1) AS stride FROM listed),
             exact AS MATERIALIZED ({set_local(EXACT_TEXT)} FROM counted)
        SELECT rows, ARRAY(SELECT {texts} FROM listed WHERE (bgops_place - 1) % stride < {_STAGED_IN_EACH}) AS sample
        FROM counted WHERE EXISTS (TABLE exact)""",
        share,
        rows.planner_settings,
    )
    return None if found is None else _Listed(found[0]["rows"], found[0]["sample"], time.monotonic() - began)
