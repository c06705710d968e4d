"""What the catalog knows about the names in a statement."""

from dataclasses import dataclass, field

from bgops.db.catalog import Index, Table, find_table, indexes
from bgops.db.queries import query
from bgops.db.session import Row, Session
from bgops.statement import tree
from bgops.statement.shape import Shape
from bgops.statement.tree import Node


@dataclass(frozen=True)
class Facts:
    shape: Shape
    walked: Node
    tables: dict[Node, Table]
    reach: dict[Node, frozenset[int]]  # the relations whose rows each mention stands for
    functions: dict[str, Row]
    indexes: list[Index]
    has_heirs: bool
    _answers: dict[str, list[Row]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def table(self) -> Table:
        return self.tables[self.walked]

    @property
    def calls_own_volatile(self) -> bool:
        return any(each["volatile"] and not each["built_in"] for each in self.functions.values())

    @property
    def other_mentions(self) -> list[Node]:
        """The other places where the statement names the walked table."""
        own = self.reach[self.walked]
        return [each for each in self.tables if each is not self.walked and self.reach[each] & own]

    def renames_columns(self, mention: Node) -> bool:
        return self.tables[mention].kind == "v" or bool(mention.alias and mention.alias.colnames)

    def look_up(self, session: Session, name: str, /, **values: object) -> list[Row]:
        """The rows of a catalog query. It is sent once, however many checks of this statement ask for it."""
        text = query(name, **values)
        if text not in self._answers:
            self._answers[text] = session.run(text).rows
        return self._answers[text]

    def calls(self, node: Node, quality: str, *, nested: bool = True) -> list[str]:
        """The functions and operators below the node that are `aggregate`, say, or `volatile`."""
        names = (_called(call) for call in node.find("FuncCall", "A_Expr", nested=nested))
        return [name for name in names if self.functions.get(name, {}).get(quality)]


def _called(call: Node) -> str:
    return call.words("funcname" if call.tag == "FuncCall" else "name")[-1]


def gather(session: Session, shape: Shape, walked: Node) -> Facts:
    mentions = tree.tables(shape.root)
    by_name = {name: find_table(session, name) for name in {tree.sql_name(table) for table in mentions}}
    tables = {mention: by_name[tree.sql_name(mention)] for mention in mentions}
    reach = {
        mention: frozenset(session.value("catalog.reach", table=table.oid, only=not mention.inh))
        for mention, table in tables.items()
    }
    functions = session.rows(
        "catalog.functions",
        functions=sorted({_called(call) for call in shape.root.find("FuncCall")}),
        operators=sorted({_called(call) for call in shape.root.find("A_Expr")}),
    )
    return Facts(
        shape=shape,
        walked=walked,
        tables=tables,
        reach=reach,
        functions={row["name"]: row for row in functions},
        indexes=indexes(session, tables[walked], only=not walked.inh),
        has_heirs=bool(walked.inh and session.value("catalog.has_heirs", table=tables[walked].oid)),
    )
