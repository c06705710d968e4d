"""Refuses a file that copies data and then destroys the source, as what the application writes in between is lost."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.db.routines import names_in
from bgops.ddl import effects
from bgops.ddl.changes import is_write
from bgops.ddl.late_writes import joined_names
from bgops.ddl.pieces import Piece, are_together
from bgops.ddl.survey import Known
from bgops.statement import tree
from bgops.statement.tree import Node

_EVERY = "*"
_DESTROYED_BY_CODE = re.compile(
    r"\b(?:drop(?:\s+column|\s+table)?(?:\s+if\s+exists)?|truncate(?:\s+table)?)\s+([^\s;,]+)", re.IGNORECASE
)


@dataclass
class _Copy:
    piece: Piece
    sources: dict[Known, set[str]]  # the names that it may have read of each table
    safe_until: int  # up to this place in the file, a trigger keeps it true

    def reads(self, table: Known | None, column: str) -> bool:
        return table in self.sources and not self.sources[table].isdisjoint((column, _EVERY))

    @property
    def others(self) -> list[Known]:
        return [each for each in self.sources if each is not self.piece.table]


def require_none(pieces: Sequence[Piece], kept_until: Mapping[Piece, Piece]) -> None:
    copies: list[_Copy] = []
    for place, piece in enumerate(pieces):
        if piece.is_own:
            continue
        for copy in copies:
            is_safe = (
                piece.is_done or place < copy.safe_until or are_together(pieces[copy.safe_until : place + 1])
            )
            if not is_safe and (lost := _destroyed(piece, copy)):
                raise piece.change.refusal(
                    f"it destroys {lost}, which line {copy.piece.line} copies, so what the application writes "
                    "in between would be lost; do this in a later file, once nothing writes there any more, or give "
                    "--allow late-writes if nothing does now"
                )
            _follow_rename(piece, copy)
        if sources := _sources(piece, copies):
            is_kept = piece in kept_until and len(piece.tables) == 1
            copies.append(_Copy(piece, sources, pieces.index(kept_until[piece]) if is_kept else place))


def _sources(piece: Piece, earlier: Sequence[_Copy]) -> dict[Known, set[str]]:
    """What the statement takes values from. A column that the file has filled stands for what it was filled from."""
    node = piece.change.node
    is_update = node.tag == "UpdateStmt"
    is_copy = is_write(piece.change) or node.tag == "CreateTableAsStmt" or node.intoClause
    if not is_copy or (not is_update and any(node.find("DeleteStmt"))):
        return {}
    words = (
        {each.words("fields")[-1] for each in node.find("ColumnRef")} | joined_names(node) | piece.also_reads
    )
    # A table's name can stand for its whole row, but not the name of the table that the rows go to.
    written = (
        [] if is_update else [node.relation, *(each for each in piece.change.mentions if each.field == "rel")]
    )
    read = [each for each in piece.change.mentions if each not in written]
    if words.intersection(map(tree.visible_name, read)) - piece.also_reads:
        words.add(_EVERY)
    for copy in earlier:
        if (
            copy.piece.table is piece.table
            and words & tree.assigned(copy.piece.change.node) & piece.added.keys()
        ):
            words.update(*copy.sources.values())
    if is_update and len(tree.assigned(node)) == 1:
        words -= tree.assigned(node)
    return {
        each: set(words)
        for each in piece.tables
        if not each.is_new and (is_update or each is not piece.table)
    }


def _follow_rename(piece: Piece, copy: _Copy) -> None:
    node = piece.change.node
    if piece.table and node.renameType == "OBJECT_COLUMN" and copy.reads(piece.table, node.subname):
        copy.sources[piece.table].add(node.newname)


def _destroyed(piece: Piece, copy: _Copy) -> str | None:
    change, node, table = piece.change, piece.change.node, piece.table
    columns = [each.name for each in effects.dropped(change) if each.kind == "column"] + _erased(node)
    for column in columns:
        if table and copy.reads(table, column) and column not in piece.added:
            return f"{table.label}.{column}"
    if effects.is_opaque(change):
        named = names_in(" ".join(_DESTROYED_BY_CODE.findall(change.text)))
        for each in copy.sources:
            is_dropped = each in copy.others and each.name in named
            if is_dropped or (each.name in change.words and any(copy.reads(each, name) for name in named)):
                return f"some of {each.label}"
    is_replaced = node.renameType == "OBJECT_TABLE" and table is copy.piece.table
    for each in copy.others:
        if any(one.kind == "table" for one in effects.dropped(change)) and each in piece.tables:
            return each.label
        if is_replaced and node.newname in [one.relname for one in copy.piece.change.mentions]:
            return f"the name of {node.newname}"
        deletes = node.tag == "TruncateStmt" or any(node.find("DeleteStmt"))
        if deletes and each in piece.writes and copy.piece.change.node.tag != "UpdateStmt":
            return f"rows of {each.label}"
    return None


def _erased(node: Node) -> list[str]:
    """The columns that an UPDATE empties, or takes a JSON key out of."""

    def erases(value: Node) -> bool:
        if value.tag == "A_Expr":
            removes = value.words("name") in (["-"], ["#-"]) and value.rexpr.tag in ("A_Const", "A_ArrayExpr")
            return removes and any(each.sval for each in value.rexpr.find("A_Const"))
        return not any(value.find("ColumnRef", "FuncCall", "SubLink"))

    return [each.name for each in node.targetList if erases(each.val)] if node.tag == "UpdateStmt" else []
