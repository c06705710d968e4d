"""Queries for a cascade's roots: the rows that the statement itself matches."""

from collections.abc import Collection
from dataclasses import dataclass

from bgops.analysis import rechecks
from bgops.analysis.analysis import Analysis
from bgops.cascade.graph import BLOCK, ROOT, Graph
from bgops.cascade.listing import carried
from bgops.cascade.reading import Reach
from bgops.db.quoting import identifier
from bgops.db.template import Template
from bgops.staging import listing as staged_listing
from bgops.statement import names, recheck, rewriting, shape, snapshots
from bgops.statement.shape import MARKER
from bgops.statement.tree import Node


@dataclass(frozen=True)
class Roots:
    """Each query has a hole: for a further condition, or in `again` for a query of the roots to take."""

    listing: Template
    again: Template
    matching: Template
    matching_at_first: Template | None  # with the terms that hold only until a root's rows begin to go
    has_checksum: bool
    is_read_once: bool  # whether some of the filter is evaluated only when the roots are listed


def of(analysis: Analysis, reach: Reach, graph: Graph) -> Roots:
    facts, table, qualifier = analysis.facts, graph.tables[ROOT], analysis.qualifier
    cleared = {name for link in reach.links if link.child == ROOT and link.updates for name in link.cleared}
    unsteady = cleared | analysis.set_by_foreign_keys | (analysis.once.columns - set(table.key))
    texts = analysis.terms
    is_read_once = _must_be_read_once(analysis, unsteady)
    row_id = root = table.id(qualifier)
    watched, at_first = set[str](), None
    if is_read_once:
        live = [term for term in texts if _is_live(analysis, term, unsteady)]
        watched = (
            snapshots.Splitter(facts, unsteady, analysis.once.functions)
            .split()
            .depends_on.union(
                *(names.columns_read(facts, term, facts.walked) for term in texts if term not in live)
            )
        )
        watched = (watched & set(facts.table.columns)) - unsteady - set(table.key)
        if watched:
            root = f"{row_id} || ' ' || {staged_listing.checksum(analysis, sorted(watched))}"
        target = analysis.target.table + (f" AS {qualifier}" if facts.walked.alias else "")
        always, before_deleting = _rechecked(analysis, reach, graph, unsteady)
        where = " AND ".join(dict.fromkeys([MARKER, *(texts[term] for term in live), *always]))
        matching = f"SELECT {row_id} AS id, {root} AS root FROM {target} WHERE {where}"
        if before_deleting:
            at_first = shape.template(
                f"SELECT {row_id} AS id FROM {target} WHERE {' AND '.join([MARKER, *before_deleting])}"
            )
    else:
        matching = recheck.selecting(facts, analysis.flow, f"{row_id} AS id, {row_id} AS root")
    columns = [identifier(name) for name in carried(graph, ROOT)]
    outputs = [*((f"{qualifier}.{name}", name) for name in columns), (root, "bgops_root")]
    listing, _ = staged_listing.of_target(analysis, outputs, list(texts.values()))
    own_id = "regexp_replace(bgops_root, ' [^ ]*$', '')" if watched else "bgops_root"
    again = (
        f"SELECT {', '.join(f'c.{name}' for name in columns)}, bgops_root "
        f"FROM {MARKER} AS due JOIN {table.source} c ON {table.has_id('c', own_id)}"
    )
    return Roots(
        shape.template(listing),
        shape.template(again),
        shape.template(matching),
        at_first,
        bool(watched),
        is_read_once,
    )


def _rechecked(
    analysis: Analysis, reach: Reach, graph: Graph, unsteady: Collection[str]
) -> tuple[list[str], list[str]]:
    """The conditions that hold for a root throughout, and those that hold until it has lost a row."""
    if analysis.options.method == "snapshot":
        return [], []
    acting = [link for link in graph.links if link.action != BLOCK]
    updated = [oid for link in acting if link.updates for oid in reach.families[link.child]]
    # A table that is reached in only one way loses its rows together with the root that they lie under.
    only_ways = [
        {
            "child": reach.tables[link.child].oid,
            "parent": reach.tables[link.parent].oid,
            "columns": link.columns,
            "referenced": link.referenced,
        }
        for link in acting
        if link.child != ROOT and sum(each.child == link.child for each in acting) == 1
    ]
    always = rechecks.conditions(analysis, updated, unsteady)
    return always, [
        each for each in rechecks.conditions(analysis, updated, unsteady, only_ways) if each not in always
    ]


def _must_be_read_once(analysis: Analysis, unsteady: Collection[str]) -> bool:
    """Whether the cascade's own writes, or chance, could change what the filter says of a root."""
    facts = analysis.facts
    if any(facts.reach[each] & analysis.written for each in facts.tables if each is not facts.walked):
        return True
    read = names.columns_read(facts, facts.shape.root, facts.walked)
    return (
        analysis.options.method == "snapshot"
        or bool(analysis.once.hidden)
        or bool(facts.calls(facts.shape.root, "volatile"))
        or bool(read & {*unsteady, *names.SYSTEM_COLUMNS, *([names.WHOLE_ROW] if unsteady else [])})
    )


def _is_live(analysis: Analysis, term: Node, unsteady: Collection[str]) -> bool:
    """A term stays live if it stands by itself, and reads nothing that the cascade writes."""
    facts = analysis.facts
    if facts.calls(term, "volatile") or names.columns_read(facts, term, facts.walked) & {
        *unsteady,
        *names.SYSTEM_COLUMNS,
        names.WHOLE_ROW,
    }:
        return False
    if any(call.words("funcname")[-1] in analysis.once.functions for call in term.find("FuncCall")):
        return False
    if rewriting.reads_only_walked_row(facts, term):
        return True
    written = {*analysis.written, *analysis.once.tables}
    found = [names.meanings(facts, reference) for reference in term.find("ColumnRef")]
    return (
        analysis.options.method != "snapshot"
        and all(
            each in facts.tables
            and not facts.reach[each] & written
            and facts.tables[each].label not in analysis.once.functions
            for each in term.find("RangeVar")
        )
        and all(
            each and all(m.item is facts.walked or m.item.is_within(term) for m in each) for each in found
        )
    )
