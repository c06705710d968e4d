"""Traces a batch's rows through the statement, and refuses it if batches would change the result.

Batches give the same result as the single statement only if each write is driven by the batch's rows, one row
at a time. A query is *fed* if its rows come from the batch's rows. Anything that combines several fed rows,
or returns rows when there are none, would give a different answer in batches.
"""

from bgops.errors import InvalidStatement
from bgops.statement import names, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

_CLAUSES = {
    "groupClause": "GROUP BY",
    "havingClause": "HAVING",
    "distinctClause": "DISTINCT",
    "limitCount": "LIMIT",
    "limitOffset": "OFFSET",
}
_KEPT_WHOLE = {"JOIN_LEFT": ("larg",), "JOIN_RIGHT": ("rarg",), "JOIN_FULL": ("larg", "rarg")}


def _per_batch(what: str) -> InvalidStatement:
    return InvalidStatement(
        f"{what} would see one batch's rows at a time, not all of them; "
        "write the plain rows to a table, and compute from that afterwards"
    )


def _repeats(what: str) -> InvalidStatement:
    return InvalidStatement(
        f"{what} would repeat with every batch; run that part once by itself, or join it to the batch's rows"
    )


class Flow:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._fed: dict[Node, bool] = {}

    def check(self) -> None:
        shape = self._facts.shape
        try:
            self.fed(shape.root)
            unfed = [write for write in shape.writes or [shape.root] if not self.fed(write)]
        except RecursionError:  # hundreds of WITH queries, each reading the one before
            raise InvalidStatement(tree.TOO_DEEP) from None
        for write in unfed:
            if write.tag == "InsertStmt" and shape.scope.tag == "DeleteStmt" and write.returningClause:
                raise InvalidStatement(
                    "the INSERT does not depend on the batch's rows, so it would repeat with every batch; to move "
                    "rows, delete them first: WITH moved AS (DELETE ... RETURNING *) INSERT ... SELECT ... FROM moved"
                )
            name = f" on {self._facts.tables[write.relation].label}" if write.relation else ""
            raise _repeats(f"the {tree.verb(write)}{name}, which does not depend on the batch's rows,")

    def fed(self, query: Node) -> bool:
        if query not in self._fed:
            self._fed[query] = False  # what a recursive query sees of itself
            self._fed[query] = self._follow(query)
        return self._fed[query]

    def _follow(self, query: Node) -> bool:
        if query.tag == "InsertStmt":
            fed = bool(query.selectStmt) and self.fed(query.selectStmt)
        elif query.larg:
            fed = self._follow_set_operation(query)
        else:
            fed = self._follow_sources(query)
        inputs = fed + self._semi_joins(query)
        if inputs > 1:
            raise _per_batch("reading the batch's rows twice in one query")
        if inputs:
            self._require_row_by_row(query)
        return bool(inputs)

    def _follow_set_operation(self, query: Node) -> bool:
        sides = [self.fed(query.larg), self.fed(query.rarg)]
        if any(sides) and not (query.op == "SETOP_UNION" and query.all):
            raise _per_batch(f"{query.op.removeprefix('SETOP_')}, which compares rows as DISTINCT does,")
        if any(sides) and not all(sides):
            raise _repeats("the other side of UNION ALL")
        return all(sides)

    def _follow_sources(self, query: Node) -> bool:
        inputs = sum(self._inputs(item) for item in query.items("relation") + tree.sources(query))
        if inputs > 1:
            raise _per_batch("a join of the batch's rows with themselves")
        return bool(inputs)

    def _inputs(self, item: Node) -> int:
        """How many times the batch's rows enter through this FROM item."""
        if item.tag == "JoinExpr":
            sides = {side: self._inputs(item.values[side]) for side in ("larg", "rarg")}
            if any(sides.values()) and not all(sides[side] for side in _KEPT_WHOLE.get(item.jointype, ())):
                raise _repeats("the unmatched rows of the outer join")
            return sum(sides.values())
        if item.tag == "RangeTableSample":
            return self._inputs(item.relation)
        if item.tag == "RangeSubselect":
            return self.fed(item.subquery)
        if item.tag == "RangeVar" and (cte := tree.cte_named_by(item)):
            return self.fed(cte.ctequery)
        return item is self._facts.walked

    def _semi_joins(self, query: Node) -> int:
        """Counts fed subqueries. Only `IN` and `EXISTS` ANDed into a write's filter are safe in batches."""
        fed = [link for link in query.find("SubLink", nested=False) if self.fed(link.subselect)]
        for link in fed:
            if (
                query.tag == "SelectStmt"
                or link.subLinkType not in ("EXISTS_SUBLINK", "ANY_SUBLINK")
                or link not in tree.conjuncts(query.whereClause)
            ):
                raise InvalidStatement(
                    "a subquery over the batch's rows would see one batch at a time, and the write around it "
                    "would repeat; join to those rows in FROM or USING instead"
                )
        return len(fed)

    def _require_row_by_row(self, query: Node) -> None:
        for field, clause in _CLAUSES.items():
            if query.items(field):
                raise _per_batch(clause)
        # The order decides which of several conflicting rows is kept.
        conflict = query.parent and query.parent.onConflictClause
        if query.sortClause and conflict and conflict.action == "ONCONFLICT_NOTHING":
            raise _per_batch("ORDER BY before ON CONFLICT DO NOTHING")
        if any(call.over for call in query.find("FuncCall", nested=False)):
            raise _per_batch("a window function")
        if aggregates := self._facts.calls(query, "aggregate", nested=False) or self._outer_aggregates(query):
            raise _per_batch(f"the aggregate {aggregates[0]}()")
        if any(query.find("JsonArrayAgg", "JsonObjectAgg", nested=False)):
            raise _per_batch("a JSON aggregate")
        if any(lock.waitPolicy == "LockWaitSkip" for lock in query.items("lockingClause")):
            raise InvalidStatement(
                "SKIP LOCKED would pass over rows permanently; leave it out, as bgops retries locked rows"
            )
        if any(w.matchKind == "MERGE_WHEN_NOT_MATCHED_BY_SOURCE" for w in query.items("mergeWhenClauses")):
            raise _repeats("WHEN NOT MATCHED BY SOURCE")

    def _outer_aggregates(self, query: Node) -> list[str]:
        """An aggregate in a subquery belongs to the query around it, if it reads only that query's columns."""
        facts, own, found = self._facts, set(names.from_items(query)), []
        for call in query.find("FuncCall") if query.tag == "SelectStmt" else ():
            name = call.words("funcname")[-1]
            if not call.over and facts.functions.get(name, {}).get("aggregate"):
                read = [names.meanings(facts, reference) for reference in call.find("ColumnRef")]
                if read and all(each and each[0].is_certain and each[0].item in own for each in read):
                    found.append(name)
        return found
