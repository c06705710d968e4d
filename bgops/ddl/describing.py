"""What the user is told about a file before it runs."""

from collections.abc import Collection, Iterator, Sequence

from bgops.db.session import Session
from bgops.ddl import effects
from bgops.ddl.pieces import BATCHES, Piece
from bgops.statement import tree
from bgops.units import format_duration

# For a rough idea of how long the long steps take.
_ROWS_A_SECOND = {BATCHES: 50_000, "index": 500_000, "validate": 2_000_000}


def rows_of(piece: Piece) -> int:
    return max((each.rows for each in piece.tables), default=0) if piece.kind in _ROWS_A_SECOND else 0


def breaks(piece: Piece) -> list[str]:
    """The names that old code can no longer use."""
    if (
        piece.is_own
        or piece.put_back_by
        or (piece.table.is_new if piece.table else effects.dropped(piece.change))
    ):
        return []
    found = [each for each in effects.broken(piece.change) if each.name not in piece.added]
    return [".".join([*each.table[-1:], each.name]) for each in found]


def broken_early(pieces: Sequence[Piece]) -> Iterator[str]:
    for place, piece in enumerate(pieces):
        later = [each for each in pieces[place + 1 :] if each.kind in _ROWS_A_SECOND]
        if later and (names := breaks(piece)):
            seconds = sum(rows_of(each) / _ROWS_A_SECOND[each.kind] for each in later)
            name, way_out = names[0].rpartition(".")[2], "move that line to the end, or to a later file"
            if any(name in each.change.words for each in pieces[place + 1 :] if not each.is_own):
                way_out = f"to avoid that, give the new {name} another name, and rename both at the end"
            yield (
                f"code that uses {names[0]} is broken from line {piece.line} on, and the rest of the file takes "
                f"perhaps {format_duration(max(round(seconds), 1))}; {way_out}"
            )
            return


def not_kept(pieces: Sequence[Piece], kept: Collection[Piece]) -> Iterator[str]:
    for piece in pieces:
        node = piece.change.node
        if (
            piece.kind != BATCHES
            or piece.is_own
            or node.tag != "UpdateStmt"
            or piece in kept
            or not piece.table
        ):
            continue
        if not piece.table.is_new and (new := sorted(tree.assigned(node) & piece.added.keys())):
            yield (
                f"no trigger can repeat line {piece.line}, so {', '.join(new)} may be wrong in rows that "
                "the application "
                "writes meanwhile; set new columns in one statement of their own, from old columns only"
            )


def left_narrow(session: Session, pieces: Sequence[Piece]) -> Iterator[str]:
    """A widened key still runs out if its sequence does, or a column that refers to it."""
    altered = {
        (each.change.node.sequence.relname, None) for each in pieces if each.change.action == "AlterSeqStmt"
    }
    widened = []
    for piece in pieces:
        command, made = piece.change.command, piece.change.definition
        if (
            piece.table
            and command
            and made
            and piece.change.action == "AT_AlterColumnType"
            and not piece.is_own
        ):
            altered.add((piece.table.name, command.name))
            if made.typeName.words("names")[-1] == "int8":
                widened.append((piece.table, command.name))
    told = set[str]()
    for table, column in widened:
        found = session.rows("columns.narrow", table=table.oid, column=column)
        if lines := [
            row["line"]
            for row in found
            if (row["relation"], row["column"]) not in altered and row["line"] not in told
        ]:
            told.update(lines)
            yield f"{table.label}.{column} will still run out, unless you add these lines: {' '.join(lines)}"
