"""The dry run of a step over ranges: a batch at each of a few places along its key."""

from itertools import pairwise

from bgops.batches.protocol import Batches
from bgops.batches.trials import Trials
from bgops.db.keys import Key, Range
from bgops.db.template import Template
from bgops.db.values import EXACT_TEXT, as_texts
from bgops.dry_run.bench import PLACES, SAMPLED_PAGES, Bench
from bgops.dry_run.findings import Findings
from bgops.steps.key_walk import KeyWalker


def try_out(bench: Bench, step: Batches, walker: KeyWalker, matching: Template | None) -> Findings:
    extent = bench.extent(walker.table)
    findings = Findings(table_rows=extent["rows"])
    trials = Trials(bench, step, findings)
    with bench.rolled_back():
        whole = walker.bounds(bench.connection)
        estimate = walker.estimate(bench.connection, whole, extent["family"]) if whole else 0
    for span in _places(bench, walker, whole, extent["pages"]) if whole else ():
        trials.try_start_of(span)

    spread = trials.trials
    seen, changed = sum(trial.examined for trial in spread), float(sum(trial.changed for trial in spread))
    rows = seen if trials.has_seen_all else max(estimate, seen, 1)
    findings.table_rows = (
        rows if trials.has_seen_all and not walker.bounding else max(findings.table_rows, rows)
    )
    if not trials.has_seen_all:
        changed *= rows / max(seen, 1)
        if matching and not trials.is_stopped:
            _try_matches(bench, walker, matching, trials, findings)
            changed = _count_matches(bench, step, matching, trials, findings, changed)
    trials.conclude(spread, rows, changed)
    return findings


def _places(bench: Bench, walker: KeyWalker, whole: Range, pages: int) -> list[Range]:
    """Ranges in order, with no overlap, each of which has about an equal share of the rows."""
    with bench.rolled_back():
        inside = " OR ".join(walker.conditions(bench.connection, whole))
    percent = min(100 * SAMPLED_PAGES / max(pages, 1), 100)
    found = bench.ask(
        f"SELECT DISTINCT ON (part) key FROM (SELECT ntile({PLACES}) OVER keys AS part, "
        f"row_number() OVER keys AS place, {_key_text(walker, walker.qualifier)} AS key "
        f"FROM {walker.source} TABLESAMPLE SYSTEM ({percent:.10f}) WHERE {inside} "
        f"WINDOW keys AS (ORDER BY {walker.order()})) AS sampled WHERE part > 1 ORDER BY part, place",
        0.1,
        EXACT_TEXT,
    )
    cuts = list(dict.fromkeys([*(tuple(row["key"]) for row in found or ()), whole.high]))
    return [Range(whole.low, cuts[0], includes_low=True), *(Range(low, high) for low, high in pairwise(cuts))]


def _try_matches(
    bench: Bench, walker: KeyWalker, matching: Template, trials: Trials, findings: Findings
) -> None:
    """Tries some rows that match, if the batches so far have met too few."""
    tried = {tuple(change.key) for change in findings.sample(bench.sample)}
    if len(tried) >= bench.sample:
        return
    same = " AND ".join(
        f"{column.reference(walker.qualifier)} {column.operators[2]} {column.reference('bgops_outer')}"
        for column in walker.columns
    )
    found = bench.ask(
        f"SELECT {_key_text(walker, 'bgops_outer')} AS key FROM {walker.table} AS bgops_outer "
        f"WHERE EXISTS ({matching.fill(same)}) LIMIT {bench.sample}",
        0.3,
    )
    keys: list[Key] = list(dict.fromkeys(tuple(row["key"]) for row in found or ()))
    for key in keys:
        if key not in tried and key not in {tuple(error.key) for error in findings.errors}:
            trials.try_start_of(Range(key, key, includes_low=True))


def _count_matches(
    bench: Bench, step: Batches, matching: Template, trials: Trials, findings: Findings, guess: float
) -> float:
    if (counted := bench.ask(f"SELECT count(*) FROM ({matching.fill()}) AS matching", 0.3)) is not None:
        # A handler may change only some of the rows that match.
        return min(guess, counted[0]["count"]) if guess and step.requires else counted[0]["count"]
    if not guess:
        findings.unknown.append(
            "too few rows match to estimate their number, and counting them takes too long"
        )
    return guess or sum(trial.changed for trial in trials.trials)


def _key_text(walker: KeyWalker, qualifier: str) -> str:
    return as_texts(column.reference(qualifier) for column in walker.columns)
