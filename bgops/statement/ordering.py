"""Refuses an ORDER BY that decides the result, because batches would sort only their own rows."""

from bgops.db.catalog import Index
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.statement import names
from bgops.statement.facts import Facts
from bgops.statement.flow import Flow
from bgops.statement.tree import Node


def sorted_queries(facts: Facts, flow: Flow) -> list[Node]:
    """The queries that sort a batch's rows."""
    return [query for query in facts.shape.root.find("SelectStmt") if query.sortClause and flow.fed(query)]


def keeps_order(facts: Facts, flow: Flow, key: Index | None) -> bool:
    return all(key and _is_key_order(facts, query, key) for query in sorted_queries(facts, flow))


def require_order_is_kept(session: Session, facts: Facts, flow: Flow, key: Index | None) -> None:
    if keeps_order(facts, flow, key):
        return
    for insert in facts.shape.root.find("InsertStmt"):
        if decided := decided_by_order(session, facts, insert):
            raise InvalidStatement(
                f"ORDER BY decides {decided}, and each batch would sort only its own rows; leave it out if the "
                "order does not matter, name the sorted columns with --key, or give a plain INSERT ... SELECT"
            )


def decided_by_order(session: Session, facts: Facts, insert: Node) -> str | None:
    table = facts.tables[insert.relation]
    if insert.onConflictClause:
        return "which of several conflicting rows is kept"
    given = [column.name for column in insert.items("cols")]
    if not given and insert.selectStmt:
        given = list(table.columns[: len(names.output_names(facts, insert.selectStmt))])
    is_numbered = "nextval" in facts.functions or insert.override == "OVERRIDING_USER_VALUE"
    if is_numbered or session.value("catalog.generates_values", table=table.oid, given=given):
        return f"the values that {table.label} generates for its new rows"
    return None


def _is_key_order(facts: Facts, query: Node, key: Index) -> bool:
    """Batches come in the order of the key, so that order is kept."""
    is_ascending = all(each.sortby_dir in ("SORTBY_DEFAULT", "SORTBY_ASC") for each in query.sortClause)
    is_plain = all(
        column.own_collation and column.default_order and not column.descending for column in key.columns
    )
    sorted_by = [names.origin(facts, each.node) for each in query.sortClause]
    return (
        is_ascending
        and is_plain
        and all(a == names.Meaning(facts.walked, b) for a, b in zip(sorted_by, key.names, strict=False))
        and (len(sorted_by) >= len(key.names))
    )
