"""Finds the ways in which a later batch could see what an earlier one wrote."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from bgops.db.session import Row, Session
from bgops.statement import actions, joins, names, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node


def find(session: Session, facts: Facts) -> Iterator[str]:
    for write in facts.shape.writes:
        yield from mentions(facts, write)
        yield from _through_foreign_keys(session, facts, write)
        if write.tag in ("UpdateStmt", "MergeStmt") and write.relation is not facts.walked:
            yield from _repeated_updates(facts, write)


def depends_on_own_writes(facts: Facts, changed: Collection[str]) -> bool:
    """Whether a row that is evaluated once the others have been written can get another answer because of that."""
    root, scope = facts.shape.root, facts.shape.scope
    tied = joins.tied_to(facts, facts.walked)
    others = [each for each in facts.other_mentions if each not in tied]
    if not others:
        return False
    if scope.tag == "UpdateStmt":
        read = {column for each in others for column in names.columns_read(facts, root, each)}
        is_hidden = any(map(facts.renames_columns, others))
        return is_hidden or not read.isdisjoint({names.WHOLE_ROW, *changed})
    # A duplicate is still a duplicate once others are gone. The lowest few, or those below the average, are other rows.
    ranks = {"min", "max", "row_number", "rank", "dense_rank"}
    has_window = any(call.over for call in root.find("FuncCall"))
    keeps_the_rest = any(each.words("name") in (["<"], ["<="]) for each in root.find("A_Expr"))
    return (
        any(select.limitCount or select.limitOffset for select in root.find("SelectStmt"))
        or not ranks.issuperset(facts.calls(root, "aggregate"))
        or (has_window and keeps_the_rest)
    )


def mentions(facts: Facts, write: Node) -> Iterator[str]:
    target = facts.tables[write.relation].label
    # Such an UPDATE cannot be staged. Others can, which also protects a row that changes while its batch waits for it.
    passes_rows_on = (
        write.tag == "UpdateStmt" and write is facts.shape.scope and write is not facts.shape.root
    )
    for mention, table in facts.tables.items():
        both_insert = write.tag == "InsertStmt" and mention.parent and mention.parent.tag == "InsertStmt"
        if (
            mention is not write.relation
            and not both_insert
            and tree.is_evaluated(mention)
            and not (passes_rows_on and _reads_only_its_own_row(facts, mention))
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
    # A row that is reached through its only foreign key changes together with the row that reads it.
    tied = joins.tied_to(facts, write.relation, only_ways([action.key for action in acting]))
    tied -= {facts.walked} - {write.relation}
    for action in acting:
        key, name, child = action.key, action.key["name"], action.key["child"]
        if child not in facts.reach[write.relation]:
            if any(
                child in facts.reach[each]
                for each in facts.tables
                if each not in tied and tree.is_evaluated(each)
            ):
                yield f"the statement reads {key['child_label']}, which the foreign key {name} changes as it runs"
        elif seen := action.sets if whole_row else action.sets & read:
            yield f"the statement reads {', '.join(sorted(seen))}, which the foreign key {name} sets as it runs"
        elif action.deletes and passes_rows_on:
            yield f"the foreign key {name} would delete later batches' rows before RETURNING could return them"


def only_ways(keys: Sequence[Row]) -> list[Row]:
    """Those of the foreign keys whose child has no other among them."""
    ways = Counter(
        child for child, _ in {(key["child"], key["name"]) for key in keys if not key["inherited"]}
    )
    return [key for key in keys if ways[key["child"]] <= 1]


def _old_and_new(write: Node) -> list[str]:
    """From PostgreSQL 18, RETURNING has these names for the whole row."""
    options = write.returningClause.items("options") if write.returningClause else []
    return ["old", "new", *(option.value for option in options)]


def _names_read(root: Node) -> set[str]:
    discarded = root.returningClause
    read = set()
    for column in root.find("ColumnRef"):
        if not (discarded and column.is_within(discarded)):
            *qualifiers, name = column.words("fields")
            read |= {name, *qualifiers[-1:]} if name == "*" else {name}
    for join in root.find("JoinExpr"):
        read.update(join.words("usingClause"))
    return read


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
    equated = {
        column: other
        for sides in map(tree.equated_columns, terms)
        for mine, other in ((sides, sides[::-1]) if sides else ())
        if (column := own(mine)) and column not in changed and not own(other) and _walked_column(facts, other)
    }
    joined = {_walked_column(facts, other) for other in equated.values()}
    if not facts.has_heirs and any(index.unique and joined >= set(index.names) for index in facts.indexes):
        if not _inserts_what_it_joins_on(facts, write, equated):
            yield f"the MERGE inserts other values into {facts.tables[target].label} than those that it joins on"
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


def _walked_column(facts: Facts, expression: Node) -> str | None:
    found = names.origin(facts, expression)
    return found.column if found and found.item is facts.walked else None


def _inserts_what_it_joins_on(facts: Facts, merge: Node, joined: dict[str, Node]) -> bool:
    """Otherwise a row that one batch inserts could match a later batch's source row."""
    for when in merge.items("mergeWhenClauses"):
        if when.commandType == "CMD_INSERT":
            named = [each.name for each in when.items("targetList")] or facts.tables[merge.relation].columns
            inserted = dict(zip(named, when.items("values"), strict=False))
            for column, source in joined.items():
                value = inserted.get(column)
                # In WHEN NOT MATCHED, a bare name can only be the source's.
                if (
                    value is None
                    or value.tag != "ColumnRef"
                    or value.words("fields")[-1] != source.words("fields")[-1]
                ):
                    return False
    return True


def _reads_only_its_own_row(facts: Facts, mention: Node) -> bool:
    """Whether a mention in a WITH query is only ever joined to the walked row, on a unique key."""
    query = next(node for node in mention.ancestors() if node.tag in tree.QUERIES)
    clauses = ("groupClause", "havingClause", "distinctClause", "limitCount", "limitOffset")
    is_row_by_row = not any(query.items(clause) for clause in clauses) and not any(
        call.over or facts.calls(call, "aggregate") for call in query.find("FuncCall")
    )
    cte = query.parent
    if not (is_row_by_row and cte and cte.tag == "CommonTableExpr") or facts.tables[mention] != facts.table:
        return False
    keys = [set(index.names) for index in facts.indexes if index.unique and not facts.has_heirs]
    found = [_joined_to_walked(facts, reference, mention) for reference in tree.references_to(cte)]
    return all(any(key <= joined for key in keys) for joined in found)


def _joined_to_walked(facts: Facts, item: Node, mention: Node) -> set[str]:
    query = next(node for node in item.ancestors() if node.tag in tree.QUERIES)
    inner = [join for join in item.ancestors() if join.jointype == "JOIN_INNER" and join.is_within(query)]
    terms = [
        term for each in (query.whereClause, *(join.quals for join in inner)) for term in tree.conjuncts(each)
    ]
    return {
        column
        for sides in map(tree.equated_columns, terms)
        for mine, other in ((sides, sides[::-1]) if sides else ())
        if (column := _walked_column(facts, other))
        and names.origin(facts, mine) == names.Meaning(mention, column)
        and names.meanings(facts, mine)[0].item is item
    }
