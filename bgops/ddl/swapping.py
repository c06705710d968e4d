"""Gathers a file's changes of type, with the quick statements around them, into one swap.

CREATE TYPE state ...                      runs first, as the spare column needs it
DROP VIEW open_orders                      waits for the swap
ALTER TABLE orders ALTER state TYPE state  adds a spare, fills it, builds the twins, and swaps
CREATE VIEW open_orders ...                runs in the swap's transaction
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from bgops.db.settings import FILLING_SPARES
from bgops.ddl import effects, gaps, spares
from bgops.ddl.pieces import BATCHES, PREPARATION_SUFFIX, QUICK, Piece
from bgops.ddl.spares import Conversion, Spares
from bgops.ddl.twins import IndexTwins, SwapStep, TwinsStep, ValidateTwins
from bgops.text import some


def mark_twins(pieces: Sequence[Piece]) -> None:
    """An index or constraint comes with the swap if it lies between two changes of type,
    or replaces one that is dropped."""
    dropped = [each for piece in pieces for each in piece.drops]
    for place, piece in enumerate(pieces):
        if not piece.conversion:
            continue
        following = list(takewhile(lambda each: each.is_quick or _can_be_twin(each), pieces[place + 1 :]))
        while following and not (
            following[-1].conversion or any(gaps.puts_back(following[-1], each) for each in dropped)
        ):
            following.pop()
        for each in filter(_can_be_twin, following):
            each.kind, each.step, each.is_twin, each.scans = QUICK, None, True, False


def _can_be_twin(piece: Piece) -> bool:
    return piece.step is not None and piece.change.action != "AT_ValidateConstraint"


def add_swaps(pieces: list[Piece]) -> None:
    while first := next((each for each in pieces if each.needs_swap and not each.is_attached), None):
        place = pieces.index(first)
        start = place - len(list(takewhile(_is_unattached_quick, reversed(pieces[:place]))))
        run = list(takewhile(_is_unattached_quick, pieces[start:]))
        window, early = _window(run)
        # What bgops does for itself may write rows, which the spares' triggers must still see.
        waiting = sorted((each for each in window if each not in early), key=lambda each: not each.is_own)
        swapped = [*waiting, *_joining_after(run[len(window) :])]
        steps = list(_steps(swapped))
        for each in swapped:
            each.is_attached = True
        pieces[start : start + len(early) + len(swapped)] = [*early, *steps, *swapped]


def _is_unattached_quick(piece: Piece) -> bool:
    return piece.is_quick and not piece.is_attached


def _window(run: Sequence[Piece]) -> tuple[Sequence[Piece], list[Piece]]:
    """The run up to the last piece that can share the first one's swap,
    and those among them that must come before it."""
    for stop in range(len(run), 0, -1):
        window = run[:stop]
        if window[-1].needs_swap and _are_independent([each for each in window if each.needs_swap]):
            early = _needed_early(window)
            if not any(each.needs_swap for each in early):
                return window, early
    raise AssertionError("the first can always have a swap of its own")


def _are_independent(pieces: Sequence[Piece]) -> bool:
    """Every spare is filled from the old columns. So is each column of one ALTER TABLE,
    but not those of a later one."""
    return all(each.change.settings == pieces[0].change.settings for each in pieces) and not any(
        earlier.conversion
        and later.conversion
        and earlier.table is later.table
        and earlier.change.written is not later.change.written
        and earlier.conversion.column in later.words
        for place, later in enumerate(pieces)
        for earlier in pieces[:place]
    )


def _needed_early(window: Sequence[Piece]) -> list[Piece]:
    early: list[Piece] = []
    first = next(place for place, each in enumerate(window) if each.needs_swap)
    for place, piece in reversed(list(enumerate(window))):
        later = window[place + 1 :]
        is_grouped = any(each.change.is_bound for each in (piece, *later[:1]))
        # Before the first change of type, the file's order is kept, unless the application would miss something.
        is_passed = (
            place < first and any(window.index(each) < first for each in early) and not _takes_away(piece)
        )
        is_plain = not piece.needs_swap and not piece.is_own
        if any(_must_follow(each, piece) for each in early) or (
            is_plain
            and (is_grouped or is_passed or _cannot_wait(piece, [each for each in later if each.needs_swap]))
        ):
            early.insert(0, piece)
    return early


def _takes_away(piece: Piece) -> bool:
    return bool(effects.dropped(piece.change)) or piece.change.action in ("drop default", "AT_DropNotNull")


def _cannot_wait(piece: Piece, built_later: Sequence[Piece]) -> bool:
    change, made = piece.change, effects.created(piece.change)
    # Spares and twins are made before the swap, and go by the names that things have at their lines.
    if piece.ends_transaction or effects.renamed(change) or change.action in ("DoStmt", "CallStmt"):
        return True
    if change.action in (*effects.LOCK_FREE, "CreateCastStmt") and change.action != "CreateFunctionStmt":
        return True
    if piece.uses_rows:
        return piece.reads_whole_table or any(_writes_for(piece, each) for each in built_later)
    # A foreign key needs the key that it refers to, with the right type.
    is_on_referred = any(each.is_twin and piece.table in each.tables[1:] for each in built_later)
    if made and made.kind in ("index", "constraint"):
        return is_on_referred
    if change.action == "AT_AlterColumnType":
        return is_on_referred or any(
            each.table is piece.table and piece.changed_names & each.words for each in built_later
        )
    return made is not None and any(made.name in each.words for each in built_later)


def _writes_for(writer: Piece, reader: Piece) -> bool:
    return any(map(writer.may_write, reader.tables)) or not writer.also_writes.isdisjoint(reader.also_reads)


def _must_follow(later: Piece, earlier: Piece) -> bool:
    shares_rows = later.uses_rows and (
        earlier.uses_rows or any(each in later.tables for each in earlier.tables)
    )
    # A value's new name would be what a conversion to text gives.
    renames_value = bool(later.change.node.oldVal and earlier.conversion)
    return bool(
        later.change is earlier.change
        or later.changed_names & earlier.words
        or earlier.changed_names & later.words
        or later.needs_gone(earlier)
        or _writes_for(later, earlier)
        or shares_rows
        or renames_value
    )


def _joining_after(rest: Sequence[Piece]) -> list[Piece]:
    """The quick statements that follow, but not the drops that the next swap begins with."""
    joining = list(takewhile(lambda each: not each.needs_swap and not each.reads_whole_table, rest))
    if any(each.needs_swap for each in rest):
        while joining and _takes_away(joining[-1]):
            joining.pop()
    last = next((place for place, each in enumerate(joining) if each.ends_transaction), len(joining))
    return joining[: last + 1]


def _with_their_places(swapped: Sequence[Piece]) -> Iterator[Conversion]:
    dropped, turn = list[str](), 0
    for piece in swapped:
        change, table = piece.change, piece.table.name if piece.table else ""
        if piece.conversion:
            yield replace(piece.conversion, dropped=dropped.copy(), turn=turn)
        elif not piece.is_own and change.action != "AlterSeqStmt":
            turn += 1
            dropped += [
                f"{table}.{each.name}" if each.table else each.name for each in effects.dropped(change)
            ]
            if change.command and change.action == "AT_DropNotNull":
                dropped.append(f"{table}.{change.command.name} NOT NULL")


def _steps(swapped: Sequence[Piece]) -> Iterator[Piece]:
    """Their ids depend on the whole swap, so that a corrected file begins it again."""
    built, conversions = [each for each in swapped if each.needs_swap], list(_with_their_places(swapped))
    ids, first = [f"{built[-1].change.id}{PREPARATION_SUFFIX}"], built[0]
    groups = [
        (each, next(piece for piece in built if piece.table_name == each.table))
        for each in spares.by_table(conversions)
    ]
    for each, piece in groups:
        yield Piece(piece.change, table=piece.table, tables=piece.tables, ids=ids, action=each)
    for each, piece in groups:
        change = replace(
            piece.change, text=_filling(each), settings={**piece.change.settings, FILLING_SPARES: "on"}
        )
        yield Piece(
            change, BATCHES, piece.table, each.table, piece.tables, ids=ids, is_silent=True, is_added=True
        )

    def piece_for(kind: type[TwinsStep], text: str, own_ids: Sequence[str]) -> Piece:
        step = kind(
            text=text,
            line=first.line,
            tables=list(dict.fromkeys(each.table_name for each in built)),
            conversions=conversions,
            additions=[each.change.text for each in built if each.is_twin],
        )
        return Piece(
            first.change, step.kind, first.table, tables=first.tables, ids=own_ids, step=step, is_added=True
        )

    columns = some(list(dict.fromkeys(each.column for each in conversions)))
    yield piece_for(IndexTwins, f"-- the indexes on {columns} are built again", ids)
    yield piece_for(ValidateTwins, f"-- the constraints on {columns} are validated again", ids)
    yield piece_for(SwapStep, ";\n".join(each.change.text for each in swapped if not each.is_own), [])


def _filling(own: Spares) -> str:
    """A row whose value is NULL needs no write."""
    assignments = ", ".join(f"{each.spare} = {each.value}" for each in own.conversions)
    terms = (
        f"{each.spare} IS NULL" + (f" AND {each.value} IS DISTINCT FROM NULL" if each.is_plain else "")
        for each in own.conversions
    )
    return f"UPDATE {own.table} SET {assignments} WHERE {' OR '.join(terms)}"
