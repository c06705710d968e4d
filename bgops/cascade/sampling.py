"""The dry run of a cascade: from the leaves upward, real batches on a few rows of each table."""

from collections.abc import Callable, Collection

from bgops.batches.trials import CHILDREN_FIRST, Trials
from bgops.cascade import outline
from bgops.cascade.batch import CascadeBatches
from bgops.cascade.graph import BLOCK, DELETE, ROOT
from bgops.cascade.listing import Listing
from bgops.cascade.paths import Paths
from bgops.db.errors import ErrorKind, classify
from bgops.db.keys import Range
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.dry_run import estimates
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings, Problem
from bgops.errors import DatabaseError
from bgops.staging.sampling import SampledRows

_ROWS_TRIED, _ROWS_SHOWN = 1000, 100


class SampledRoots:
    """Each batch is rolled back, so no root is ever partly deleted."""

    def note_progress(
        self, session: Session, *, partly: Collection[str], deleted: Collection[str]
    ) -> None: ...

    def partly_deleted(self, session: Session, roots: Collection[str]) -> Callable[[], set[str]]:
        return set

    def stage_again(self, session: Session, roots: Collection[str]) -> None:
        raise DatabaseError("more lies under these rows than one batch may write", CHILDREN_FIRST)


def try_out(bench: Bench, step: CascadeBatches) -> Findings:
    graph, roots = step.graph, step.rows.listing.fill()
    listing, findings = Listing(graph, roots), Findings(table_rows=bench.extent(step.rows.table)["rows"])
    blocked = bench.ask(blockers, 0.2) if (blockers := listing.blockers()) else []
    findings.errors += [Problem(bench.table.label, (), "23503", row["reason"]) for row in blocked or ()]
    if blocked is None:
        findings.unknown.append("whether a row would block it is unknown, as looking takes too long")

    step.sampled_roots = SampledRoots()
    tried = {
        table: _try_table(bench, step, listing, table, findings)
        for group in reversed(graph.groups)
        for table in group
    }
    findings.samples.reverse()
    with bench.rolled_back({"statement_timeout": 0}):
        branches = outline.of(bench.connection, graph, roots, bench.share_of_time(0.4))
    branches = [branch for branch in branches if branch.action != BLOCK]
    if not all(branch.is_counted for branch in branches if branch.rows is not None):
        findings.unknown.append("counting all its rows takes too long, so the planner's guess stands in")
    total = sum(branch.rows or 0 for branch in branches)
    findings.rows_changed, findings.tables = branches[0].rows, branches
    every = [trial for trials, _ in tried.values() for trial in trials.trials if trial.written]
    if total and not every:
        findings.unknown.append("no batch succeeded, so nothing could be measured")
        return findings

    # The largest table decides, so the batches that wrote it are most like the real ones.
    largest = max(branches, key=lambda branch: branch.rows or 0).table
    typical = [trial for trial in every if largest in trial.written] or every
    for_a_row = sum(trial.seconds for trial in typical) / max(sum(trial.rows_written for trial in typical), 1)
    findings.seconds = estimates.seconds(for_a_row * total, 0, total, total, bench.pacing)
    updated = {b.table: b.rows or 0 for b in branches if b.action != DELETE and b.table in step.tables}
    trials, step.sample = next((tried[n] for n in tried if graph.tables[n].label == largest), tried[ROOT])
    trials.add_sizes(typical, trials.repeat(), total, updated)
    return findings


def _try_table(
    bench: Bench, step: CascadeBatches, listing: Listing, table: int, findings: Findings
) -> tuple[Trials, SampledRows]:
    trials, earlier = Trials(bench, step, findings), len(findings.samples)
    found = bench.has_time and bench.ask(
        f"SELECT ARRAY({listing.ids_of(table)} LIMIT {_ROWS_TRIED}) AS ids", 0.15
    )
    ids = found[0]["ids"] if found else []
    step.sample = sample = SampledRows(_as_staged(bench, step, table, ids))
    if sample.sample and not findings.errors:
        trials.try_start_of(Range(("0",), (str(len(sample.sample)),)))
    if saved := step.saves and step.saves[table]:
        # The rows below this table were shown with their own table.
        shown = [
            [change for change in batch if change.table == saved.label or change.after]
            for batch in findings.samples[earlier:]
        ]
        if ids and not any(shown):
            source = step.graph.tables[table]
            cells = ", ".join(saved.text(f"c.{identifier(column.name)}", column) for column in saved.columns)
            where = source.among("c", ids[:_ROWS_SHOWN])
            rows = bench.ask(f"SELECT ARRAY[{cells}] AS cells FROM {source.source} c WHERE {where}", 0.1)
            shown = [[saved.change(row["cells"]) for row in rows or ()]]
        findings.samples[earlier:] = shown
    return trials, sample


def _as_staged(bench: Bench, step: CascadeBatches, table: int, ids: list[str]) -> list[list[str]]:
    try:
        with bench.rolled_back():
            return as_staged(bench.connection, step, table, ids)
    except DatabaseError as error:
        if classify(error) not in (ErrorKind.LOCKED, ErrorKind.DEADLINE):
            raise
        return []


def as_staged(session: Session, step: CascadeBatches, table: int, ids: list[str]) -> list[list[str]]:
    """The rows as staging would store them. Finding their roots from below is quicker than the whole listing."""
    if not ids:
        return []
    paths = Paths(session, step.graph, ())
    paths.climb({table: ids})
    roots = {row["id"]: row["root"] for row in step.matching_roots(session, paths.climbed[ROOT]).rows}
    under = paths.under(roots)
    return [[str(table), row, roots[under[table, row]], "1", ""] for row in ids if (table, row) in under]
