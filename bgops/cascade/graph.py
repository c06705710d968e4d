"""The tables that a DELETE reaches through foreign keys, the links between them, and SQL about both.

In that SQL, `c` is a link's child and `p` is its parent. A row is known by one text, its id.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bgops.db.quoting import identifier, literal

ROOT = 0  # the number of the statement's own table

# What a link does to a child when its parent is deleted.
DELETE, SET_NULL, SET_DEFAULT, BLOCK = "delete", "set null", "set default", "block"

_ARRAY_TYPES = ("tid", "int8", "uuid", "text")
# Types whose text no setting changes.
_PLAIN_TYPES = (*_ARRAY_TYPES, "oid", "int2", "int4", "numeric", "varchar", "bpchar")


@dataclass(frozen=True)
class IdColumn:
    name: str
    type: str
    equals: str = "="


BY_PLACE = (IdColumn("ctid", "tid"),)
BY_PARTITION_AND_PLACE = (IdColumn("tableoid", "oid"), *BY_PLACE)


@dataclass(frozen=True)
class GraphTable:
    name: str  # with its schema
    label: str
    is_partitioned: bool
    id_columns: Sequence[IdColumn]  # a key or, where that is quicker or there is none, the row's place
    key: Sequence[str]  # the columns by which a row is named to the user
    is_deleted: bool  # false if its rows are only updated, or only block
    is_leaf: bool  # whether its rows can be deleted in one statement, without a look at them first
    group: int  # tables whose rows can form a cycle have the same group, and parents have lower groups

    @property
    def source(self) -> str:
        """A foreign key does not reach inheritance children."""
        return self.name if self.is_partitioned else f"ONLY {self.name}"

    @property
    def is_by_place(self) -> bool:
        return self.id_columns[-1].name == "ctid"

    def id(self, alias: str) -> str:
        texts = [f'{alias}.{identifier(column.name)}::text COLLATE "C"' for column in self.id_columns]
        return texts[0] if len(texts) == 1 else f"ARRAY[{', '.join(texts)}]::text"

    def has_id(self, alias: str, text: str) -> str:
        several = len(self.id_columns) > 1
        values = [f"({text}::text[])[{n}]" if several else text for n in range(1, len(self.id_columns) + 1)]
        return " AND ".join(
            f"{alias}.{identifier(column.name)} {column.equals} {value}::{column.type}"
            for column, value in zip(self.id_columns, values, strict=True)
        )

    def among(self, alias: str, ids: str | Iterable[str]) -> str:
        """`ids` may be an array as text or as `Sql`. In a subquery, the planner takes it for few rows,
        and uses the key."""
        array, first = literal(ids if isinstance(ids, str) else list(ids)), self.id_columns[0]
        if len(self.id_columns) == 1 and first.type in _ARRAY_TYPES and not self.is_partitioned:
            return (
                f"{alias}.{identifier(first.name)} = ANY ((SELECT {array}::{first.type}[])::{first.type}[])"
            )
        return (
            f"EXISTS (SELECT FROM unnest((SELECT {array}::text[])) AS bgops_id WHERE "
            f"{self.has_id(alias, 'bgops_id')})"
        )


@dataclass(frozen=True)
class Link:
    name: str
    child: int
    parent: int
    columns: Sequence[str]
    referenced: Sequence[str]
    action: str
    collations: Sequence[str | None]  # the parent's, where the child has another
    equals: str = "="
    cleared: Sequence[str] = ()  # the columns that SET NULL or SET DEFAULT changes
    partition: str | None = None  # if it refers to only this partition of the parent
    condition: str = "true"  # what a child must also meet, for a link that --follow gives with a WHERE
    condition_columns: Sequence[str] = ()
    is_period: bool = False  # whether its last columns are ranges that overlap, as in a PERIOD key
    follows_updates: bool = True  # whether a parent that has children can get another key
    is_declared: bool = True
    is_indexed: bool = True
    is_scalar: bool = False  # whether its values are known to be no arrays
    is_folded: bool = False  # whether a parent with few children through it is staged in their stead

    @property
    def updates(self) -> bool:
        return self.action in (SET_NULL, SET_DEFAULT)

    @property
    def assignments(self) -> str:
        value = "NULL" if self.action == SET_NULL else "DEFAULT"
        return ", ".join(f"{identifier(name)} = {value}" for name in self.cleared)

    @property
    def _child_values(self) -> list[str]:
        return [
            f"c.{identifier(name)}" + (f" COLLATE {collation}" if collation else "")
            for name, collation in zip(self.columns, self.collations, strict=True)
        ]

    @property
    def child_values(self) -> str:
        return ", ".join(self._child_values)

    @property
    def parent_values(self) -> str:
        return ", ".join(f"p.{identifier(name)}" for name in self.referenced)

    @property
    def parent_filter(self) -> str:
        if self.partition is None:
            return "true"
        return f"p.tableoid IN (SELECT relid FROM pg_partition_tree({literal(self.partition)}))"

    @property
    def join(self) -> str:
        return f"{self.same('p')} AND {self.restriction}"

    @property
    def restriction(self) -> str:
        return f"{self.parent_filter} AND {self.condition}"

    def same(self, parent: str) -> str:
        operators = [self.equals] * (len(self.columns) - 1) + ["&&" if self.is_period else self.equals]
        pairs = zip(self.referenced, operators, self._child_values, strict=True)
        return " AND ".join(
            f"{parent}.{identifier(other)} {operator} {own}" for other, operator, own in pairs
        )

    @property
    def lookup(self) -> str:
        """The join, for finding one parent's children by index.

        If a few parents have most of the children, the statistics would have each parent scan the table. A range
        has a fixed, small estimate.
        """
        if self.is_period or not self.equals.rstrip(")").endswith("="):
            return self.join
        ranges = (
            f"{own} {self.equals.replace('=', operator)} p.{identifier(other)}"
            for own, other in zip(self._child_values, self.referenced, strict=True)
            for operator in (">=", "<=")
        )
        return " AND ".join([self.join, *ranges])

    def has_parent_in(self, parents: str, where: str, *, by_index: bool) -> str:
        """A condition on `c`. `parents` is a FROM item, and `where` chooses among its rows."""
        if self.is_period:
            return f"EXISTS (SELECT FROM {parents} p WHERE {where} AND {self.join})"
        values = f"SELECT {self.parent_values} FROM {parents} p WHERE {where} AND {self.parent_filter}"
        if by_index and len(self.columns) == 1 and self.is_indexed and self.is_scalar:
            # Unlike a join, this can only be a scan of the child's index.
            values = f"ARRAY({values})"
        return f"({self.child_values}) {self.equals} ANY ({values}) AND {self.condition}"

    def has_child_in(self, children: str, where: str) -> str:
        """The same for `p`."""
        if self.is_period:
            return f"EXISTS (SELECT FROM {children} c WHERE {where} AND {self.join})"
        values = f"SELECT {self.child_values} FROM {children} c WHERE {where} AND {self.condition}"
        return f"({self.parent_values}) {self.equals} ANY ({values}) AND {self.parent_filter}"


@dataclass(frozen=True)
class Graph:
    tables: Sequence[GraphTable]
    links: Sequence[Link]

    @property
    def groups(self) -> list[list[int]]:
        """The tables whose rows are deleted, by group, parents first."""
        found: dict[int, list[int]] = {}
        for place, table in enumerate(self.tables):
            if table.is_deleted:
                found.setdefault(table.group, []).append(place)
        return [found[group] for group in sorted(found)]

    @property
    def has_cycles(self) -> bool:
        return any(map(self.links_within, self.groups))

    @property
    def ids_depend_on_settings(self) -> bool:
        return any(column.type not in _PLAIN_TYPES for table in self.tables for column in table.id_columns)

    def above(self, place: int) -> set[int]:
        """The tables whose deleted rows lead to this one's."""
        found = {link.parent for link in self.links if link.child == place and link.action != BLOCK}
        while (
            more := {link.parent for link in self.links if link.child in found and link.action == DELETE}
            - found
        ):
            found |= more
        return found

    def links_within(self, group: Sequence[int]) -> list[Link]:
        return [link for link in self.links if link.child in group and link.parent in group]

    def part_of(self, link: Link) -> int:
        """Staged rows are of several parts: one for each table's deletes, and then one for each link's updates."""
        return len(self.tables) + self.links.index(link)

    def link_of(self, part: int) -> Link | None:
        return self.links[part - len(self.tables)] if part >= len(self.tables) else None

    def place_of(self, part: int) -> int:
        link = self.link_of(part)
        return link.child if link else part

    def table_of(self, part: int) -> GraphTable:
        return self.tables[self.place_of(part)]

    def has_parent_among(self, link: Link, parents: Iterable[str], *, by_index: bool = True) -> str:
        parent = self.tables[link.parent]
        return link.has_parent_in(parent.source, parent.among("p", parents), by_index=by_index)
