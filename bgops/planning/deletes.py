"""A DELETE without `--cascade`, whose foreign keys act by themselves."""

import shlex
from dataclasses import replace

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.analysis.dependencies import Recorder
from bgops.cascade import outline, reading
from bgops.cascade.compiling import is_plain_delete
from bgops.cascade.graph import BLOCK, ROOT
from bgops.cascade.listing import carried
from bgops.db.quoting import identifier
from bgops.planning import methods, row_order
from bgops.staging import listing
from bgops.statement import shape

# Tables with fewer rows than this between them cannot hold a large cascade.
_FEW_ROWS = 5000
_LONGEST_QUOTED = 300


def compile_delete(analysis: Analysis) -> Compiled:
    session, facts = analysis.session, analysis.facts
    if facts.table.kind not in "rp":
        return methods.compile_marked(analysis)
    reach = reading.reach(session, Recorder(session), facts.table, ())
    blocking = [link for link in reach.links if link.child == link.parent == ROOT and link.action == BLOCK]
    compiled = row_order.for_deletes(analysis, methods.compile_marked(analysis), blocking)
    compiled = replace(compiled, possible_links=lambda: outline.possible_links(session, reach))
    if not reach.links or not is_plain_delete(analysis):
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
