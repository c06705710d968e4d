"""A file often repairs a column and then constrains it. Rows that come in between are repaired when they are found."""

from collections.abc import Sequence

from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.ddl.changes import Change
from bgops.ddl.online import Repair
from bgops.ddl.pieces import Piece
from bgops.statement import shape, tree


def add_repairs(session: Session, pieces: Sequence[Piece]) -> None:
    for place, piece in enumerate(pieces):
        last = _last_writer(piece, pieces[:place]) if piece.step else None
        if piece.step and last and not last.is_silent and _is_safe_to_repeat(session, last.change):
            found = shape.read(last.change.text)
            qualifier = identifier(tree.visible_name(found.root.relation))
            piece.step.repair = Repair(shape.template(found.runnable()[0]), qualifier)


def _last_writer(constraint: Piece, earlier: Sequence[Piece]) -> Piece | None:
    """It passes over an UPDATE of columns that have nothing to do with the constraint or its repair."""
    passed = set[str]()
    for each in reversed(earlier):
        if constraint.table is None or not each.may_write(constraint.table):
            continue
        if each.table_name != constraint.table_name:
            return None
        assigned = tree.assigned(each.change.node) if each.change.node.tag == "UpdateStmt" else set()
        if not assigned or assigned & constraint.words:
            return None if passed & each.words else each
        passed |= assigned
    return None


def _is_safe_to_repeat(session: Session, change: Change) -> bool:
    node = change.node
    if (
        node.tag not in ("UpdateStmt", "DeleteStmt")
        or node.withClause
        or node.returningClause
        or change.has_placeholder
    ):
        return False
    called = sorted({call.words("funcname")[-1] for call in node.find("FuncCall")})
    is_volatile = any(
        row["volatile"] for row in session.rows("catalog.functions", functions=called, operators=[])
    )
    if any(each.limitCount or each.limitOffset for each in node.find("SelectStmt")):
        return False
    if node.tag == "DeleteStmt":
        return not is_volatile
    columns, terms = tree.assigned(node), tree.conjuncts(node.whereClause)
    if any(
        each.nulltesttype == "IS_NULL" and {tree.column_of(each.arg, node.relation)} == columns
        for each in terms
    ):
        return True
    deciding = [each.val for each in node.targetList]
    first = deciding[0]
    if first.tag == "CoalesceExpr" and {tree.column_of(first.args[0], node.relation)} == columns:
        deciding = first.args[1:]
    deciding += terms if tree.sources(node) else []
    read = {reference.words("fields")[-1] for each in deciding for reference in each.find("ColumnRef")}
    return not is_volatile and read.isdisjoint(columns)
