"""Finds what a statement must evaluate only once, because each batch would get another answer."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bgops.db import routines
from bgops.db.catalog import find_table
from bgops.db.quoting import identifier, name_parts
from bgops.db.routines import Text, Trigger, names_of
from bgops.db.session import Session
from bgops.statement import actions, names, self_reads, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

SEES_WRITES = "so later batches would see earlier ones' writes"


@dataclass(frozen=True)
class Once:
    self_reads: Sequence[str]  # the causes that the statement and its foreign keys show
    hidden: Sequence[str]  # those that lie in triggers, functions or chance
    functions: frozenset[str]  # that read a table which the operation writes
    columns: frozenset[str]  # of the walked table, which it reads and triggers change
    tables: frozenset[int]  # that it reads, and in which triggers change what it reads

    @property
    def causes(self) -> list[str]:
        return [*self.self_reads, *self.hidden]


def find_once(
    session: Session,
    facts: Facts,
    written: Collection[int],
    trigger_writes: Mapping[str, Sequence[str]],
) -> Once:
    """`trigger_writes` has the tables that triggers write, each with the verbs."""
    hidden, columns, tables = list(_chance(session, facts)), set[str](), set[int]()
    by_triggers = set[int]()
    for name, verbs in trigger_writes.items():
        if not session.value("catalog.exists", name=name):
            continue
        table = find_table(session, name)
        family = set(session.value("catalog.reach", table=table.oid, only=False))
        by_triggers |= family
        found = routines.triggers(session, {*written, *family})
        updated = set[str]()
        if "UPDATE" in verbs:
            updated = Text.of_triggers(session, found).may_update(names_of(session, family), table.columns)
            updated = actions.with_generated(session, facts, table.oid, updated)
        is_walked = bool(family & facts.reach[facts.walked])
        if _is_affected(facts, family, verbs, updated):
            blamed = " or ".join(map(str, routines.writers(session, found, table.oid))) or "a function"
            hidden.append(f"{blamed} writes {table.label}, which the statement reads, {SEES_WRITES}")
            tables |= family
            columns |= updated if is_walked else set()
    reading = dict(_reading_routines(session, facts, {*written, *by_triggers}))
    hidden += [
        f"{what} may read a table that the operation writes, {SEES_WRITES}" for what in reading.values()
    ]
    shown = [f"{cause}, {SEES_WRITES}" for cause in self_reads.find(session, facts)]
    return Once(shown, hidden, frozenset(reading), frozenset(columns), frozenset(tables))


def foreseen_writes(
    session: Session, fired: Sequence[Trigger], read: Collection[int]
) -> dict[str, list[str]]:
    """Which of the tables that are read these triggers write, by their source. A conditional one may show it late."""
    text = Text.of_triggers(session, fired)
    return {
        row["full_name"]: verbs
        for row in session.rows("catalog.topmost", tables=sorted(read))
        if (verbs := text.verbs_on({name_parts(row["full_name"], "a table", (2,))[1]}))
    }


def _is_affected(facts: Facts, family: set[int], verbs: Sequence[str], updated: set[str]) -> bool:
    root, scope = facts.shape.root, facts.shape.scope
    mentions = [each for each in facts.tables if tree.is_read(each) and facts.reach[each] & family]
    # A row that a trigger has deleted is gone either way, unless it was also to be read.
    is_only_written = mentions == [scope.relation] and scope is root
    if mentions and ("INSERT" in verbs or ("DELETE" in verbs and not is_only_written)):
        return True
    read = {name for join in root.find("JoinExpr") for name in join.words("usingClause")}
    for mention in mentions:
        if facts.renames_columns(mention):
            return bool(updated)
        read |= names.columns_read(facts, root, mention)
    # The walk reads the key, and the order of two writes to one column decides what it holds.
    if facts.walked in mentions:
        read |= {name for index in facts.indexes if index.unique for name in index.names}
        read |= tree.assigned(scope) if scope.relation is facts.walked else set()
    return bool(updated if names.WHOLE_ROW in read else updated & read)


def stable_routines(session: Session, facts: Facts) -> Iterator[tuple[str, str, Text]]:
    """The user's functions that see the database as it was when the statement began, and its views."""
    for name, function in sorted(facts.functions.items()):
        if not function["built_in"] and not function["volatile"]:
            yield name, f"the function {name}()", Text.of(session, f"{identifier(name)}()")
    for view in {table.name: table for table in facts.tables.values() if table.kind == "v"}.values():
        yield view.label, f"the view {view.label}", Text.of(session, identifier(view.name))


def _reading_routines(session: Session, facts: Facts, written: Collection[int]) -> Iterator[tuple[str, str]]:
    for name, what, text in stable_routines(session, facts):
        if written and text.may_read(names_of(session, written)):
            yield name, what


def _chance(session: Session, facts: Facts) -> Iterator[str]:
    """A volatile call for each of the walked rows belongs in its batch. One that does not depend on them does not."""
    root, again = facts.shape.root, "so each batch would get other values"
    if facts.shape.marker is None:
        return  # A pasted INSERT is looked at again once it has a range.
    for item in root.find("SelectStmt", "RangeFunction", "RangeTableSample", "RangeVar"):
        is_view = item in facts.tables and facts.tables[item].kind == "v"
        may_vary = is_view or item.tag == "RangeTableSample" or facts.calls(item, "volatile")
        if not (may_vary and tree.is_evaluated(item) and names.stands_alone(facts, item)) or _reads_walked(
            facts, item
        ):
            continue
        if is_view:
            if Text.of(session, identifier(facts.tables[item].name)).calls_volatile:
                yield f"the view {facts.tables[item].label} calls a volatile function, {again}"
        elif item.tag == "RangeTableSample":
            if not item.repeatable:
                yield f"TABLESAMPLE has no REPEATABLE, {again}"
        elif called := facts.calls(item, "volatile"):
            yield f"a subquery or WITH query calls {called[0]}(), which is volatile, {again}"


def _reads_walked(facts: Facts, node: Node) -> bool:
    ctes = [
        cte for each in node.find("RangeVar") if (cte := tree.cte_named_by(each)) and not each.is_within(cte)
    ]
    return facts.walked.is_within(node) or any(_reads_walked(facts, cte) for cte in set(ctes))
