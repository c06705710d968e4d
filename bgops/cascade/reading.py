"""Reads from the catalog which tables a DELETE reaches, and refuses those where children first would differ."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from bgops.analysis import guards
from bgops.analysis.dependencies import Recorder
from bgops.cascade import following
from bgops.cascade import graph as graphs
from bgops.cascade.graph import BLOCK, DELETE, ROOT, SET_DEFAULT, SET_NULL, Graph, GraphTable, IdColumn, Link
from bgops.db.catalog import Index, Table, find_table, indexes, require_walkable, unique_key
from bgops.db.keys import KeyColumn
from bgops.db.session import Row, Session
from bgops.errors import Denied, InvalidStatement
from bgops.options import Options

_ACTIONS = {"c": DELETE, "n": SET_NULL, "d": SET_DEFAULT, "a": BLOCK, "r": BLOCK}


@dataclass
class Reach:
    """The tables are in the same order as the graph's."""

    recorder: Recorder
    tables: list[Table] = field(default_factory=list)
    families: list[list[int]] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    deleted: list[int] = field(default_factory=lambda: [ROOT])
    followed: set[str] = field(default_factory=set)  # the texts of --follow that it has used
    # By the child's place and the link's name, the PROTECT or RESTRICT of a model.
    protections: dict[tuple[int, str], str] = field(default_factory=dict)

    @property
    def written(self) -> list[int]:
        return sorted({*self.deleted, *(link.child for link in self.links if link.updates)})

    @property
    def oids_written(self) -> list[int]:
        return [oid for place in self.written for oid in self.families[place]]

    def is_parent(self, place: int) -> bool:
        return any(link.parent == place for link in self.links)

    def place_of(self, session: Session, table: Table) -> int:
        if table not in self.tables:
            self.recorder.watch([table.oid])
            self.tables.append(table)
            self.families.append(session.value("catalog.reach", table=table.oid, only=table.kind != "p"))
        return self.tables.index(table)


def reach(session: Session, recorder: Recorder, root: Table, follow: Sequence[str]) -> Reach:
    found, wanted = Reach(recorder), following.read(session, recorder, follow, root.schema)
    found.place_of(session, root)
    for parent in found.deleted:  # which grows meanwhile
        for link in _links(session, found, parent, wanted):
            is_indexed = session.value(
                "cascade.is_indexed",
                tables=found.families[link.child],
                columns=link.columns,
                leading=link.condition_columns,
            )
            found.links.append(replace(link, is_indexed=is_indexed))
            if link.action == DELETE and link.child not in found.deleted:
                found.deleted.append(link.child)
    return found


def _links(session: Session, found: Reach, parent: int, wanted: following.Following) -> Iterator[Link]:
    declared = set()
    for key in session.rows("cascade.links", tables=found.families[parent]):
        if text := wanted.text_for(key):
            found.followed.add(text)
        table = find_table(session, key["child"])
        child, action = found.place_of(session, table), DELETE if text else _action(key)
        for each in wanted.by_columns:
            if each.stands_for(key, table):
                declared.add(each.text)
                action = DELETE if text else _model_action(each, key)
                if action == BLOCK and each.action == BLOCK and each.on_delete:
                    found.protections[child, key["name"]] = each.on_delete
        is_whole = key["parent"] == found.tables[parent].oid
        yield Link(
            name=key["name"],
            child=child,
            parent=parent,
            action=action,
            partition=None if is_whole else session.value("catalog.label", table=key["parent"]),
            **{
                name: key[name]
                for name in (
                    "columns",
                    "referenced",
                    "collations",
                    "equals",
                    "cleared",
                    "is_period",
                    "is_scalar",
                    "follows_updates",
                )
            },
        )
    found.followed |= declared
    for each in wanted.by_columns:
        if each.parent == found.tables[parent] and each.text not in declared:
            found.followed.add(each.text)
            if each.action == BLOCK:
                raise _unenforced(each)
            require_walkable(each.child)
            if session.value("catalog.has_heirs", table=each.child.oid):
                raise InvalidStatement(
                    f"--follow {each.text} would miss the inheritance children of {each.child.label}; delete its rows "
                    "with a statement of their own"
                )
            child = found.place_of(session, each.child)
            yield Link(
                name=each.text,
                child=child,
                parent=parent,
                columns=[each.column],
                referenced=[each.referenced],
                action=each.action,
                collations=[None],
                cleared=[each.column] if each.action == SET_NULL else (),
                condition=each.condition,
                condition_columns=each.condition_columns,
                is_declared=False,
            )


def _model_action(link: following.ColumnLink, key: Row) -> str:
    if link.action == BLOCK and _ACTIONS[key["on_delete"]] != BLOCK:
        raise _unenforced(link)
    return BLOCK if link.action == SET_NULL and key["not_null"] else link.action


def _unenforced(link: following.ColumnLink) -> InvalidStatement:
    return InvalidStatement(
        f"{link.child.label}.{link.column} has on_delete={link.on_delete}, but no foreign key that would protect a "
        "row added meanwhile; add a foreign key with no action, or use QuerySet.delete()"
    )


def _action(key: Row) -> str:
    cannot_be_null = key["on_delete"] == "n" and set(key["cleared"]) & set(key["not_null"])
    return BLOCK if cannot_be_null else _ACTIONS[key["on_delete"]]


def require_writable(session: Session, found: Reach, options: Options) -> None:
    guards.require_local(session, found.oids_written, options)
    for place in range(len(found.tables)):
        _check(session, found, place, options)


def graph_of(
    session: Session,
    found: Reach,
    root_key: Index | None,
    by_id: Collection[int] = (),
    unfolded: Collection[int] = (),
) -> Graph:
    """The rows of the tables in `by_id` are locked and deleted by their ids. Those of `unfolded` are always staged."""
    groups, tables = _groups(found), []
    for place, table in enumerate(found.tables):
        is_leaf = place != ROOT and place not in by_id and not found.is_parent(place)
        key = (
            root_key
            if place == ROOT
            else unique_key(indexes(session, table, only=table.kind != "p"), _is_plain)
        )
        # A row's place is the quickest way to it. If it moves, its parent's batch still finds it.
        only_deleted = all(link.action == DELETE for link in found.links if link.child == place)
        if key and not (is_leaf and only_deleted and table.kind != "p"):
            id_columns: Sequence[IdColumn] = [IdColumn(c.name, c.type, c.operators[2]) for c in key.columns]
        else:
            id_columns = graphs.BY_PARTITION_AND_PLACE if table.kind == "p" else graphs.BY_PLACE
        tables.append(
            GraphTable(
                name=table.sql_name,
                label=table.label,
                is_partitioned=table.kind == "p",
                id_columns=id_columns,
                key=key.names if key else [],
                is_deleted=place in found.deleted,
                is_leaf=is_leaf,
                group=groups.get(place, len(found.tables)),
            )
        )
    return Graph(
        tables,
        [
            replace(link, is_folded=link.child not in unfolded and _can_fold(found, tables, link))
            for link in found.links
        ],
    )


def _can_fold(found: Reach, tables: Sequence[GraphTable], link: Link) -> bool:
    """A row that is folded goes with the first of its parents, so the others must not mind its being there."""
    ways = [each for each in found.links if each.child == link.child]
    return tables[link.child].is_leaf and all(each.action == DELETE and each.is_indexed for each in ways)


def _is_plain(column: KeyColumn) -> bool:
    return column.own_collation and not column.nullable and not column.is_domain


def _groups(found: Reach) -> dict[int, int]:
    """Numbers the groups of tables that can reach each other, parents first."""
    links = [link for link in found.links if link.child in found.deleted]
    below = {}
    for table in found.deleted:
        seen = [table]
        for parent in seen:
            seen += {link.child for link in links if link.parent == parent} - set(seen)
        below[table] = set(seen)
    leader = {table: min(other for other in below[table] if table in below[other]) for table in found.deleted}
    sorter = TopologicalSorter[int](dict.fromkeys(leader.values(), ()))
    for link in links:
        if leader[link.child] != leader[link.parent]:
            sorter.add(leader[link.child], leader[link.parent])
    order = list(sorter.static_order())
    return {table: order.index(leader[table]) for table in found.deleted}


def _check(session: Session, found: Reach, place: int, options: Options) -> None:
    table, is_deleted = found.tables[place], place in found.deleted
    # Locking a row needs the right to update it.
    rights = ["SELECT", *(["UPDATE"] if place in found.written else []), *(["DELETE"] if is_deleted else [])]
    row = session.one("cascade.obstacles", table=table.oid, rights=rights)
    if row["missing"]:
        raise Denied(
            f"--cascade reads and writes {table.label} itself, which a foreign key's action needs no grant for; have "
            f"its owner run: GRANT {', '.join(row['missing'])} ON {table.label} TO {row['role']}"
        )
    if row["has_policy"] and (place != ROOT or "row-security" not in options.allow or _is_child(found, ROOT)):
        raise Denied(
            f"a row security policy may hide rows of {table.label} from --cascade, while a foreign key's action "
            "reaches them all; use a role that bypasses it, or leave out --cascade"
        )


def _is_child(found: Reach, place: int) -> bool:
    return any(link.child == place for link in found.links)
