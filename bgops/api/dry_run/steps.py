"""The dry run of one step that is no cascade."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bgops.api.dry_run import estimates, places
from bgops.api.dry_run.batches import Batches
from bgops.api.dry_run.bench import Bench, Trial
from bgops.api.dry_run.findings import Findings
from bgops.db.catalog import find_table
from bgops.db.keys import Range
from bgops.db.session import Row
from bgops.planning.plan import Plan
from bgops.work.protocol import Work, WorkContext
from bgops.work.staged import StagedWork


def try_step(bench: Bench, plan: Plan, showing: Work, context: WorkContext, sample: int) -> Findings:
    extent = bench.connection.one("catalog.family_extent", tables=plan.step.family)
    findings, pages = (
        Findings(table_rows=extent["rows"]),
        extent["bytes"] // 8192 // max(len(plan.step.family) - 1, 1),
    )
    where = (places.along_key if plan.listing is None else places.among_staged)(bench, plan, pages)
    if where is None:
        findings.rows_changed = plan.rows
        findings.unknown.append(
            "listing its rows takes longer than a dry run may, so no batch was tried, and the count is the "
            "planner's guess"
        )
        return findings
    plain = plan.compiled.without_saving or plan.step.work
    showing, plain = (_opened(work, replace(context, walker=where.walker)) for work in (showing, plain))
    batches = Batches(bench, plan, where.walker, showing, findings)
    for span in where.spans:
        batches.try_start_of(span)
    spread = [trial for trial, _ in batches.trials]
    seen, changed = sum(trial.examined for trial in spread), float(sum(trial.changed for trial in spread))
    is_whole = batches.has_seen_all and (plan.listing is None or seen == where.rows)
    rows = seen if is_whole else max(where.rows, seen)
    findings.table_rows = (
        rows
        if is_whole and plan.listing is None and not where.walker.bounding
        else max(findings.table_rows, rows)
    )
    if not is_whole:
        changed *= rows / max(seen, 1)
        if plan.listing is None and plan.compiled.filter and not batches.is_stopped:
            changed = _look_for_matches(bench, plan, batches, findings, changed, sample)
    trials = [trial for trial, _ in batches.trials]
    if where.spans and not trials:
        findings.unknown.append("no batch succeeded, so nothing could be measured")
        return findings
    if changed and not findings.sample(1) and sample:
        findings.unknown.append("the rows that it writes cannot be shown for this kind of work")
    # Running a batch twice would also repeat what its triggers or its handler do outside the database.
    can_repeat = trials and not plain.side_effects and not plain.requires
    repeat = (
        batches.repeat(max(batches.trials, key=lambda each: each[0].changed)[1], plain)
        if can_repeat
        else None
    )
    findings.rows_changed = changed
    working = estimates.working_seconds(spread, repeat, rows, changed)
    findings.seconds = estimates.seconds(working, where.listing_seconds, rows, changed, bench.pacing)
    scale = changed / max(sum(trial.changed for trial in trials), 1)
    new_rows: Counter[str] = Counter()
    for trial in trials:
        new_rows.update(
            {
                label: round(scale * (inserted + updated))
                for label, (inserted, updated, _) in trial.written.items()
            }
        )
    written = scale * sum(trial.rows_written for trial in trials) or changed
    add_sizes(bench, plain, findings, trials, repeat, written, new_rows)
    showing.close()
    return findings


def add_sizes(
    bench: Bench,
    work: Work,
    findings: Findings,
    trials: Sequence[Trial],
    repeat: Trial | None,
    written: float,
    new_rows: Mapping[str, float],
) -> None:
    extents: dict[str, Row] = {}
    with bench.rolled_back():
        for label, name in work.tables.items():
            family = bench.connection.value(
                "catalog.reach", table=find_table(bench.connection, name).oid, only=False
            )
            extents[label] = bench.connection.one("catalog.family_extent", tables=family)
    findings.wal_bytes = estimates.wal_bytes(
        trials, repeat, written, sum(each["total_bytes"] for each in extents.values())
    )
    findings.growth_bytes = estimates.growth_bytes(new_rows, extents, findings.wal_bytes)
    if findings.wal_bytes is None:
        findings.unknown.append(
            "the WAL is unknown, because no row was written or the server does not tell its position"
        )


def _opened(work: Work, context: WorkContext) -> Work:
    """Nothing is staged again in a dry run, so no row is noted for that."""
    work = replace(work, unwritten=None, fresh_batch=None) if isinstance(work, StagedWork) else replace(work)
    work.saver.only_shows = True
    work.open(context)
    return work


def _look_for_matches(
    bench: Bench, plan: Plan, batches: Batches, findings: Findings, guess: float, sample: int
) -> float:
    """Counts the matches if that is quick, and tries some of them if the batches so far have met too few."""
    assert plan.compiled.filter
    tried = {tuple(change.key) for change in findings.sample(sample)}
    if len(tried) < sample:
        for key in places.matching_keys(bench, plan.step.walker, plan.compiled.filter, sample) or ():
            if key not in tried and key not in {tuple(error.key) for error in findings.errors}:
                batches.try_start_of(Range(key, key, includes_low=True))
    counted = bench.ask(f"SELECT count(*) FROM ({'true'.join(plan.compiled.filter)}) AS matching", 0.3)
    if counted is not None:
        # A handler, or a trigger, may change only some of the rows that match.
        return min(guess, counted[0]["count"]) if guess and plan.step.work.requires else counted[0]["count"]
    if not guess:
        findings.unknown.append(
            "too few rows match to estimate their number, and counting them takes too long"
        )
    return guess or sum(trial.changed for trial, _ in batches.trials)
