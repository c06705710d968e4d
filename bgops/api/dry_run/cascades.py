"""The dry run of a DELETE with `--cascade`: from the leaves upward, a few rows of each table with all under them."""

from collections import defaultdict
from dataclasses import replace

from bgops.api.dry_run import estimates, steps
from bgops.api.dry_run.bench import Bench, Trial
from bgops.api.dry_run.findings import Findings, Problem
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, with_hint
from bgops.db.quoting import identifier
from bgops.errors import DatabaseError
from bgops.planning.plan import Plan
from bgops.walkers.cascade import CascadeWalker
from bgops.walkers.graph import BLOCK, DELETE, Graph
from bgops.work.cascade import late, paths
from bgops.work.cascade.writing import Writer
from bgops.work.protocol import Work

_ROWS_TRIED, _MOST_IN_A_BATCH = 1000, 5000
_ROWS_SHOWN = 100
# A real batch also locks and checks the path from its rows to their root.
_PATH_FACTOR = 1.5


def try_cascade(bench: Bench, plan: Plan, work: Work) -> Findings:
    walker = plan.step.walker
    assert isinstance(walker, CascadeWalker)
    graph, findings = walker.graph, Findings()
    findings.table_rows = bench.connection.value("catalog.family_extent", tables=plan.step.family)
    blocked = bench.ask("true".join(walker.blockers), 0.2) if walker.blockers else []
    findings.errors += [Problem(plan.table.label, (), "23503", row["reason"]) for row in blocked or ()]
    if blocked is None:
        findings.unknown.append("whether a row would block it is unknown, as looking takes too long")
    work.saver.only_shows = True
    trials = [
        trial
        for group in reversed(graph.groups)
        for table in group
        if bench.has_time and (trial := _try_table(bench, plan, graph, work, table, findings))
    ]
    findings.samples.reverse()
    with bench.rolled_back({"statement_timeout": 0}):
        outline = [
            branch for branch in plan.compiled.outline(bench.share_of_time(0.4)) if branch.action != BLOCK
        ]
    if not all(branch.is_counted for branch in outline if branch.rows is not None):
        findings.unknown.append("counting all its rows takes too long, so the planner's guess stands in")
    total = sum(branch.rows or 0 for branch in outline)
    findings.rows_changed, findings.tables = outline[0].rows, outline
    if total and not trials:
        findings.unknown.append("no batch succeeded, so nothing could be measured")
        return findings
    # The largest table decides, and the batch that wrote most of its rows is most like the real ones.
    largest = max(outline, key=lambda branch: branch.rows or 0).table
    typical = [trial for trial in trials if largest in trial.written] or trials
    for_a_row = sum(trial.seconds for trial in typical) / max(sum(trial.rows_written for trial in typical), 1)
    findings.seconds = estimates.seconds(_PATH_FACTOR * for_a_row * total, 0, total, total, bench.pacing)
    updated = {b.table: b.rows or 0 for b in outline if b.action != DELETE and b.table in work.tables}
    repeat = None if work.side_effects or not typical else _repeat(bench, plan, graph, work, largest)
    steps.add_sizes(bench, work, findings, typical, repeat, total, updated)
    return findings


def _repeat(bench: Bench, plan: Plan, graph: Graph, work: Work, label: str) -> Trial | None:
    table = next(place for place, each in enumerate(graph.tables) if each.label == label)
    return _try_table(bench, plan, graph, work, table, Findings()) if graph.tables[table].is_deleted else None


def _try_table(
    bench: Bench, plan: Plan, graph: Graph, work: Work, table: int, findings: Findings
) -> Trial | None:
    found = bench.ask(f"SELECT ARRAY({plan.compiled.ids_of(table)} LIMIT {_ROWS_TRIED}) AS ids", 0.15)
    ids = shown = found[0]["ids"] if found else []
    while ids and bench.has_time:
        try:
            if trial := _delete(bench, graph, work, table, ids, findings):
                return trial
        except DatabaseError as error:
            if classify(error) is ErrorKind.TRANSIENT:
                raise
            if classify(error) not in (ErrorKind.DEADLINE, ErrorKind.LOCKED) and not findings.errors:
                findings.errors.append(
                    Problem(graph.tables[table].label, (), error.sqlstate, with_hint(error))
                )
        ids = ids[: len(ids) // 4]
    if shown and work.saves:
        _show_without_deleting(bench, graph, work, table, shown[:_ROWS_SHOWN], findings)
    return None


def _delete(
    bench: Bench, graph: Graph, work: Work, table: int, ids: list[str], findings: Findings
) -> Trial | None:
    """Returns None if more lies under these rows than one batch may write."""
    work.saver.shown.clear()
    with bench.rolled_back({"enable_seqscan": "off", "enable_bitmapscan": "off"}):
        timed = DeadlineSession(bench.connection, bench.deadline)

        def write() -> int:
            locked = defaultdict(set, {table: set(paths.lock(timed, graph, table, ids, "UPDATE"))})
            if closure := late.close(timed, graph, locked, {}, _MOST_IN_A_BATCH, is_wary=True):
                Writer(timed, graph, work.saver, work.saved_tables).finish(closure)
            return 0

        trial = bench.measure(timed, replace(work, verb=None), len(ids), write)
    if not trial.written:
        return None
    label = work.saved_tables[table].label if work.saves else None
    findings.samples.append([each for each in work.saver.shown if each.table == label or each.after])
    findings.batches += 1
    return trial


def _show_without_deleting(
    bench: Bench, graph: Graph, work: Work, table: int, ids: list[str], findings: Findings
) -> None:
    saved, found = work.saved_tables[table], graph.tables[table]
    cells = ", ".join(saved.text(f"c.{identifier(column.name)}", column) for column in saved.columns)
    rows = bench.ask(
        f"SELECT ARRAY[{cells}] AS cells FROM {found.source} c WHERE {found.among('c', ids)}", 0.1
    )
    findings.samples.append([saved.change(row["cells"]) for row in rows or ()])
