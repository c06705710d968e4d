"""Finds a write's indirect changes, through foreign key actions and generated columns."""

from dataclasses import dataclass

from bgops.db.session import Row, Session
from bgops.statement import tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

_SETTING = "nd"  # SET NULL, SET DEFAULT
_CASCADE = "c"


@dataclass(frozen=True)
class Action:
    """What a foreign key does to the rows that refer to a written one."""

    key: Row
    deletes: bool
    sets: set[str]


def set_off(session: Session, facts: Facts, write: Node) -> list[Action]:
    """Returns the foreign key actions that the write triggers, directly or through other actions."""
    deletes = write.tag == "DeleteStmt" or any(
        when.commandType == "CMD_DELETE" for when in write.items("mergeWhenClauses")
    )
    found: list[Action] = []
    pending = [(sorted(facts.reach[write.relation]), deletes, assigned(session, facts, write))]
    while pending:
        tables, deletes, changed = pending.pop()
        for key in facts.look_up(session, "catalog.references", tables=tables):
            sets = set(key["cleared"]) if deletes and key["on_delete"] in _SETTING else set()
            if key["on_update"] in _SETTING + _CASCADE and changed & set(key["referenced"]):
                sets |= set(key["columns"])
            sets = with_generated(session, facts, key["child"], sets)
            action = Action(key, deletes and key["on_delete"] == _CASCADE, sets)
            if (action.deletes or action.sets) and action not in found:
                found.append(action)
                pending.append(([key["child"]], action.deletes, action.sets))
    return found


def tables_written(session: Session, facts: Facts) -> frozenset[int]:
    """Every table that the statement or its foreign keys' actions write."""
    own = [facts.reach[write.relation] for write in facts.shape.writes]
    children = {
        action.key["child"] for write in facts.shape.writes for action in set_off(session, facts, write)
    }
    return frozenset(children).union(*own)


def assigned(session: Session, facts: Facts, write: Node) -> set[str]:
    """The columns that the write sets in its own table."""
    return with_generated(session, facts, facts.tables[write.relation].oid, tree.assigned(write))


def with_generated(session: Session, facts: Facts, table: int, columns: set[str]) -> set[str]:
    generated = facts.look_up(session, "catalog.generated_columns", table=table) if columns else []
    return columns | {column["name"] for column in generated if columns & set(column["sources"])}
