"""Locks the paths from a batch's rows up to their roots, and finds out which rows still lie under a root.

The statements for all the tables go in one message. Each passes the parents that it has found to the next in a setting.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from bgops.cascade.graph import DELETE, ROOT, Graph, Link
from bgops.db.quoting import Sql, identifier, literal, set_local
from bgops.db.session import Reply, Session

Rows: TypeAlias = defaultdict[int, set[str]]  # ids by table
Node: TypeAlias = tuple[int, str]  # a table and an id

# A path is followed this far in every batch. A chain that goes on for longer is remembered for a moment.
NEAR_LEVELS = 100


def lock(session: Session, graph: Graph, table: int, ids: Collection[str], mode: str) -> Reply:
    """The reply's value is the ids of those rows that exist."""
    found = graph.tables[table]
    return id_list(
        session, f"SELECT {found.id('c')} FROM {found.source} c WHERE {found.among('c', ids)} FOR {mode} OF c"
    )


def id_list(session: Session, select: str) -> Reply:
    return session.later(f"SELECT to_json(ARRAY({select}))")


def _reached(table: int) -> Sql:
    return Sql(f"current_setting('bgops.reached{table}')")


def _adding(table: int, ids: str) -> str:
    return f"set_config('bgops.reached{table}', ({_reached(table)}::text[] || {ids})::text, true) = '' AS is_empty"


class Paths:
    """Each row on a path is locked FOR SHARE before its own parents are read, so the path holds until COMMIT."""

    def __init__(self, session: Session, graph: Graph, roots: Collection[str]) -> None:
        """The roots are locked, and paths are not followed beyond them."""
        self._session, self._graph = session, graph
        self.climbed: Rows = defaultdict(set, {ROOT: set(roots)})
        self.far: dict[Node, str] = {}  # those of the rows from `under` that lie deep below their root
        self._children: defaultdict[Node, list[Node]] = defaultdict(list)
        self.remembered: dict[Node, str] = {}
        self._fed = set[int]()
        self._start()

    def lock_parents(self, link: Link, ids: str) -> Reply:
        """For rows that are not locked. The statement that writes them must check their parent again.

        The reply's value is the parents, which the next `climb` starts from too.
        """
        child, parent = self._graph.tables[link.child], self._graph.tables[link.parent]
        is_parent = link.has_child_in(child.source, child.among("c", ids))
        self._fed.add(link.parent)
        return self._session.later(
            f"SELECT to_json(ids), {_adding(link.parent, 'ids')} FROM (SELECT ARRAY(SELECT {parent.id('p')} "
            f"FROM {parent.source} p WHERE {is_parent} FOR SHARE OF p) AS ids OFFSET 0) AS found"
        )

    def climb(self, locked: Mapping[int, Iterable[str]], deep: Mapping[Node, str] | None = None) -> None:
        """`deep` has the roots of rows that were far below them a moment ago. It stops at such a row."""
        pending: Rows = defaultdict(set, {table: set(ids) for table, ids in locked.items()})
        levels: int | None = NEAR_LEVELS
        while self._fed or any(pending.values()):
            pending, levels = self._climb_once(pending, levels), None
            for table, ids in pending.items():
                known = {(table, row): deep[table, row] for row in ids if deep and (table, row) in deep}
                self.remembered |= known
                ids -= {row for _, row in known}

    def under(self, roots: Collection[str]) -> dict[Node, str]:
        """Each row that was passed and lies under one of the roots, with that root."""
        found = {(ROOT, root): root for root in roots}
        found |= {node: root for node, root in self.remembered.items() if root in roots}
        level, depth = list(found), 0
        while level:
            below, depth = [], depth + 1
            for parent in level:
                for child in self._children.get(parent, ()):
                    if child not in found:
                        found[child] = found[parent]
                        below.append(child)
            if depth > NEAR_LEVELS:
                self.far.update((node, found[node]) for node in below)
            level = below
        return found

    def _start(self) -> None:
        parents = [place for place, table in enumerate(self._graph.tables) if not table.is_leaf]
        self._session.later(set_local({f"bgops.reached{place}": "{}" for place in parents}))

    def _climb_once(self, pending: Rows, levels: int | None) -> Rows:
        """Goes through the tables from the lowest up. Returns the parents that it has passed the table of."""
        graph, asked = self._graph, list[tuple[Link, Reply]]()
        reached, self._fed = self._fed | {table for table, ids in pending.items() if ids}, set()
        for table in sorted(range(len(graph.tables)), key=lambda each: -graph.tables[each].group):
            links = [link for link in graph.links if link.child == table and link.action == DELETE]
            if table in reached and links:
                fed = "" if graph.tables[table].is_leaf else f"{_reached(table)}::text[] || "
                ids = f"{fed}{literal(list(pending[table]))}::text[]"
                if self.climbed[table]:
                    ids = f"ARRAY(SELECT unnest({ids}) EXCEPT SELECT unnest({self._climbed(table)}))"
                self._session.later(f"SELECT set_config('bgops.reached{table}', ({ids})::text, true) = ''")
                for link in links:
                    if link.parent == table:
                        self._lock_ancestors(link, levels)
                asked += [(link, self._lock_edges(link)) for link in links]
                reached.update(link.parent for link in links)
            self.climbed[table] |= pending[table]
        if asked:
            self._start()
        parents: Rows = defaultdict(set)
        for link, reply in asked:
            (row,) = reply.rows
            self.climbed[link.child].update(row["children"] or ())
            parents[link.parent].update(row["parents"] or ())
            for child, parent in zip(row["children"] or (), row["parents"] or (), strict=True):
                self._children[link.parent, parent].append((link.child, child))
        has_parents = {link.child for link in graph.links if link.action == DELETE}
        for table in parents.keys() - has_parents:
            self.climbed[table] |= parents[table]
        return defaultdict(set, {table: ids - self.climbed[table] for table, ids in parents.items()})

    def _climbed(self, table: int) -> str:
        return f"{literal(list(self.climbed[table]))}::text[]"

    def _lock_edges(self, link: Link) -> Reply:
        child, parent = self._graph.tables[link.child], self._graph.tables[link.parent]
        # A parent in the same table was not locked when this statement began, so its own link waits for the next pass.
        passing_on = (
            "" if link.parent == link.child else f", {_adding(link.parent, 'array_agg(DISTINCT parent)')}"
        )
        return self._session.later(
            f"SELECT json_agg(child) AS children, json_agg(parent) AS parents{passing_on} "
            f"FROM (SELECT {child.id('c')} AS child, {parent.id('p')} AS parent FROM {child.source} c "
            f"JOIN {parent.source} p ON {link.join} WHERE {child.among('c', _reached(link.child))} "
            "FOR SHARE OF p) AS edges"
        )

    def _lock_ancestors(self, link: Link, levels: int | None) -> None:
        """In a deep tree, this saves a round trip for each level. OFFSET keeps each level to one lookup."""
        table, mine = self._graph.tables[link.child], _reached(link.child)
        columns = [identifier(name) for name in dict.fromkeys([*link.columns, *link.condition_columns])]
        own, above = (", ".join(f"{alias}.{name}" for name in columns) for alias in "cp")
        # The count of levels would keep UNION from ending a cycle, unless it is limited.
        step, limit = ("1", f"c.bgops_level < {levels}") if levels else ("0", "true")
        is_new = f"{table.id('p')} NOT IN (SELECT unnest({mine}::text[] || {self._climbed(link.child)}))"
        ancestors = (
            f'WITH RECURSIVE up AS (SELECT NULL::text COLLATE "C" AS bgops_id, 0 AS bgops_level, {own} '
            f"FROM {table.source} c WHERE {table.among('c', mine)} UNION SELECT above.* FROM up c, "
            f"LATERAL (SELECT {table.id('p')}, c.bgops_level + {step}, {above} FROM {table.source} p "
            f"WHERE {link.join} AND {limit} AND {is_new} OFFSET 0) AS above) "
            "SELECT DISTINCT bgops_id FROM up WHERE bgops_id IS NOT NULL"
        )
        locking = (
            f"ARRAY(SELECT {table.id('c')} FROM {table.source} c "
            f"WHERE {table.among('c', Sql(f'ARRAY({ancestors})'))} FOR SHARE OF c)"
        )
        self._session.later(f"SELECT {_adding(link.child, locking)}")
