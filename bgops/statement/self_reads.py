"""Finds the ways in which a later batch could see what an earlier one wrote."""

from collections.abc import Iterator

from bgops.db.session import Session
from bgops.statement import actions, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node


def find(session: Session, facts: Facts) -> Iterator[str]:
    for write in facts.shape.writes:
        yield from mentions(facts, write)
        yield from _through_foreign_keys(session, facts, write)
        if write.tag in ("UpdateStmt", "MergeStmt") and write.relation is not facts.walked:
            yield from _repeated_updates(facts, write)


def mentions(facts: Facts, write: Node) -> Iterator[str]:
    target = facts.tables[write.relation].label
    for mention, table in facts.tables.items():
        both_insert = write.tag == "InsertStmt" and mention.parent and mention.parent.tag == "InsertStmt"
        if (
            mention is not write.relation
            and not both_insert
            and facts.reach[mention] & facts.reach[write.relation]
        ):
            through = "" if table.label == target else f" through {table.label}"
            yield f"the statement writes {target} and reads it again{through}"


def _through_foreign_keys(session: Session, facts: Facts, write: Node) -> Iterator[str]:
    acting = actions.set_off(session, facts, write)
    # What a write inside WITH returns is read by the rest of the statement; the main RETURNING is not.
    passes_rows_on = write is not facts.shape.root
    read = _names_read(facts.shape.root)
    whole_row = {
        tree.visible_name(write.relation),
        *(["*", *_old_and_new(write)] if passes_rows_on else []),
    } & read
    for action in acting:
        key, name, child = action.key, action.key["name"], action.key["child"]
        if child not in facts.reach[write.relation]:
            # If the rows are looked up by their only foreign key, they change only together with the row that
            # reads them.
            ways = {
                other.key["name"]
                for other in acting
                if other.key["child"] == child and not other.key["inherited"]
            }
            mentioned = any(child in reach for reach in facts.reach.values())
            if mentioned and (len(ways) > 1 or not read >= set(key["columns"])):
                yield f"the statement reads {key['child_label']}, which the foreign key {name} changes as it runs"
        elif seen := action.sets if whole_row else action.sets & read:
            yield f"the statement reads {', '.join(sorted(seen))}, which the foreign key {name} sets as it runs"
        elif action.deletes and passes_rows_on:
            yield f"the foreign key {name} would delete later batches' rows before RETURNING could return them"


def _old_and_new(write: Node) -> list[str]:
    """From PostgreSQL 18, RETURNING has these names for the whole row."""
    options = write.returningClause.items("options") if write.returningClause else []
    return ["old", "new", *(option.value for option in options)]


def _names_read(root: Node) -> set[str]:
    discarded = root.returningClause
    names = set()
    for column in root.find("ColumnRef"):
        if not (discarded and column.is_within(discarded)):
            *qualifiers, name = column.words("fields")
            names |= {name, *qualifiers[-1:]} if name == "*" else {name}
    for join in root.find("JoinExpr"):
        names.update(join.words("usingClause"))
    return names


def _repeated_updates(facts: Facts, write: Node) -> Iterator[str]:
    """Finds rows that several batches would update. A single statement would update each only once."""
    target, changed = write.relation, tree.assigned(write)
    columns = facts.tables[target].columns

    def own(expression: Node) -> str | None:
        name = tree.column_of(expression, target)
        return name if name in (*columns, "*", tree.visible_name(target)) else None

    def reads_changed(node: Node) -> bool:
        return any(own(c) in (*changed, "*", tree.visible_name(target)) for c in node.find("ColumnRef"))

    terms = tree.conjuncts(write.whereClause or write.joinCondition)
    joined = {
        _walked_column(facts, write, other)
        for term in terms
        if term.tag == "A_Expr" and term.kind == "AEXPR_OP" and term.words("name") == ["="]
        for mine, other in ((term.lexpr, term.rexpr), (term.rexpr, term.lexpr))
        if mine and other and own(mine) and own(mine) not in changed and not own(other)
    }
    if not facts.has_heirs and any(index.unique and joined >= set(index.names) for index in facts.indexes):
        return
    if (
        write.tag == "MergeStmt"
        or write is not facts.shape.root
        or any(reads_changed(assignment) for assignment in write.targetList)
        or any(reads_changed(term) and not all(map(own, term.find("ColumnRef"))) for term in terms)
    ):
        yield (
            f"several batches may match one row of {facts.tables[target].label}, as the join is not on a unique "
            f"key of {facts.table.label}, and the write to it would repeat"
        )


def _walked_column(facts: Facts, write: Node, expression: Node) -> str | None:
    """Returns the walked table's column that an expression refers to, directly or through one plain query."""
    scope = facts.shape.scope
    if scope is write:
        name = tree.column_of(expression, facts.walked)
        return name if name in facts.table.columns else None
    for item in tree.sources(write):
        cte = tree.cte_named_by(item) if item.tag == "RangeVar" else None
        renamed = (item.alias and item.alias.colnames) or (cte and cte.aliascolnames)
        if (cte.ctequery if cte else item.subquery) is scope and not renamed:
            name = tree.column_of(expression, item)
            outputs = scope.returningClause.exprs if scope.returningClause else scope.items("targetList")
            plain = {tree.column_of(output.val, facts.walked) for output in outputs if not output.name}
            return name if name in facts.table.columns and {name, "*"} & plain else None
    return None
