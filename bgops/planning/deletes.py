"""A DELETE without `--cascade`, whose foreign keys act by themselves."""

import shlex
from dataclasses import replace

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.analysis.dependencies import Recorder
from bgops.cascade import outline, reading
from bgops.cascade.compiling import is_plain_delete
from bgops.cascade.graph import BLOCK, ROOT, Link
from bgops.cascade.listing import carried, children_first
from bgops.db.quoting import identifier
from bgops.db.template import Template
from bgops.planning import methods
from bgops.staging import listing
from bgops.staging.rows import CYCLE, StagedColumn, StagedRows
from bgops.staging.statement import StagedStatement
from bgops.statement import shape
from bgops.statement.shape import MARKER

# Tables with fewer rows than this between them cannot hold a large cascade.
_FEW_ROWS = 5000
_LONGEST_QUOTED = 300


def compile_delete(analysis: Analysis) -> Compiled:
    session, facts = analysis.session, analysis.facts
    if facts.table.kind not in "rp" or not session.rows("catalog.references", tables=analysis.family):
        return methods.compile_marked(analysis)
    reach = reading.reach(session, Recorder(session), facts.table, ())
    compiled = _in_order(
        analysis, [link for link in reach.links if link.child == link.parent == ROOT and link.action == BLOCK]
    )
    if not is_plain_delete(analysis):
        return compiled
    graph = reading.graph_of(session, reach, keys.identifying_key(analysis))
    outputs = [
        (f"{analysis.qualifier}.{identifier(name)}", identifier(name)) for name in carried(graph, ROOT)
    ]
    matching = shape.unmarked(listing.of_target(analysis, outputs, list(analysis.terms.values()))[0])
    compiled = replace(compiled, outline=lambda seconds: outline.of(session, graph, matching, seconds))
    if all(link.action == BLOCK for link in reach.links):
        return compiled
    command, warnings = _with_cascade(analysis), compiled.warnings
    children = [oid for link in reach.links if link.action != BLOCK for oid in reach.families[link.child]]
    if session.value(
        "catalog.family_extent", tables=[*children, *reach.oids_written]
    ) > _FEW_ROWS and outline.looks_large(session, graph, matching):
        large = (
            "each of these rows takes thousands of others with it, which may be too many for one batch; to delete "
            f"those in batches too, {command}"
        )
        warnings = [large, *warnings]
    compiled.step.if_too_slow = f"To delete those rows in batches too, {command}"
    return replace(compiled, warnings=warnings)


def _with_cascade(analysis: Analysis) -> str:
    options = analysis.options
    if (
        len(analysis.text) > _LONGEST_QUOTED
        or options.set
        or options.schemas
        or options.allow
        or analysis.is_in_script
    ):
        return "repeat the same bgops run with --cascade"
    return "run: " + shlex.join(
        ["bgops", "run", analysis.text, *(["--name", options.name] if options.name else []), "--cascade"]
    )


def _in_order(analysis: Analysis, links: list[Link]) -> Compiled:
    """A row cannot be deleted before one that refers to it, unless both go in one statement."""
    compiled, options = methods.compile_marked(analysis), analysis.options
    if not links or keys.identifying_key(analysis) is None:
        return compiled
    if (
        compiled.step.method == "range"
        and options.method == "auto"
        and not analysis.facts.shape.has_placeholder
    ):
        listed = methods.compile_marked(replace(analysis, options=replace(options, method="list")))
        compiled = replace(
            listed, reason=f"its rows can refer to each other through {links[0].name}, so children go first"
        )
    if isinstance(step := compiled.step, StagedStatement):
        step.rows.ordering = _children_first(step.rows, links)
        step.rows.staged = [*step.rows.staged, StagedColumn(CYCLE, "text")]
        step.rows.unfiltered_listing, step.rows.planner_settings, step.is_ordered = None, {}, True
    return compiled


def _children_first(rows: StagedRows, links: list[Link]) -> Template:
    names = dict.fromkeys(
        ["tableoid", *(name for link in links for name in (*link.columns, *link.referenced))]
    )
    columns = ", ".join(f"{rows.qualifier}.{identifier(name)}" for name in names)
    references = " UNION ".join(
        f"SELECT p.bgops_row AS parent, c.bgops_row AS child FROM bgops_listed c JOIN bgops_listed p ON {link.join}"
        for link in links
    )
    search = children_first(
        "SELECT count(*) FROM bgops_nodes",
        "SELECT node FROM bgops_nodes ORDER BY node",
        "SELECT p.node AS parent, c.node AS child FROM bgops_edges "
        "JOIN bgops_nodes p ON p.bgops_row = parent JOIN bgops_nodes c ON c.bgops_row = child",
    )
    return shape.template(f"""
        WITH bgops_listed AS (
            SELECT bgops_staged.*, {columns}, row_number() OVER (ORDER BY {rows.qualifier}.ctid) AS bgops_row
            FROM {MARKER} AS bgops_staged JOIN {rows.source} ON {rows.match}
        ), bgops_edges AS ({references}), bgops_nodes AS (
            SELECT bgops_row, row_number() OVER (ORDER BY bgops_row)::int AS node
            FROM (SELECT parent FROM bgops_edges UNION SELECT child FROM bgops_edges) AS linked (bgops_row)
        )
        SELECT {", ".join(column.name for column in rows.staged)},
               nullif(o.before || ' ' || o.after, '0 0') AS bgops_cycle
        FROM bgops_listed
        LEFT JOIN (bgops_nodes JOIN (SELECT search.* FROM {search}) AS s USING (node)) AS o USING (bgops_row)
        ORDER BY o.place NULLS FIRST, bgops_row""")
