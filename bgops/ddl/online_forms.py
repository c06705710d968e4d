"""The step that does a statement's work without keeping writers out, if there is one."""

from typing import Any

from bgops.ddl.changes import Change, Written, constraint_span, name_span
from bgops.ddl.index import PRIMARY, IndexStep
from bgops.ddl.online import OnlineStep
from bgops.ddl.validate import Reference, ValidateStep
from bgops.statement import tree
from bgops.statement.tree import Node

KEYS = {"CONSTR_UNIQUE": "UNIQUE", "CONSTR_PRIMARY": PRIMARY}
CHECKED = (*KEYS, "CONSTR_CHECK", "CONSTR_FOREIGN")


def of_statement(text: str, line: int) -> OnlineStep | None:
    change = Change("", Written(line, "", text), text)
    return online_form(change, tree.sql_name(change.node.relation)) if change.node.relation else None


def online_form(change: Change, table: str) -> OnlineStep | None:
    node, command, made = change.node, change.command, change.definition
    shared: dict[str, Any] = {"text": change.text, "line": change.written.line, "tables": [table]}
    if node.tag == "IndexStmt":
        return IndexStep(
            **shared,
            name=node.idxname,
            definition=change.clause,
            is_unique=bool(node.unique),
            tablespace=node.tableSpace,
            if_not_exists=bool(node.if_not_exists),
        )
    if command and change.action == "AT_ValidateConstraint":
        return ValidateStep(**shared, name=command.name)
    if command and change.action == "AT_SetNotNull":
        return ValidateStep(**shared, column=command.name, only=not node.relation.inh)
    if made and change.action == "AT_AddConstraint":
        return _for_constraint(change, made, shared)
    return None


def _for_constraint(change: Change, made: Node, shared: dict[str, Any]) -> OnlineStep | None:
    if made.skip_validation or made.indexname or made.without_overlaps:
        return None
    start, stop = constraint_span(change.source, made)
    clause = change.source.text(start + (2 if made.conname else 0), stop)
    if made.contype in KEYS:
        return IndexStep(
            **shared,
            name=made.conname,
            definition=clause,
            is_unique=True,
            constraint=KEYS[made.contype],
            key=made.words("keys"),
            tablespace=made.indexspace,
        )
    if made.contype == "CONSTR_NOTNULL":
        return ValidateStep(**shared, column=made.words("keys")[0], only=bool(made.is_no_inherit))
    if made.contype not in CHECKED:
        return None
    step = ValidateStep(
        **shared,
        name=made.conname,
        clause=clause,
        referring=made.words("fk_attrs"),
        only=bool(made.is_no_inherit),
    )
    if made.pktable:
        step.tables, source = [*step.tables, tree.sql_name(made.pktable)], change.source
        after = name_span(source, made.pktable)[1]
        actions = source.text(source.closing(after) + 1 if made.pk_attrs else after, stop)
        step.reference = Reference(
            made.words("pk_attrs"),
            actions,
            made.words("fk_del_set_cols"),
            bool(made.deferrable and not made.initdeferred),
        )
    return step
