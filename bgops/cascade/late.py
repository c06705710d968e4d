"""Finds the children that a batch's parents still have: those that arrived, moved or changed after staging."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from bgops.cascade.graph import BLOCK, DELETE, Graph, Link
from bgops.cascade.paths import Rows, id_list
from bgops.db.session import Session


@dataclass
class Closure:
    """All that must be written for some rows to be deleted. The rows that it names are locked."""

    deletes: Rows
    # By the link's part, the children that it updates.
    updates: Rows = field(default_factory=lambda: defaultdict(set))
    # For a link to a leaf table, by its part, the parents all of whose children are to go.
    emptied: Rows = field(default_factory=lambda: defaultdict(set))


def close(
    session: Session,
    graph: Graph,
    parents: Rows,
    written: Mapping[int, int],
    limit: int,
    *,
    counts_first: bool,
) -> Closure | None:
    """Returns None if that would be more than `limit` rows of a table, counting those that the batch has `written`.

    The parents are locked FOR UPDATE, so they can get no more children through a foreign key. Unless `counts_first`,
    the children that they stand for are not counted, as that takes nearly as long as deleting them.
    """
    closure = Closure(defaultdict(set, {table: set(ids) for table, ids in parents.items()}))
    counts = Counter(written) + Counter({table: len(ids) for table, ids in parents.items()})
    pending: Rows = defaultdict(set, {table: set(ids) for table, ids in parents.items() if ids})
    while pending:
        table = min(pending, key=lambda each: graph.tables[each].group)
        ids = pending.pop(table)
        for link in graph.links:
            if link.parent != table or link.action != DELETE:
                continue
            known = closure.deletes[link.child]
            if link.is_folded:
                closure.emptied[graph.part_of(link)] |= ids
                counts[link.child] += (
                    _count_children(session, graph, link, ids, limit + 1) if counts_first else 0
                )
            elif new := _children(session, graph, link, ids, len(known) + limit + 1) - known:
                known |= new
                pending[link.child] |= new
                counts[link.child] += len(new)
            if counts[link.child] > limit:
                return None
    for link in graph.links:
        # A row that blocks, and that the operation may delete too, has probably only been put off.
        matters = link.updates or (link.action == BLOCK and graph.tables[link.child].is_deleted)
        if matters and (ids := closure.deletes[link.parent]):
            known = closure.deletes[link.child]
            if new := _children(session, graph, link, ids, len(known) + limit + 1) - known:
                counts[link.child] += len(new)
                if link.action == BLOCK or counts[link.child] > limit:
                    return None
                closure.updates[graph.part_of(link)] = new
    return closure


def _count_children(session: Session, graph: Graph, link: Link, parents: set[str], most: int) -> int:
    select = f"SELECT FROM {graph.tables[link.child].source} c WHERE {graph.has_parent_among(link, parents)}"
    return int(
        session.run(f"SELECT count(*) FROM ({select} LIMIT (SELECT {most})) AS found").rows[0]["count"]
    )


def _children(session: Session, graph: Graph, link: Link, parents: set[str], most: int) -> set[str]:
    child = graph.tables[link.child]
    locking = {DELETE: "FOR UPDATE OF c", BLOCK: ""}.get(link.action, "FOR NO KEY UPDATE OF c")
    # The limit is in a subquery, so that the planner does not count on it to end a scan of the whole table.
    select = f"SELECT {child.id('c')} FROM {child.source} c WHERE {graph.has_parent_among(link, parents)}"
    return set(id_list(session, f"{select} LIMIT (SELECT {most}) {locking}"))
