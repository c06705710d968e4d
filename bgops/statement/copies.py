"""An INSERT ... SELECT or a MERGE that was pasted as it is: where a range could go, and how to stage its rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from bgops.db.quoting import identifier
from bgops.errors import InvalidStatement
from bgops.statement import names, spans, tree
from bgops.statement.facts import Facts
from bgops.statement.shape import MARKER
from bgops.statement.source import OPEN, Source, Span, with_prefix
from bgops.statement.tree import Node


@dataclass(frozen=True)
class Insert:
    """The text of an INSERT, cut around its SELECT."""

    prefix: str  # its WITH clause
    into: str
    select: str
    on_conflict: str


def with_ranges(facts: Facts) -> Iterator[tuple[str, Node]]:
    """The statement with a range on each table that might drive it, and that table."""
    source, root = facts.shape.source, facts.shape.root
    query = root.selectStmt or root.sourceRelation
    if query.tag == "RangeVar" and query in facts.tables:
        start = source.place(query)
        start -= source.tokens[start - 1].kind == "ONLY"
        span = start, next(place for place in source.level(start) if source.tokens[place].kind == "ON")
        name = identifier(tree.visible_name(query))
        yield source.edited([(span, f"(SELECT * FROM {source.text(*span)} WHERE {MARKER}) AS {name}")]), query
        return
    select = query.subquery if query.tag == "RangeSubselect" else query
    if select.tag != "SelectStmt" or not select.targetList or not select.fromClause:
        return
    if select.targetList[0].location < 0:  # `TABLE name`, which has no place for a WHERE
        return
    keyword = source.place(select.targetList[0])
    depth = source.tokens[keyword].depth
    while source.tokens[keyword].kind != "SELECT" or source.tokens[keyword].depth > depth:
        keyword -= 1
    end = spans.end_of_where(source, keyword)
    where = next((n for n in source.level(keyword) if n < end and source.tokens[n].kind == "WHERE"), end)
    condition = MARKER + (f" AND ({source.text(where + 1, end)})" if where < end else "")
    text = f"{source.text(0, where)} WHERE {condition} {source.text(end, len(source.tokens))}"
    yield from ((text, item) for item in names.from_items(select) if item in facts.tables)


def cut(facts: Facts) -> Insert:
    source, root = facts.shape.source, facts.shape.root
    start, stop = select_span(source, root)
    end = next((n for n in source.level(start) if source.tokens[n].kind == "RETURNING"), source.end(start))
    prefix, keyword = with_prefix(source, root)
    return Insert(prefix, source.text(keyword, start), source.text(start, stop), source.text(stop, end))


def target_columns(facts: Facts, insert: Node) -> list[str]:
    return [column.name for column in insert.items("cols")] or list(facts.tables[insert.relation].columns)


def untyped_outputs(facts: Facts, select: Node, count: int) -> list[int]:
    """The positions of bare strings and NULLs. An INSERT reads those as the column's type, but a subquery as text."""
    outputs = select.items("targetList")
    widths = [len(names.names_of_output(facts, output)) for output in outputs]
    stars = [n for n, output in enumerate(outputs) if _is_star(output.val)]
    # Only the server knows how many columns a function's star stands for, so those after the last star count back.
    return [
        count - len(outputs) + n if stars and n > stars[-1] else sum(widths[:n])
        for n, output in enumerate(outputs)
        if output.val.tag == "A_Const" and (output.val.sval or output.val.isnull)
    ]


def _is_star(value: Node) -> bool:
    return any(part.tag == "A_Star" for part in value.items("fields") + value.items("indirection"))


def require_selecting(insert: Node) -> None:
    if not insert.selectStmt or insert.selectStmt.valuesLists:
        raise InvalidStatement(
            "an INSERT of VALUES has no table to read in batches; run it as it is, or give an INSERT ... SELECT, "
            "an UPDATE or a DELETE"
        )


def select_span(source: Source, insert: Node) -> Span:
    tokens = source.tokens
    starts = (
        place
        for place in source.level(source.place(insert.relation))
        if tokens[place].kind in (OPEN, "SELECT", "WITH", "TABLE", "VALUES")
    )
    start = next(starts)
    if insert.cols:
        start = next(starts)
    ends = (
        n for n in source.level(start) if tokens[n].kind == "RETURNING" or spans.is_on_conflict(source, n)
    )
    return start, next(ends, source.end(start))
