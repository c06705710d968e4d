"""Writes the query that lists all that a DELETE reaches, in an order that has children before their parents.

Take `DELETE FROM customers WHERE plan = 'free'`. It matches customers 7 and 9, which are the *roots*. Customer 7 has
order 70, customer 9 has order 90, and order 70 has the notes 1 and 2. The tables are numbered: customers 0, orders 1
and notes 2. The listing is one statement with these WITH queries:

    bgops_roots     customer 7 is block 1, and customer 9 is block 2
    bgops_found1    orders 70 and 90: all the rows of table 1 that are to be deleted
    bgops_placed1   the same rows, each with the root that it lies under and that root's block:
                    order 70 (root 7, block 1) and order 90 (root 9, block 2)
    bgops_weighed1  the same again, with a count of each order's notes: 2 and 0

Nothing refers to a note, and order 70 has only a few, so its notes are not listed. They are deleted in the order's own
batch, and count toward its *weight*. Sorted by block, and then with the lower tables first, the result is:

    part  id  root  weight
    1     70  7     3        order 70 and its two notes
    0     7   7     1
    1     90  9     1
    0     9   9     1

The blocks keep each root's rows together, so few roots are partly deleted at any time. A row that lies under several
roots takes the lowest of their blocks, so it still comes before all its parents. A *part* is a table's deletes, or the
updates that one SET NULL or SET DEFAULT link makes. Updates come first in their block.

Where rows of one table, or of a group of tables, can refer to each other, the order of the tables is not enough. Those
rows are numbered, and `bgops.children_first` orders them one by one. Rows that form a cycle end up next to each other.

The planner's guesses about such queries are poor, so each join leaves it one way. Children are looked up for each
parent by index, and everything else is hashed.
"""

import shlex
from collections.abc import Iterator, Sequence

from bgops.cascade.graph import BLOCK, DELETE, ROOT, Graph, Link
from bgops.db.quoting import identifier, literal
from bgops.steps.ordering import children_first, hashed

# A setting that says how many children a parent may be listed in place of.
FEW_CHILDREN = "bgops.few_children"
# A cycle is deleted in one batch. If it has more rows than this, its SET NULL links are cleared first, to break it up.
_LARGEST_SOFT_CYCLE = 1000
_FEW = f"(SELECT current_setting({literal(FEW_CHILDREN)})::int)"


def carried(graph: Graph, place: int) -> list[str]:
    """The columns of a table that the queries pass on."""
    names = ["tableoid", "ctid", *(column.name for column in graph.tables[place].id_columns)]
    for link in graph.links:
        if link.parent == place:
            names += link.referenced
        if link.child == place and _reads_child_again(graph, link):
            names += [*link.columns, *link.condition_columns]
    return list(dict.fromkeys(names))


def _reads_child_again(graph: Graph, link: Link) -> bool:
    return link.action != DELETE or graph.tables[link.child].group == graph.tables[link.parent].group


def _hashed(link: Link, parents: str, children: str, further_join: str = "") -> str:
    """A FULL JOIN may have nothing but equalities, and a plain test in its WHERE would make it an inner join."""
    joined = hashed(parents, children, f"{link.same('p')}{further_join}", "p.ctid", "c.ctid")
    return f"{joined} AND coalesce({link.restriction}, false)"


class Listing:
    def __init__(self, graph: Graph, roots: str, *, to_estimate: bool = False) -> None:
        """`roots` is a query for the `carried` columns of the rows that match, and for `bgops_root`.

        With `to_estimate`, its queries have plain joins, whose rows the planner guesses best.
        """
        self._graph, self._roots, self._to_estimate = graph, roots, to_estimate

    def in_order(self) -> str:
        """A cycle is given as two numbers: how many of its rows come before this one, and how many after."""
        graph = self._graph
        arms = [self._deletes(place, group) for group in graph.groups for place in group]
        arms += [
            f"SELECT {graph.part_of(link)}, {graph.tables[link.child].id('c')}, p.bgops_root, 1, NULL, "
            f"p.bgops_block, {-len(graph.tables)}, 0, p.ctid {self._staying(link, 'placed')}"
            for link in graph.links
            if link.updates
        ]
        outputs = "bgops_part, bgops_id, bgops_root, bgops_weight"
        cycle = ", bgops_cycle::text" if graph.has_cycles else ""
        return self._with(
            [*self._found(), *self._placed(), *self._weighed()],
            f"SELECT {outputs}{cycle} FROM ({' UNION ALL '.join(arms)}) "
            f"AS found ({outputs}, bgops_cycle, block, rank, place, near) ORDER BY block, rank, place, "
            "bgops_part, near",
        )

    def _deletes(self, place: int, group: Sequence[int]) -> str:
        """A table's rows are sorted by their parents, so that a batch has few parents to lock."""
        graph, table = self._graph, self._graph.tables[place]
        opening = f"SELECT {place}, {table.id('c')}"
        if folded := [each for each in graph.links if each.child == place and each.is_folded]:
            return " UNION ALL ".join(
                f"{opening}, p.bgops_root, 1, NULL, p.bgops_block, {-table.group}, 0, p.ctid FROM "
                + self._of_large_parents(link, folded)
                for link in folded
            )
        counts = [f"bgops_count{graph.part_of(link)}" for link in self._folded(place)]
        weight = " + ".join(
            ["1", *(f"CASE WHEN {count} > {_FEW} THEN 0 ELSE {count} END" for count in counts)]
        )
        cycle, order = (
            ("bgops_cycle", "bgops_place, c.ctid") if graph.links_within(group) else ("NULL", "0, bgops_near")
        )
        return (
            f"{opening}, bgops_root, {weight}, {cycle}, bgops_block, {-table.group}, {order} "
            f"FROM bgops_{'weighed' if counts else 'placed'}{place} c"
        )

    def _of_large_parents(self, link: Link, ways: Sequence[Link]) -> str:
        """A folded table's rows that are listed after all. Those that have a parent further down go with that one."""
        graph = self._graph
        large = f"(SELECT * FROM bgops_weighed{link.parent} WHERE bgops_count{graph.part_of(link)} > {_FEW})"
        lower = [each for each in ways if graph.tables[each.parent].group > graph.tables[link.parent].group]
        lower = [each for each in lower if each.partition is None and each.condition == "true"]
        joins = "".join(
            f" FULL JOIN bgops_placed{each.parent} p{n} ON {each.same(f'p{n}')}"
            for n, each in enumerate(lower)
        )
        has_none = "".join(f" AND num_nulls(p{n}.ctid) = 1" for n in range(len(lower)))
        return f"{self._looked_up(link, large)}{joins} WHERE num_nulls(c.ctid) = 0{has_none}"

    def _folded(self, parent: int) -> list[Link]:
        return [link for link in self._graph.links if link.parent == parent and link.is_folded]

    def _weighed(self) -> Iterator[str]:
        """A parent that has only a few children in a leaf table stands for them, so that they need not be staged."""
        for place in range(len(self._graph.tables)):
            if counts := [
                f"(SELECT count(*)::int FROM (SELECT FROM {self._graph.tables[link.child].source} c "
                f"WHERE {link.lookup} "
                f"LIMIT {_FEW} + 1) AS children) AS bgops_count{self._graph.part_of(link)}"
                for link in self._folded(place)
            ]:
                yield (
                    f"bgops_weighed{place} AS MATERIALIZED (SELECT p.*, {', '.join(counts)} FROM "
                    f"bgops_placed{place} p)"
                )

    def rows_of(self, part: int) -> str:
        """A query for the rows that go from a table, or that a link updates or finds in its way."""
        link = self._graph.link_of(part)
        return self._with(
            self._found(), f"SELECT {self._staying(link) if link else f'FROM bgops_found{part}'}"
        )

    def ids_of(self, table: int) -> str:
        return self._with(
            self._found(), f"SELECT {self._graph.tables[table].id('c')} FROM bgops_found{table} c"
        )

    def unordered(self) -> str:
        graph = self._graph
        arms = [f"SELECT FROM bgops_found{place}" for group in graph.groups for place in group]
        arms += [f"SELECT {self._staying(link)}" for link in graph.links if link.updates]
        return self._with(self._found(), " UNION ALL ".join(arms))

    def blockers(self) -> str | None:
        arms = [self._blocker(link) for link in self._graph.links if link.action == BLOCK]
        return self._with(self._found(), f"{' UNION ALL '.join(arms)} LIMIT 1") if arms else None

    def referring(self, link: Link, *, only_staying: bool) -> str:
        """A query that finds a row if any refers through the link to a row that goes."""
        every = f"FROM {self._children(link, f'bgops_found{link.parent}')}"
        return self._with(self._found(), f"SELECT 1 {self._staying(link) if only_staying else every} LIMIT 1")

    def _blocker(self, link: Link) -> str:
        child, parent = self._graph.tables[link.child], self._graph.tables[link.parent]
        columns = child.key or link.columns
        values = ", ".join(f"c.{identifier(name)}" for name in columns)
        opening = f"the row ({', '.join(columns)}) = ("
        name = link.name if link.name.isidentifier() and link.name.islower() else identifier(link.name)
        follow = shlex.quote(f"{child.label}.{name}")
        rest = (
            f") of {child.label} refers to a row of {parent.label} that would be deleted, and the foreign key "
            f"{link.name} does not allow that. Delete such rows first, or add --follow {follow} to the command. "
            "If the work is already queued, cancel it and add --again too"
        )
        return (
            f"SELECT {literal(opening)} || concat_ws(', ', {values}) || {literal(rest)} AS reason "
            f"{self._staying(link)}"
        )

    def _staying(self, link: Link, kind: str = "found") -> str:
        """FROM and WHERE for the children that stay although their parent goes."""
        parents = f"bgops_{kind}{link.parent}"
        if not self._graph.tables[link.child].is_deleted:
            return f"FROM {self._children(link, parents)}"
        join = "LEFT" if self._to_estimate else "FULL"
        going = f" {join} JOIN bgops_found{link.child} other ON (c.tableoid, c.ctid) = (other.tableoid, other.ctid)"
        return f"FROM {self._children(link, parents, going)} AND num_nulls(other.ctid) = 1"

    def _children(self, link: Link, parents: str, further_join: str = "") -> str:
        """FROM items and a WHERE for a link's children `c`, each with its parent `p` among those."""
        if self._to_estimate:
            joined = f"{parents} p JOIN {self._graph.tables[link.child].source} c ON {link.join}"
            return f"{joined}{further_join} WHERE true"
        if link.is_indexed:
            return f"{self._looked_up(link, parents)}{further_join} WHERE num_nulls(c.ctid) = 0"
        children = self._of_child(link, f"EXISTS (SELECT FROM {parents})")
        return _hashed(link, f"{parents} p", f"({children}) c", further_join)

    def _looked_up(self, link: Link, parents: str) -> str:
        return f"{parents} p CROSS JOIN LATERAL ({self._of_child(link, link.lookup)} OFFSET 0) c"

    def _of_child(self, link: Link, where: str) -> str:
        """A query for all that is needed of the child."""
        graph, child = self._graph, self._graph.tables[link.child]
        ways = [each for each in graph.links if each.child == link.child]
        names = [*carried(graph, link.child), *child.key]
        names += [name for each in ways for name in (*each.columns, *each.condition_columns)]
        columns = ", ".join(f"c.{identifier(name)}" for name in dict.fromkeys(names))
        return f"SELECT {columns} FROM {child.source} c WHERE {where}"

    def _with(self, queries: Iterator[str] | Sequence[str], select: str) -> str:
        roots = (
            f"bgops_roots AS (SELECT *, row_number() OVER () AS bgops_block FROM ({self._roots}) AS roots)"
        )
        return f"WITH RECURSIVE {', '.join([roots, *queries])} {select}"

    def _columns(self, place: int) -> str:
        return ", ".join(f"c.{identifier(name)}" for name in carried(self._graph, place))

    def _from_above(self, place: int, group: Sequence[int]) -> list[Link]:
        return [link for link in self._graph.links if link.child == place and link.parent not in group]

    def _entering(self, place: int, group: Sequence[int]) -> list[str]:
        """FROM clauses for the rows that go because of a row outside their group."""
        clauses = [
            f"FROM {self._children(link, f'bgops_found{link.parent}')}"
            for link in self._from_above(place, group)
            if link.action == DELETE
        ]
        return [*clauses, "FROM bgops_roots c"] if place == ROOT else clauses

    def _found(self) -> Iterator[str]:
        graph = self._graph
        for group_number, group in enumerate(graph.groups):
            inner = [link for link in graph.links_within(group) if link.action == DELETE]
            if inner:
                yield self._closure(group_number, group, inner)
            for place in group:
                columns, source = self._columns(place), graph.tables[place].source
                arms = [f"SELECT {columns} {each}" for each in self._entering(place, group)]
                if inner:
                    rows = (
                        f"SELECT c.* FROM bgops_closure{group_number} other, LATERAL (SELECT {columns} FROM {source} c "
                        "WHERE (c.tableoid, c.ctid) = (other.tableoid, other.ctid) OFFSET 0) c "
                        f"WHERE other.bgops_part = {place}"
                    )
                elif len(arms) > 1 or not all(each.is_declared for each in self._from_above(place, group)):
                    rows = f"SELECT DISTINCT ON (tableoid, ctid) * FROM ({' UNION ALL '.join(arms)}) AS ways"
                else:
                    rows = arms[0]
                yield f"bgops_found{place} AS ({rows})"

    def _closure(self, group_number: int, group: Sequence[int], inner: Sequence[Link]) -> str:
        """Follows the links inside a group until it finds no more rows."""
        tables = self._graph.tables
        starts = [
            f"SELECT {place}, c.tableoid, c.ctid {each}"
            for place in group
            for each in self._entering(place, group)
        ]
        steps = [
            f"SELECT {link.child}, c.tableoid, c.ctid FROM {tables[link.parent].source} p "
            f"CROSS JOIN LATERAL (SELECT c.tableoid, c.ctid FROM {tables[link.child].source} c WHERE {link.lookup} "
            "OFFSET 0) c "
            f"WHERE above.bgops_part = {link.parent} AND (p.tableoid, p.ctid) = (above.tableoid, above.ctid)"
            for link in inner
        ]
        return (
            f"bgops_closure{group_number} (bgops_part, tableoid, ctid) AS (({' UNION ALL '.join(starts)}) UNION "
            "SELECT below.* "
            f"FROM bgops_closure{group_number} above, LATERAL ({' UNION ALL '.join(steps)} OFFSET 0) AS below)"
        )

    def _placed(self) -> Iterator[str]:
        for group_number, group in enumerate(self._graph.groups):
            if self._graph.links_within(group):
                yield from self._placed_in_cycles(group_number, group)
            else:
                yield f"bgops_placed{group[0]} AS ({self._with_parents(group[0], group)})"

    def _with_parents(self, place: int, group: Sequence[int]) -> str:
        """The table's rows, each with the root and the block that its parents outside the group give it.

        `bgops_near` is where the parent is stored. Sorting by it puts rows with the same parent in the same batch.
        """
        graph, columns, links = self._graph, self._columns(place), self._from_above(place, group)
        arms = []
        if place == ROOT:
            arms.append(f"SELECT {columns}, bgops_root, bgops_block, ctid AS bgops_near FROM bgops_roots c")
        for link in links:
            parents = f"bgops_placed{link.parent}"
            rows, root = self._children(link, parents), "p.bgops_root"
            if link.action != DELETE:
                rows, root = (
                    _hashed(link, f"{parents} p", f"bgops_found{place} c"),
                    "NULL",
                )
            arms.append(
                f"SELECT {columns}, {root}::text AS bgops_root, p.bgops_block, p.ctid AS bgops_near FROM {rows}"
            )
        if graph.links_within(group):
            arms.append(
                f"SELECT {columns}, NULL::text AS bgops_root, NULL::bigint AS bgops_block, ctid AS bgops_near FROM "
                f"bgops_found{place} c"
            )
        if len(arms) == 1 and all(link.is_declared for link in links):
            return arms[0]
        return (
            f"SELECT DISTINCT ON (tableoid, ctid) {columns}, max(bgops_near) OVER same AS bgops_near, "
            "min(bgops_root) OVER same AS bgops_root, "
            f"min(bgops_block) OVER same AS bgops_block FROM ({' UNION ALL '.join(arms)}) AS c "
            "WINDOW same AS (PARTITION BY tableoid, ctid)"
        )

    def _placed_in_cycles(self, group_number: int, group: Sequence[int]) -> Iterator[str]:
        """Here the order of the tables is not enough, so the rows are numbered and searched one by one."""
        inner, before = self._graph.links_within(group), "0"
        for place in group:
            yield (
                f"bgops_numbered{place} AS (SELECT *, (row_number() OVER () + {before})::int AS bgops_node "
                f"FROM ({self._with_parents(place, group)}) AS c)"
            )
            before += f" + (SELECT count(*) FROM bgops_numbered{place})"
        nodes, edges, order, owners = (
            f"bgops_{name}{group_number}" for name in ("nodes", "edges", "order", "owners")
        )
        every_row = (
            f"SELECT bgops_node AS node, bgops_root AS root, bgops_block AS block FROM bgops_numbered{p}"
            for p in group
        )
        yield f"{nodes} AS ({' UNION ALL '.join(every_row)})"
        references = (
            f"SELECT p.bgops_node AS parent, c.bgops_node AS child, {literal(link.action)} AS action "
            "FROM " + _hashed(link, f"bgops_numbered{link.parent} p", f"bgops_numbered{link.child} c")
            for link in inner
        )
        yield f"{edges} AS ({' UNION ALL '.join(references)})"

        def search(starts: str, condition: str) -> str:
            """Orders the rows, from those that have a value in `starts`, along the links that pass the condition."""
            first = f"SELECT node FROM {nodes} WHERE {starts} IS NOT NULL ORDER BY block, node"
            used = f"SELECT * FROM {edges} WHERE {condition}"
            return f"SELECT search.* FROM {children_first(f'SELECT count(*) FROM {nodes}', first, used)}"

        if any(link.updates for link in inner):
            yield f"{order}_whole AS ({search('block', 'true')})"
            large = f"SELECT node FROM {order}_whole WHERE before + after >= {_LARGEST_SOFT_CYCLE}"
            firm = f"action IN ('{DELETE}', '{BLOCK}') OR child NOT IN ({large})"
            yield (
                f"{order} AS (SELECT * FROM {order}_whole WHERE NOT EXISTS ({large}) "
                f"UNION ALL {search('block', firm)} WHERE EXISTS ({large}))"
            )
        else:
            yield f"{order} AS ({search('block', 'true')})"
        # A row belongs to the root from which it is reached through links that delete.
        only_deletes = all(link.action == DELETE for link in self._graph.links if link.child in group)
        joins = f"FULL JOIN {order} ordered ON ordered.node = c.bgops_node"
        joins += f" FULL JOIN {nodes} first ON first.node = ordered.start"
        owner = "first"
        if not only_deletes:
            yield f"{owners} AS ({search('root', f'action = {literal(DELETE)}')})"
            joins += f" FULL JOIN {owners} owned ON owned.node = c.bgops_node"
            joins += f" FULL JOIN {nodes} owner ON owner.node = owned.start"
            owner = "owner"
        for place in group:
            yield (
                f"bgops_placed{place} AS (SELECT {self._columns(place)}, "
                f"coalesce(c.bgops_root, {owner}.root) AS bgops_root, first.block AS bgops_block, "
                "ordered.place AS bgops_place, nullif(ordered.before || ' ' || ordered.after, '0 0') AS bgops_cycle "
                f"FROM bgops_numbered{place} c {joins} WHERE num_nulls(c.ctid, first.node, {owner}.node) = 0)"
            )
