"""Compiles a DELETE whose foreign keys' actions bgops does itself, children first."""

from collections.abc import Iterator
from dataclasses import replace

from bgops.analysis import guards, keys, saved_tables
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.analysis.dependencies import Recorder
from bgops.cascade import outline, reading, roots, saving, triggers
from bgops.cascade.graph import BLOCK, ROOT, Graph, Link
from bgops.cascade.listing import Listing
from bgops.cascade.reading import Reach
from bgops.cascade.step import CascadeStep
from bgops.db.catalog import estimated_rows, indexes, require_walkable, roots_of
from bgops.db.keys import FromItem
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.errors import InvalidOption, InvalidStatement
from bgops.staging import snapshots
from bgops.staging.rows import CYCLE, StagedColumn, StagedRows
from bgops.statement import names, rewriting, shape, tree, warnings
from bgops.statement.shape import MARKER
from bgops.steps import key_walk
from bgops.steps.counts import Count

_STAGED = (
    StagedColumn("bgops_part", "integer"),
    StagedColumn("bgops_id", "text"),
    StagedColumn("bgops_root", "text"),
    StagedColumn("bgops_weight", "integer"),
)


def is_plain_delete(analysis: Analysis) -> bool:
    found = analysis.facts.shape
    return (
        found.root.tag == "DeleteStmt"
        and len(found.writes) == 1
        and found.root.relation is analysis.facts.walked
    )


def compile_cascade(analysis: Analysis, recorder: Recorder) -> Compiled | None:
    """Returns None if nothing refers to the table, as the statement then needs nothing special."""
    session, options = analysis.session, analysis.options
    if not is_plain_delete(analysis):
        raise InvalidStatement(
            "--cascade needs a DELETE by itself, with no other write in its WITH clause; to keep the deleted rows, "
            "give --keep-undo and read them with bgops changes"
        )
    require_walkable(analysis.facts.table)
    guards.require_filter(analysis.facts, options)
    reach = reading.reach(session, recorder, analysis.facts.table, options.follow)
    if not reach.links and not (analysis.fixed and analysis.fixed.kind == CascadeStep.kind):
        return None
    analysis = snapshots.without_locking(analysis)
    analysis = replace(analysis, written=analysis.written | set(reach.oids_written))
    if (key := keys.identifying_key(analysis)) is None:
        raise InvalidStatement(
            f"--cascade needs a primary key or a NOT NULL unique key on {analysis.facts.table.label}, and no "
            "inheritance children; add such a key, or leave the option out"
        )
    reading.require_writable(session, reach, options)
    fired = triggers.of(session, reach, key, options.allow)
    graph = fired.graph
    _require_comparable(analysis, graph)
    if graph.ids_depend_on_settings and not session.value("catalog.prints_exactly"):
        raise InvalidStatement(
            "--cascade keeps keys as text, and these settings would not print them exactly; add --set datestyle=ISO "
            "--set extra_float_digits=1, and check that the filter means the same under those"
        )
    found = roots.of(analysis, reach, graph)
    method = "snapshot" if found.is_read_once else "list"
    if options.method not in ("auto", method):
        raise InvalidStatement(f"with --cascade, this DELETE needs the method {method}; leave out --method")
    listing = Listing(graph, found.listing.fill())
    every_row = listing.unordered()
    for text in filter(
        None,
        [
            every_row,
            listing.blockers(),
            found.matching.fill(),
            (found.matching_at_first or Template()).fill(),
        ],
    ):
        analysis.require_runnable(text)
    _require_unprotected(analysis, reach, graph, listing)
    if options.keep_undo:
        saved_tables.require_undoable(analysis, is_cascade=True)
    saves = saved_tables.chosen(
        analysis,
        lambda shows: saving.saved_tables(
            analysis, graph, only_shows=shows, is_batch_wide=fired.has_deferred
        ),
    )

    rows = StagedRows(
        **vars(analysis.target),
        columns=key.columns,
        listing=found.listing,
        staged=[*_STAGED, StagedColumn(CYCLE, "text")] if graph.has_cycles else _STAGED,
        sources=[table.name for table in graph.tables],
        estimated_rows=estimated_rows(
            session, Listing(graph, found.listing.fill(), to_estimate=True).unordered()
        ),
        range_key=keys.key_walker(analysis, key).unfiltered(),
    )
    roots_by_oid = roots_of(session, [table.oid for table in reach.tables])
    step = CascadeStep(
        text=analysis.text,
        method=method,
        rows=rows,
        graph=graph,
        roots_again=found.again,
        matching=found.matching,
        has_checksum=found.has_checksum,
        recheck=analysis.recheck,
        matching_at_first=found.matching_at_first,
        oids=[
            roots_by_oid[table.oid] if place in reach.written else 0
            for place, table in enumerate(reach.tables)
        ],
        has_triggers=any(fired.by_table.values()),
        suspects=fired.suspects,
        has_deferred=fired.has_deferred,
        tried_first=sorted(
            {each.table for each in fired.suspects}
            | {place for place, some in fired.by_table.items() if some and options.keep_undo}
        ),
        calls_functions=any(not each["built_in"] for each in analysis.facts.functions.values()),
        saves=saves or (),
        side_effects=[
            f"a scan of {graph.tables[link.child].label}, as {link.name} has no index"
            for link in graph.links
            if not link.is_indexed
        ],
        orphans=[_orphans(analysis, reach, graph, link) for link in graph.links if not link.is_declared],
    )
    reads = (
        "The matching rows and all that goes with them are listed once, when it starts. Each batch checks that its "
        "rows still lie under a row that matches"
    )
    if found.is_read_once:
        reads += ", but a term that its own deletes could change is read only once"
    return analysis.compiled(
        step,
        is_simple=False,
        rows=rows.estimated_rows,
        warnings=[
            *_shared_values(analysis, reach),
            *_surprises(analysis, reach),
            *warnings.about_limits(analysis.facts),
            *warnings.about_statement(analysis.facts),
            *_unindexed(session, graph),
        ],
        key=key.names,
        index=key.name,
        matching=every_row,
        reason="--cascade deletes children before their parents",
        reads=f"{reads}.",
        followed=frozenset(reach.followed),
        outline=lambda seconds: outline.of(session, graph, found.listing.fill(), seconds),
        possible_links=lambda: outline.possible_links(session, reach),
        is_cascade=True,
    )


def _require_comparable(analysis: Analysis, graph: Graph) -> None:
    for link in graph.links:
        if not link.is_declared:
            child, parent = graph.tables[link.child], graph.tables[link.parent]
            try:
                analysis.require_runnable(
                    f"SELECT FROM {child.source} c JOIN {parent.source} p ON {link.join}"
                )
            except InvalidStatement as error:
                raise InvalidOption(
                    f"--follow {link.name} needs columns that can be compared, but {error}"
                ) from None


def _require_unprotected(analysis: Analysis, reach: Reach, graph: Graph, listing: Listing) -> None:
    """Django refuses before it deletes anything, so its caller must hear of these rows now."""
    for link in graph.links:
        if on_delete := reach.protections.get((link.child, link.name)):
            query = listing.referring(link, only_staying=on_delete == "RESTRICT")
            if analysis.session.run(query).rows:
                child, parent = graph.tables[link.child].label, graph.tables[link.parent].label
                raise InvalidStatement(
                    f"rows of {child} refer to rows of {parent} that would be deleted, and {link.columns[0]} has "
                    f"on_delete={on_delete}; delete or change those rows first"
                )


def _surprises(analysis: Analysis, reach: Reach) -> Iterator[str]:
    for place in reach.written:
        verb = "DELETE" if place in reach.deleted else "UPDATE"
        yield from warnings.surprises(
            analysis.session, analysis.facts, reach.tables[place].label, reach.families[place], verb
        )


def _shared_values(analysis: Analysis, reach: Reach) -> Iterator[str]:
    for link in reach.links:
        parent = reach.tables[link.parent]
        if not link.is_declared and not any(
            index.unique and list(index.names) == list(link.referenced)
            for index in indexes(analysis.session, parent, only=parent.kind != "p")
        ):
            yield (
                f"{parent.label}.{link.referenced[0]} is not unique, so --follow {link.name} also deletes rows of "
                f"{reach.tables[link.child].label} that still have another parent; check that the child is on the left"
            )


def _unindexed(session: Session, graph: Graph) -> Iterator[str]:
    for link in graph.links:
        if not link.is_indexed and warnings.is_worth_an_index(session, graph.tables[link.child].source):
            child, parent = graph.tables[link.child].label, graph.tables[link.parent].label
            often = (
                f"row deleted from {parent}"
                if link.is_declared or link.action == BLOCK
                else "batch of parents"
            )
            yield (
                f"{link.name} is unindexed, so each {often} scans {child}, even once its rows are gone; first run: "
                f"{outline.index_command(graph, link)}"
            )


def _orphans(analysis: Analysis, reach: Reach, graph: Graph, link: Link) -> Count:
    """Rows with no parent. If the filter says which values the parents had, only those with such a value count."""
    facts, child, parent = analysis.facts, graph.tables[link.child], graph.tables[link.parent]
    has_parent = f"EXISTS (SELECT FROM {parent.source} p WHERE {link.join})"
    where = f"{link.child_values} IS NOT NULL AND {link.condition} AND NOT {has_parent}"
    terms = [
        text
        for term, text in analysis.terms.items()
        if rewriting.reads_only_walked_row(facts, term)
        and names.columns_read(facts, term, facts.walked) == set(link.referenced)
        and not facts.calls(term, "volatile")
    ]
    if terms and link.parent == ROOT and not any(each.child == ROOT for each in graph.links):
        row = (
            f"(SELECT {link.child_values} AS {identifier(link.referenced[0])}) AS "
            f"{identifier(tree.visible_name(facts.walked))}"
        )
        where += f" AND EXISTS (SELECT FROM {row} WHERE {' AND '.join(terms)})"
    walker = key_walk.whole_table(analysis.session, reach.tables[link.child], "c")
    query = f"SELECT FROM {child.source} c WHERE {MARKER} AND {where}"
    analysis.require_runnable(shape.unmarked(query))
    finding = f"of {child.label} refer through {link.name} to a row that is gone"
    return Count(FromItem(table=child.name, alias="c"), walker, shape.template(query), finding)
