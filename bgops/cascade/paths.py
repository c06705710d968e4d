"""Locks the paths from a batch's rows up to their roots, and finds out which rows still lie under a root."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from bgops.cascade.graph import DELETE, ROOT, Graph, Link
from bgops.db.quoting import identifier
from bgops.db.session import Session

Rows: TypeAlias = defaultdict[int, set[str]]  # ids by table
Node: TypeAlias = tuple[int, str]  # a table and an id


def lock(session: Session, graph: Graph, table: int, ids: Collection[str], mode: str) -> list[str]:
    """Returns the ids of those rows that exist."""
    if not ids:
        return []
    found = graph.tables[table]
    return id_list(
        session, f"SELECT {found.id('c')} FROM {found.source} c WHERE {found.among('c', ids)} FOR {mode} OF c"
    )


def id_list(session: Session, select: str) -> list[str]:
    return list(session.run(f"SELECT ARRAY({select}) AS ids").rows[0]["ids"])


class Paths:
    """Each row on a path is locked FOR SHARE before its own parents are read, so the path holds until COMMIT."""

    def __init__(self, session: Session, graph: Graph, roots: Collection[str]) -> None:
        """The roots are locked, and match the filter."""
        self._session, self._graph = session, graph
        self.climbed: Rows = defaultdict(set, {ROOT: set(roots)})
        self._children: defaultdict[Node, list[Node]] = defaultdict(list)

    def lock_parents(self, link: Link, ids: str) -> list[str]:
        """For rows that are not locked. The statement that writes them must check their parent again."""
        child, parent = self._graph.tables[link.child], self._graph.tables[link.parent]
        is_parent = link.has_child_in(child.source, child.among("c", ids))
        return id_list(
            self._session, f"SELECT {parent.id('p')} FROM {parent.source} p WHERE {is_parent} FOR SHARE OF p"
        )

    def climb(self, locked: Mapping[int, Iterable[str]]) -> None:
        pending: Rows = defaultdict(set, {table: set(ids) for table, ids in locked.items()})
        while pending:
            table = max(pending, key=lambda each: self._graph.tables[each].group)
            ids = pending.pop(table) - self.climbed[table]
            links = [link for link in self._graph.links if link.child == table and link.action == DELETE]
            for link in links:
                if ids and link.parent == table:
                    ids |= self._lock_ancestors(link, ids)
            self.climbed[table] |= ids
            if not ids:
                continue
            for link in links:
                for child, parent in self._lock_edges(link, ids):
                    self._children[link.parent, parent].append((table, child))
                    pending[link.parent].add(parent)

    def under(self, roots: Collection[str]) -> dict[Node, str]:
        """Each row that was passed and lies under one of the roots, with that root."""
        found = {(ROOT, root): root for root in roots}
        pending = list(found)
        while pending:
            parent = pending.pop()
            for child in self._children.get(parent, ()):
                if child not in found:
                    found[child] = found[parent]
                    pending.append(child)
        return found

    def _lock_edges(self, link: Link, ids: Collection[str]) -> Iterable[tuple[str, str]]:
        child, parent = self._graph.tables[link.child], self._graph.tables[link.parent]
        (row,) = self._session.run(
            "SELECT array_agg(child) AS children, array_agg(parent) AS parents "
            f"FROM (SELECT {child.id('c')} AS child, {parent.id('p')} AS parent FROM {child.source} c "
            f"JOIN {parent.source} p ON {link.join} WHERE {child.among('c', ids)} FOR SHARE OF p) AS edges"
        ).rows
        return zip(row["children"] or (), row["parents"] or (), strict=True)

    def _lock_ancestors(self, link: Link, ids: set[str]) -> set[str]:
        """In a deep tree, this saves a round trip for each level. OFFSET keeps each level to one lookup."""
        table = self._graph.tables[link.child]

        def outputs(alias: str) -> str:
            return ", ".join(
                [
                    f"{table.id(alias)} AS bgops_id",
                    *(
                        f"{alias}.{identifier(n)}"
                        for n in dict.fromkeys([*link.columns, *link.condition_columns])
                    ),
                ]
            )

        above = id_list(
            self._session,
            f"WITH RECURSIVE up AS (SELECT {outputs('c')} FROM {table.source} c WHERE {table.among('c', ids)} UNION "
            f"SELECT above.* FROM up c, LATERAL (SELECT {outputs('p')} FROM {table.source} p WHERE {link.join} "
            "OFFSET 0) AS above) SELECT bgops_id FROM up",
        )
        new = set(above) - ids - self.climbed[link.child]
        return set(lock(self._session, self._graph, link.child, new, "SHARE"))
