"""Measures what a DELETE reaches: for the tree that `plan` draws, and for the warning about a large cascade."""

import time
from collections.abc import Iterator

from bgops.cascade.graph import DELETE, ROOT, Graph, Link
from bgops.cascade.listing import Listing, carried
from bgops.cascade.reading import Reach
from bgops.db.catalog import ask, estimated_rows
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.dry_run.findings import Branch

_SAMPLED_ROOTS = 20
_SAMPLING_SECONDS = 0.3
_MANY_FOR_ONE_ROOT = 5000


def of(session: Session, graph: Graph, roots: str, time_limit: float) -> list[Branch]:
    """Counts the rows for that many seconds, and takes the planner's estimates after that."""
    listing, ends_at = Listing(graph, roots), time.monotonic() + time_limit
    drawn = {ROOT}

    def rows(part: int) -> tuple[int | None, bool]:
        query, seconds = listing.rows_of(part), min(ends_at - time.monotonic(), time_limit / 2)
        if seconds > 0 and (counted := ask(session, f"SELECT count(*) FROM ({query}) AS found", seconds)):
            return counted["count"], True
        query = Listing(graph, roots, to_estimate=True).rows_of(part)
        return (estimated_rows(session, query) if ask(session, f"EXPLAIN {query}", 5) else None), False

    def below(parent: int, depth: int) -> Iterator[Branch]:
        for link in graph.links:
            if link.parent == parent:
                is_new = link.action == DELETE and link.child not in drawn
                part = link.child if link.action == DELETE else graph.part_of(link)
                counted = rows(part) if is_new or link.action != DELETE else (None, False)
                yield Branch(
                    graph.tables[link.child].label,
                    depth,
                    link.action,
                    *counted,
                    link=link.name,
                    columns=link.columns,
                    parent=graph.tables[parent].label,
                    indexed=link.is_indexed,
                )
                if is_new:
                    drawn.add(link.child)
                    yield from below(link.child, depth + 1)

    return [Branch(graph.tables[ROOT].label, 0, DELETE, *rows(ROOT)), *below(ROOT, 1)]


def looks_large(session: Session, graph: Graph, roots: str) -> bool:
    """Whether the first few matching rows each take many others with them."""
    root = graph.tables[ROOT]
    first = f"SELECT ARRAY(SELECT {root.id('c')} FROM ({roots}) AS c LIMIT {_SAMPLED_ROOTS}) AS ids"
    if not (ids := (ask(session, first, _SAMPLING_SECONDS) or {}).get("ids")):
        return False
    columns = ", ".join(f"c.{identifier(name)}" for name in carried(graph, ROOT))
    below = Listing(graph, f"SELECT {columns} FROM {root.source} c WHERE {root.among('c', ids)}").unordered()
    if not ask(session, f"EXPLAIN {below}", 5):
        return False
    enough = _MANY_FOR_ONE_ROOT * len(ids)
    counted = ask(session, f"SELECT count(*) FROM ({below} LIMIT {enough}) AS found", _SAMPLING_SECONDS)
    return counted is None or bool(counted["count"] == enough)


def index_command(graph: Graph, link: Link) -> str:
    """A partitioned table cannot be indexed concurrently in one statement."""
    child = graph.tables[link.child]
    columns = ", ".join(
        name if name.isidentifier() and name.islower() else identifier(name) for name in link.columns
    )
    if child.is_partitioned:
        return f"CREATE INDEX CONCURRENTLY ON each partition of {child.label} ({columns})"
    return f"CREATE INDEX CONCURRENTLY ON {child.label} ({columns})"


def possible_links(session: Session, reach: Reach) -> list[str]:
    """Columns that look like links to a deleted table, and are not followed, each as --follow would take it."""
    followed = {(reach.tables[link.child].label, identifier(link.columns[0])) for link in reach.links}
    return [
        f"{row['child']}.{row['column']}={row['parent']}.{row['referenced']}"
        + (f" WHERE {row['type_column']} = '...'" if row["type_column"] else "")
        for row in session.rows(
            "cascade.possible_links", tables=[reach.tables[place].oid for place in reach.deleted]
        )
        if not followed & {(row["child"], row["column"]), (row["child"], identifier(row["column"]))}
    ]
