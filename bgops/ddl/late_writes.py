"""The application keeps writing while a file runs. The aim is the result that the file would give at its very end."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from bgops.db.quoting import identifier
from bgops.ddl import effects
from bgops.ddl.changes import Change
from bgops.ddl.fills import Fill
from bgops.ddl.keeping import KeepFilled
from bgops.ddl.pieces import BATCHES, Piece, are_together
from bgops.ddl.survey import Known
from bgops.statement import moves, shape, spans, tree
from bgops.statement.source import Clauses, Source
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
    until: dict[Piece, Piece] = field(default_factory=dict)

    def before(self, piece: Piece, fill: Fill | None) -> Iterator[Piece]:
        for table, kept in list(self.alive.items()):
            ending = _with_those_sharing_columns(
                [each for each in kept if _disturbs(piece, fill, table, each)], kept
            )
            if ending:
                self.spoiled |= {(table, name) for each in ending for name in each.fill.values}
                self.until |= {each.piece: piece for each in ending}
                yield self.replacing(piece, table, [each for each in kept if each not in ending])
        if fill and piece.table and not any((piece.table, name) in self.spoiled for name in fill.values):
            yield self.replacing(piece, piece.table, [*self.alive.get(piece.table, ()), _Kept(piece, fill)])
        elif piece.table and piece.change.node.tag == "UpdateStmt":
            self.spoiled |= {(piece.table, name) for name in tree.assigned(piece.change.node)}

    def replacing(self, piece: Piece, table: Known, kept: list[_Kept]) -> Piece:
        until_now, self.alive[table] = self.alive.get(table, []), kept
        name = [*until_now, *kept][0].piece.table_name
        return piece.own(
            KeepFilled(name, [each.fill for each in kept], [each.fill for each in until_now]), table
        )


def _with_those_sharing_columns(ending: list[_Kept], kept: Sequence[_Kept]) -> list[_Kept]:
    """A trigger works a column out from all of its fills, or not at all."""
    columns = {name for each in ending for name in each.fill.values}
    found = [each for each in kept if columns & each.fill.values.keys()]
    return found if len(found) == len(ending) else _with_those_sharing_columns(found, kept)


def keep_filled(pieces: list[Piece]) -> dict[Piece, Piece]:
    """Adds the triggers that keep new columns filled. Returns, for each such fill, the piece that it is kept until."""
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
            last = keeper.replacing(pieces[-1], table, [])
            last.is_attached, last.is_done = False, False
            keeper.until |= {each.piece: last for each in kept}
            arranged.append(last)
    pieces[:] = arranged
    return keeper.until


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
        or any(each.indirection for each in root.targetList)
        or root.relation.relname in piece.also_reads
        or sum(each.relname == root.relation.relname for each in tree.tables(root)) > 1
        or any(_reads_what_it_sets(each, root, columns) for each in references)
    ):
        return None
    clauses = Clauses.of(source, root)
    return Fill(
        alias=identifier(tree.visible_name(root.relation)),
        values={each.name: _assigned_value(source, root, each) for each in root.targetList},
        sources=source.text(clauses.sources + 1, clauses.where),
        where=shape.unmarked(source.text(clauses.where + 1, clauses.returning)),
        words=sorted({each.words("fields")[-1] for each in references} | joined_names(root)),
        before={name: piece.added[name] for name in columns},
        statement=shape.template(source.text(0, clauses.returning)),
        is_lookup=len(tree.tables(root)) > 1,
    )


def _assigned_value(source: Source, root: Node, target: Node) -> str:
    if target.val.tag == "SetToDefault":
        return "DEFAULT"
    if target.val.tag != "MultiAssignRef":
        return source.text(*spans.of_assigned_value(source, root, target))
    # In `(a, b) = (1, 2)`, the row begins after the list's bracket and the equals sign.
    start = max(source.level(source.place(target))) + 3
    start += source.tokens[start].kind == "ROW"
    row = source.text(start, source.closing(start) + 1)
    query = row if target.val.source.tag == "SubLink" else f"(VALUES {row})"
    names = ", ".join(f"v{number + 1}" for number in range(target.val.ncolumns))
    return f"(SELECT v{target.val.colno} FROM {query} AS bgops_values ({names}))"


def joined_names(root: Node) -> set[str]:
    return {name for join in root.find("JoinExpr") for name in join.words("usingClause")}


def _reads_what_it_sets(reference: Node, root: Node, columns: Collection[str]) -> bool:
    fields, own = reference.words("fields"), tree.visible_name(root.relation)
    parent = reference.parent or reference
    # A batch may meet a row that the trigger has filled. In these places, reading the column then does no harm.
    is_harmless = (
        parent.nulltesttype == "IS_NULL"
        or (parent.tag == "CoalesceExpr" and parent.args[0] is reference and parent.parent in root.targetList)
        or (
            not tree.sources(root)
            and any(each in root.items("whereClause") for each in [reference, *reference.ancestors()])
        )
    )
    # In a subquery, a bare name is most likely of that query's own table.
    is_inner = len(fields) == 1 and any(
        each.tag == "SelectStmt" and each.fromClause for each in reference.ancestors()
    )
    is_set = tree.column_of(reference, root.relation) in columns and not is_harmless and not is_inner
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
