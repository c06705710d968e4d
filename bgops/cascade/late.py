"""Finds the children that a batch's parents still have: those that arrived, moved or changed after staging."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bgops.cascade.graph import BLOCK, DELETE, Graph, Link
from bgops.cascade.paths import Rows, id_list
from bgops.db.session import Reply, Session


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
    written: Callable[[], Mapping[int, int]],
    limit: int,
    *,
    counts_first: bool,
) -> Closure | None:
    """Returns None if that would be more than `limit` rows of a table, counting those that the batch has `written`.

    The parents are locked FOR UPDATE, so they can get no more children through a foreign key. Unless `counts_first`,
    the children that they stand for are not counted, as that takes nearly as long as deleting them. It takes one
    round trip, and one more for each level of late children.
    """
    closure = Closure(defaultdict(set, {table: set(ids) for table, ids in parents.items()}))
    pending: Rows = defaultdict(set, {table: set(ids) for table, ids in parents.items() if ids})
    added, referring = Counter[int](), defaultdict[int, set[str]](set)

    def is_too_many() -> bool:
        done = written()
        return any(
            count and count + done.get(t, 0) + len(parents.get(t, ())) > limit for t, count in added.items()
        )

    while pending:
        asked = []
        for link in graph.links:
            if (ids := pending.get(link.parent)) and link.is_folded:
                closure.emptied[graph.part_of(link)] |= ids
                if counts_first:
                    asked.append((link, _count_children(session, graph, link, ids, limit + 1)))
            # A row that blocks, and that the operation may delete too, has probably only been put off.
            elif ids and (link.action != BLOCK or graph.tables[link.child].is_deleted):
                most = len(closure.deletes[link.child]) + 2 * limit + 1
                asked.append((link, _children(session, graph, link, ids, most)))
        pending = defaultdict(set)
        for link, reply in asked:
            if link.is_folded:
                added[link.child] += reply.value
            elif link.action != DELETE:
                referring[graph.part_of(link)].update(reply.value)
            elif new := set(reply.value) - closure.deletes[link.child]:
                closure.deletes[link.child] |= new
                pending[link.child] |= new
                added[link.child] += len(new)
        if is_too_many():
            return None
    for link in graph.links:
        if new := referring[graph.part_of(link)] - closure.deletes[link.child]:
            if link.action == BLOCK:
                return None
            added[link.child] += len(new)
            closure.updates[graph.part_of(link)] = new
    return None if is_too_many() else closure


def _count_children(session: Session, graph: Graph, link: Link, parents: set[str], most: int) -> Reply:
    select = f"SELECT FROM {graph.tables[link.child].source} c WHERE {graph.has_parent_among(link, parents)}"
    return session.later(f"SELECT count(*) FROM ({select} LIMIT (SELECT {most})) AS found")


def _children(session: Session, graph: Graph, link: Link, parents: set[str], most: int) -> Reply:
    child = graph.tables[link.child]
    locking = {DELETE: "FOR UPDATE OF c", BLOCK: ""}.get(link.action, "FOR NO KEY UPDATE OF c")
    # The limit is in a subquery, so that the planner does not count on it to end a scan of the whole table.
    select = f"SELECT {child.id('c')} FROM {child.source} c WHERE {graph.has_parent_among(link, parents)}"
    return id_list(session, f"{select} LIMIT (SELECT {most}) {locking}")
