"""Which columns a cascade saves or shows of each table that it writes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bgops.analysis.analysis import Analysis
from bgops.analysis.saved_tables import describe, refusal
from bgops.cascade.graph import Graph
from bgops.db.catalog import find_table
from bgops.steps.saved_tables import DELETE, UPDATE, SavedTable


def saved_tables(
    analysis: Analysis, graph: Graph, *, only_shows: bool, is_batch_wide: bool
) -> list[SavedTable | None]:
    """One for each of the graph's parts."""
    session = analysis.session
    tables = [find_table(session, table.name) for table in graph.tables]
    full_names = [session.value("undo.describe", table=table.oid) for table in tables]

    def undeclared(place: int) -> list[Mapping[str, Any]]:
        return [
            {
                "name": link.name,
                "is_outgoing": link.child == place,
                "is_incoming": link.parent == place,
                "parent": full_names[link.parent],
                "columns": link.columns,
                "referenced": link.referenced,
            }
            for link in graph.links
            if not link.is_declared and place in (link.child, link.parent)
        ]

    found: list[SavedTable | None] = [None] * (len(tables) + len(graph.links))
    for group in graph.groups:
        for place in group:
            found[place] = describe(
                analysis,
                tables[place],
                DELETE,
                is_atomic=len(group) > 1,
                only_shows=only_shows,
                followed=undeclared(place),
            )
    for link in (each for each in graph.links if each.updates):
        table = tables[link.child]
        for key in session.rows("catalog.references", tables=[table.oid]) if not only_shows else ():
            if key["on_update"] in "cnd" and set(key["referenced"]) & set(link.cleared):
                raise refusal(f"what the foreign key {key['name']} does to {key['child_label']}")
        found[graph.part_of(link)] = describe(
            analysis, table, UPDATE, assigned=link.cleared, only_shows=only_shows
        )
    is_batch_wide |= any(each and each.is_batch_wide for each in found)
    return (
        [each and replace(each, is_atomic=True, is_batch_wide=True) for each in found]
        if is_batch_wide
        else found
    )
