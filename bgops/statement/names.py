"""Works out which FROM item a column name means, as the server would."""

from collections.abc import Iterator
from dataclasses import dataclass

from bgops.statement import tree
from bgops.statement.facts import Facts
from bgops.statement.tree import QUERIES, Node

SYSTEM_COLUMNS = ("ctid", "xmin", "xmax", "cmin", "cmax", "tableoid")
WHOLE_ROW = "*"
# Stands in a list of columns for any that cannot be told without the server, such as a function's.
_UNKNOWN = ""


@dataclass(frozen=True)
class Meaning:
    item: Node
    column: str
    is_certain: bool = True  # false if a nearer item has unknown columns, one of which may be meant instead


def meanings(facts: Facts, reference: Node) -> list[Meaning]:
    """What a ColumnRef reads. A bare `*` has a meaning for each item, and an output column's name has none."""
    *qualifiers, name = reference.words("fields")
    is_certain = True
    for query, items in _scopes(reference):
        if qualifiers:
            if found := [item for item in items if _is_named(facts, item, qualifiers)]:
                return [Meaning(found[0], name)]
        elif name == WHOLE_ROW:
            return [Meaning(item, name) for item in items]
        elif _names_an_output(query, reference):
            return []
        elif found := [item for item in items if name in columns(facts, item)]:
            return [Meaning(item, name, is_certain) for item in found]
        else:
            is_certain &= not any(_UNKNOWN in columns(facts, item) for item in items)
    rows = (item for _, items in _scopes(reference) for item in items if item_name(item) == name)
    return [Meaning(item, WHOLE_ROW, is_certain) for item in rows if not qualifiers][:1]


def columns_read(facts: Facts, node: Node, item: Node) -> set[str]:
    """The item's columns that anything below the node may read."""
    references = node.find("ColumnRef")
    return {found.column for each in references for found in meanings(facts, each) if found.item is item}


def from_items(query: Node) -> list[Node]:
    """The target of a write and the items of its FROM, with joins taken apart."""
    return [leaf for item in query.items("relation") + tree.sources(query) for leaf in leaves(item)]


def leaves(item: Node) -> Iterator[Node]:
    if item.tag == "JoinExpr":
        yield from leaves(item.larg)
        yield from leaves(item.rarg)
    else:
        yield item.relation if item.tag == "RangeTableSample" else item


def item_name(item: Node) -> str | None:
    if item.alias:
        return str(item.alias.aliasname)
    call = next(item.find("FuncCall"), None) if item.tag == "RangeFunction" else None
    return call.words("funcname")[-1] if call else item.relname


def columns(facts: Facts, item: Node) -> list[str]:
    own = _own_columns(facts, item)
    renamed = item.alias.words("colnames") if item.alias else []
    if _UNKNOWN in own and renamed:
        return [*renamed, _UNKNOWN]
    return [*renamed, *own[len(renamed) :], *(SYSTEM_COLUMNS if item in facts.tables else ())]


def _own_columns(facts: Facts, item: Node) -> list[str]:
    if item in facts.tables:
        return list(facts.tables[item].columns)
    if item.tag == "RangeSubselect":
        return output_names(facts, item.subquery)
    if item.tag == "RangeVar" and (cte := tree.cte_named_by(item)):
        renamed = cte.words("aliascolnames")
        own = [_UNKNOWN] if item.is_within(cte) else output_names(facts, cte.ctequery)
        return [*renamed, *([_UNKNOWN] if _UNKNOWN in own else []), *own[len(renamed) :]]
    return [_UNKNOWN]


def output_names(facts: Facts, query: Node) -> list[str]:
    """The names of a query's output columns. One that cannot be told is empty."""
    while query.larg:
        query = query.larg
    if query.valuesLists:
        return [f"column{n + 1}" for n in range(len(query.valuesLists[0].items("items")))]
    return [name for output in _outputs(query) for name in names_of_output(facts, output)]


def names_of_output(facts: Facts, output: Node) -> list[str]:
    value: Node = output.val
    while value.tag == "TypeCast":
        value = value.arg
    if output.name:
        return [output.name]
    if value.tag == "FuncCall":
        return value.words("funcname")[-1:]
    if value.tag != "ColumnRef":
        return ["?column?" if value.tag in ("A_Const", "A_Expr") else _UNKNOWN]
    if (name := value.words("fields")[-1]) != WHOLE_ROW:
        return [name]
    expanded = [each for found in meanings(facts, value) for each in columns(facts, found.item)]
    return [each for each in expanded if each not in SYSTEM_COLUMNS]


def origin(facts: Facts, expression: Node) -> Meaning | None:
    """The table's column that an expression is, directly or through queries that pass it on unchanged."""
    found = meanings(facts, expression) if expression.tag == "ColumnRef" else []
    return _traced(facts, found[0].item, found[0].column) if len(found) == 1 and found[0].is_certain else None


def _traced(facts: Facts, item: Node, column: str) -> Meaning | None:
    if item.alias and item.alias.colnames:
        return None
    if item in facts.tables:
        return Meaning(item, column)
    cte = tree.cte_named_by(item) if item.tag == "RangeVar" else None
    query = cte.ctequery if cte and not cte.aliascolnames else item.subquery
    for output in _outputs(query) if query and not query.larg else ():
        if output.val.tag == "ColumnRef" and output.val.words("fields")[-1] == WHOLE_ROW:
            having = [
                each.item for each in meanings(facts, output.val) if column in columns(facts, each.item)
            ]
            if having:
                return _traced(facts, having[0], column) if len(having) == 1 else None
        elif names_of_output(facts, output) == [column]:
            return origin(facts, output.val)
    return None


def _is_named(facts: Facts, item: Node, qualifiers: list[str]) -> bool:
    """One FROM can have tables of the same name from two schemas."""
    in_schema = len(qualifiers) == 1 or (item in facts.tables and facts.tables[item].schema == qualifiers[-2])
    return in_schema and item_name(item) == qualifiers[-1]


def _outputs(query: Node) -> list[Node]:
    if query.tag != "SelectStmt":
        return list(query.returningClause.exprs) if query.returningClause else []
    return query.items("targetList")


def _scopes(reference: Node) -> Iterator[tuple[Node, list[Node]]]:
    """The enclosing queries whose items the reference can see, innermost first."""
    is_hidden = False
    for node in reference.ancestors():
        if node.tag in QUERIES:
            is_source = node.tag == "InsertStmt" and node.selectStmt and reference.is_within(node.selectStmt)
            if not (is_hidden or is_source):
                yield node, from_items(node)
            is_hidden = False
        elif node.tag == "CommonTableExpr" or (node.tag == "RangeSubselect" and not node.lateral):
            is_hidden = True


def _names_an_output(query: Node, reference: Node) -> bool:
    is_sorted_by = any(each.node is reference for each in query.items("sortClause"))
    name = reference.words("fields")[-1]
    return is_sorted_by and (bool(query.larg) or any(each.name == name for each in query.items("targetList")))


def output_origins(facts: Facts, query: Node) -> list[Meaning | None]:
    """The `origin` of each output column. The list ends early where a star's columns cannot be told."""
    found: list[Meaning | None] = []
    for output in _outputs(query):
        if output.val.tag != "ColumnRef" or output.val.words("fields")[-1] != WHOLE_ROW:
            found.append(origin(facts, output.val))
            continue
        for each in meanings(facts, output.val):
            if _UNKNOWN in (own := columns(facts, each.item)):
                return found
            found += [_traced(facts, each.item, name) for name in own if name not in SYSTEM_COLUMNS]
    return found


def stands_alone(facts: Facts, node: Node, item: Node | None = None) -> bool:
    """Whether it reads no column from outside itself, other than that item's."""
    found = (each for reference in node.find("ColumnRef") for each in meanings(facts, reference))
    return all(each.item is item or each.item.is_within(node) for each in found)
