"""The application keeps writing while a file runs. The aim is the result that the file would give at its very end."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from bgops.db.quoting import identifier
from bgops.ddl import effects
from bgops.ddl.changes import Change, is_write
from bgops.ddl.keeping import Fill, KeepFilled
from bgops.ddl.pieces import BATCHES, Piece, are_together
from bgops.ddl.survey import Known
from bgops.statement import moves, shape, spans, tree
from bgops.statement.source import Clauses
from bgops.statement.tree import Node


def join_moves(pieces: list[Piece]) -> None:
    """A copy that is followed by the same rows' DELETE becomes one statement."""
    for copy, delete in list(pairwise(pieces)):
        if copy.kind == delete.kind == BATCHES and (
            text := moves.as_one(copy.change.text, delete.change.text)
        ):
            copy.change = Change(copy.change.id, copy.change.written, text, copy.change.settings)
            copy.ids, copy.writes = [*copy.ids, *delete.ids], [*copy.writes, *delete.writes]
            pieces.remove(delete)


@dataclass
class _Kept:
    piece: Piece
    fill: Fill


@dataclass
class _Keeper:
    alive: dict[Known, list[_Kept]] = field(default_factory=dict)
    # The new columns that a trigger can no longer work out from the start.
    spoiled: set[tuple[Known, str]] = field(default_factory=set)
    # For each fill that reads only its own row, the piece that it is kept true until.
    until: dict[Piece, Piece] = field(default_factory=dict)

    def before(self, piece: Piece, fill: Fill | None) -> Iterator[Piece]:
        for table, kept in list(self.alive.items()):
            ended = {
                name for each in kept if _disturbs(piece, fill, table, each) for name in each.fill.values
            }
            while (
                more := {
                    name for each in kept if ended & each.fill.values.keys() for name in each.fill.values
                }
                - ended
            ):
                ended |= more
            self.spoiled |= {(table, name) for name in ended}
            if ended:
                self.until |= {each.piece: piece for each in kept if ended & each.fill.values.keys()}
                yield self.replacing(
                    piece, table, [each for each in kept if not ended & each.fill.values.keys()]
                )
        if fill and piece.table and not any((piece.table, name) in self.spoiled for name in fill.values):
            yield self.replacing(piece, piece.table, [*self.alive.get(piece.table, ()), _Kept(piece, fill)])
        elif piece.table and piece.change.node.tag == "UpdateStmt":
            self.spoiled |= {(piece.table, name) for name in tree.assigned(piece.change.node)}

    def replacing(self, piece: Piece, table: Known, kept: list[_Kept]) -> Piece:
        until_now, self.alive[table] = self.alive.get(table, []), kept
        name = [*until_now, *kept][0].piece.table_name
        return piece.own(
            keeps=KeepFilled(name, [e.fill for e in kept], [e.fill for e in until_now]), table=table
        )


def keep_filled(pieces: list[Piece], allowed: Collection[str]) -> None:
    """Adds the triggers that keep new columns filled, and refuses a file that could still lose a late write."""
    keeper, arranged = _Keeper(), list[Piece]()
    for place, piece in enumerate(pieces):
        if piece.is_own:
            arranged.append(piece)
            continue
        # In the file's last transaction, nothing is left for a trigger to do.
        is_last = piece.is_quick and are_together(pieces[place:])
        own = list(keeper.before(piece, None if is_last else _as_fill(piece)))
        piece.is_bound |= bool(own) and piece.is_quick
        arranged += [*own, piece]
        kept = keeper.alive.get(piece.table, []) if piece.table else []
        if (
            piece.table
            and kept
            and piece.change.action in ("AT_ColumnDefault", "drop default")
            and not is_last
        ):
            arranged.append(keeper.replacing(piece, piece.table, kept))
    for table, kept in list(keeper.alive.items()):
        if kept:
            arranged.append(keeper.replacing(pieces[-1], table, []))
            arranged[-1].is_attached, arranged[-1].is_done = False, False
    pieces[:] = arranged
    if "late-writes" not in allowed:
        _require_no_loss(pieces, keeper.until)


def _as_fill(piece: Piece) -> Fill | None:
    change, table = piece.change, piece.table
    if change.node.tag != "UpdateStmt" or table is None or table.is_new or change.has_placeholder:
        return None
    found = shape.read(change.text)
    root, source, columns = found.root, found.source, tree.assigned(found.root)
    references = [
        each
        for part in (*root.targetList, *found.filter, *tree.sources(root))
        for each in part.find("ColumnRef")
    ]
    if (
        not columns <= piece.added.keys()
        or root.withClause
        or any(each.indirection or each.val.tag == "MultiAssignRef" for each in root.targetList)
        or sum(each.relname == root.relation.relname for each in tree.tables(root)) > 1
        or any(_reads_what_it_sets(each, root, columns) for each in references)
    ):
        return None
    clauses = Clauses.of(source, root)
    return Fill(
        alias=identifier(tree.visible_name(root.relation)),
        values={
            each.name: "DEFAULT"
            if each.val.tag == "SetToDefault"
            else source.text(*spans.of_assigned_value(source, root, each))
            for each in root.targetList
        },
        sources=source.text(clauses.sources + 1, clauses.where),
        where=shape.unmarked(source.text(clauses.where + 1, clauses.returning)),
        words=sorted({each.words("fields")[-1] for each in references} | _joined_names(root)),
        before={name: piece.added[name] for name in columns},
        statement=shape.template(source.text(0, clauses.returning)),
        is_lookup=len(tree.tables(root)) > 1,
    )


def _joined_names(root: Node) -> set[str]:
    return {name for join in root.find("JoinExpr") for name in join.words("usingClause")}


def _reads_what_it_sets(reference: Node, root: Node, columns: Collection[str]) -> bool:
    fields, own = reference.words("fields"), tree.visible_name(root.relation)
    is_null_test = reference.parent is not None and reference.parent.nulltesttype == "IS_NULL"
    # In a subquery, a bare name is most likely of that query's own table.
    is_inner = len(fields) == 1 and any(
        each.tag == "SelectStmt" and each.fromClause for each in reference.ancestors()
    )
    is_set = tree.column_of(reference, root.relation) in columns and not is_null_test and not is_inner
    return is_set or fields in ([own], [own, "*"])


def _disturbs(piece: Piece, own: Fill | None, table: Known, kept: _Kept) -> bool:
    """Whether the piece changes something that the fill reads or writes. `own` is the piece as a fill, if it is one."""
    change, fill = piece.change, kept.fill
    used = {*fill.words, *fill.values}
    if any(piece.may_write(each) for each in kept.piece.tables if each is not table):
        return True
    if effects.is_opaque(change):
        return piece.may_write(table)
    if table in piece.writes:
        assigned = {name for write in change.node.find(*tree.WRITES) for name in tree.assigned(write)}
        return bool(assigned & (used - fill.values.keys() if own else used))
    if not effects.is_destructive(change):
        return False
    names = {
        each.name for each in (*effects.dropped(change), *effects.renamed(change)) if each.kind != "column"
    }
    is_on_its_table = piece.table in kept.piece.tables and (change.command or change.node.subname)
    return bool(names & kept.piece.change.words or (is_on_its_table and effects.changed_names(change) & used))


def _copied_words(piece: Piece) -> set[str] | None:
    """The names that a statement takes values from, if it writes any that it has read."""
    node = piece.change.node
    if piece.is_own or not (is_write(piece.change) or node.tag == "CreateTableAsStmt" or node.intoClause):
        return None
    if any(node.find("DeleteStmt")) and node.tag != "UpdateStmt":
        return None
    return {word for each in node.find("ColumnRef") for word in each.words("fields")[-1:]} | _joined_names(
        node
    )


def _require_no_loss(pieces: Sequence[Piece], kept_until: dict[Piece, Piece]) -> None:
    for start, copy in enumerate(pieces):
        if (words := _copied_words(copy)) is None:
            continue
        is_update = copy.change.node.tag == "UpdateStmt"
        sources = [each for each in copy.tables if not each.is_new and (is_update or each is not copy.table)]
        since = copy
        if copy in kept_until and len(copy.tables) == 1:
            since = kept_until[copy]
        for piece in pieces[start + 1 :]:
            is_safe = pieces.index(piece) < pieces.index(since) or are_together(
                pieces[pieces.index(since) : pieces.index(piece) + 1]
            )
            if (
                not piece.is_own
                and not piece.is_done
                and not is_safe
                and (lost := _destroyed(piece, copy, sources, words))
            ):
                raise piece.change.refusal(
                    f"it destroys {lost}, which line {copy.change.written.line} copies, so what the application writes "
                    "in between would be lost; do this in a later file, once nothing writes there any more, or give "
                    "--allow late-writes if nothing does now"
                )


def _destroyed(piece: Piece, copy: Piece, sources: Sequence[Known], words: Collection[str]) -> str | None:
    others = [each for each in sources if each is not copy.table]
    for dropped in effects.dropped(piece.change):
        if dropped.kind == "table" and (
            table := next((each for each in others if each in piece.tables), None)
        ):
            return table.label
        is_read = dropped.name in words or "*" in words
        if dropped.kind == "column" and piece.table and piece.table in sources and is_read:
            # Neither a column that the file has added itself, nor one that the copy only changes, is a source.
            is_target = piece.table is copy.table and tree.assigned(copy.change.node) == {dropped.name}
            if dropped.name not in piece.added and not is_target:
                return f"{piece.table.label}.{dropped.name}"
    deletes = piece.change.node.tag == "TruncateStmt" or any(piece.change.node.find("DeleteStmt"))
    if deletes and copy.change.node.tag != "UpdateStmt" and copy.table not in piece.tables:
        return next((f"rows of {each.label}" for each in others if each in piece.writes), None)
    return None
