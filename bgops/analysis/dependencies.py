"""Records the tables that a step depends on.

Each table is described before anything else is read about it. A migration that commits while the step is being compiled
then makes the description out of date, so the step is compiled again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from bgops.db.catalog import Table, find_table
from bgops.db.session import Session
from bgops.statement import names, tree
from bgops.statement.facts import Facts
from bgops.statement.shape import Shape
from bgops.statement.tree import Node
from bgops.steps.dependencies import Dependencies, Mention, TableState, describe


class Recorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._named: dict[str, Table] = {}
        self._states: dict[int, TableState] = {}
        self._columns: set[tuple[int, str]] = set()

    def find(self, name: str) -> Table:
        """Looks up a name that the user has given, which must go on meaning this table."""
        if name not in self._named:
            self._named[name] = find_table(self._session, name)
            self.watch([self._named[name].oid])
        return self._named[name]

    def name_column(self, table: Table, column: str) -> None:
        """Notes a column that an option names."""
        self._columns.add((table.oid, column))

    def find_all(self, found: Shape) -> None:
        for mention in tree.tables(found.root):
            self.find(tree.sql_name(mention))

    def watch(self, tables: Collection[int]) -> None:
        if new := set(tables) - self._states.keys():
            self._states |= {each.oid: each for each in describe(self._session, new)}

    def watch_reach(self, facts: Facts, written: Iterable[int]) -> None:
        """What lies behind views, and what foreign keys write. A partition counts as part of its table."""
        reached = set(written).union(*facts.reach.values())
        if reached - self._states.keys():
            self.watch([row["oid"] for row in self._session.rows("catalog.topmost", tables=sorted(reached))])

    def dependencies(self, facts: Facts) -> Dependencies:
        named, by_position = _columns_used(facts)
        mentions = [
            Mention(
                name,
                table.oid,
                table.schema,
                table.name,
                [
                    column
                    for column in table.columns
                    if column in named[name] or (table.oid, column) in self._columns
                ],
                table.columns if name in by_position else (),
            )
            for name, table in self._named.items()
        ]
        return Dependencies(mentions, list(self._states.values()))


def _columns_used(facts: Facts) -> tuple[defaultdict[str, set[str]], set[str]]:
    """By table, the columns that the statement names. Also the tables whose columns it takes by their order."""
    root = facts.shape.root
    named: defaultdict[str, set[str]] = defaultdict(set)
    by_position, expanded, passed_on = set[str](), set[str](), set[str]()
    for reference in root.find("ColumnRef"):
        for meaning in names.meanings(facts, reference):
            if meaning.item not in facts.tables:
                passed_on.add(meaning.column)
            elif meaning.column != names.WHOLE_ROW:
                named[tree.sql_name(meaning.item)].add(meaning.column)
            else:
                expanded.add(tree.sql_name(meaning.item))
                if _is_inserted(reference, facts):
                    by_position.add(tree.sql_name(meaning.item))
    for name in expanded:
        named[name] |= passed_on
    for write in facts.shape.writes:
        listed = {column.name for column in write.items("cols")}
        named[tree.sql_name(write.relation)] |= tree.assigned(write) | listed
        if write.tag == "InsertStmt" and not listed:
            by_position.add(tree.sql_name(write.relation))
    for join in root.find("JoinExpr"):
        left, right = (
            {column for item in names.leaves(side) for column in names.columns(facts, item)}
            for side in (join.larg, join.rarg)
        )
        for item in facts.tables.keys() & set(names.leaves(join)):
            named[tree.sql_name(item)] |= left & right if join.isNatural else set(join.words("usingClause"))
    return named, by_position


def _is_inserted(star: Node, facts: Facts) -> bool:
    inserts = any(write.tag == "InsertStmt" for write in facts.shape.writes)
    return inserts and not any(node.tag == "SubLink" for node in star.ancestors())
