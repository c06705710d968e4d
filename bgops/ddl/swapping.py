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
from bgops.ddl.pieces import BATCHES, QUICK, SPARE, Piece
from bgops.ddl.spares import Conversion, Spares
from bgops.ddl.twins import IndexTwins, SwapStep, ValidateTwins


def take_in_twins(pieces: Sequence[Piece]) -> None:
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
        start = place - len(list(takewhile(_is_free, reversed(pieces[:place]))))
        run = list(takewhile(_is_free, pieces[start:]))
        window, early = _window(run)
        swapped = [*(each for each in window if each not in early), *_tail(run[len(window) :])]
        steps = list(_steps(swapped))
        for each in swapped:
            each.is_attached = True
        pieces[start : start + len(early) + len(swapped)] = [*early, *steps, *swapped]


def _is_free(piece: Piece) -> bool:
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
    for place, piece in reversed(list(enumerate(window))):
        built_later = [each for each in window[place + 1 :] if each.needs_swap]
        is_grouped = piece.change.is_bound or any(
            each.change.is_bound for each in window[place + 1 : place + 2]
        )
        if any(_must_follow(later, piece) for later in early) or (
            not piece.needs_swap and not piece.is_own and (is_grouped or _cannot_wait(piece, built_later))
        ):
            early.insert(0, piece)
    return early


def _cannot_wait(piece: Piece, built_later: Sequence[Piece]) -> bool:
    change = piece.change
    if piece.uses_rows or piece.ends_transaction or effects.renamed(change):
        return True
    if change.action in (*effects.LOCK_FREE, "CreateCastStmt") and change.action != "CreateFunctionStmt":
        return True
    made = effects.created(change)
    return made is not None and any(
        (made.name in each.words and made.kind not in ("index", "constraint"))
        or (each.is_twin and piece.table in each.tables[1:] and made.kind in ("index", "constraint"))
        for each in built_later
    )


def _must_follow(later: Piece, earlier: Piece) -> bool:
    shares_rows = later.uses_rows and any(
        each in later.tables or later.may_write(each) for each in earlier.tables
    )
    return bool(
        later.change is earlier.change
        or later.changed_names & earlier.words
        or earlier.changed_names & later.words
        or later.needs_gone(earlier)
        or shares_rows
    )


def _tail(rest: Sequence[Piece]) -> Iterator[Piece]:
    has_next_swap = any(each.needs_swap for each in rest)
    for piece in rest:
        if (
            piece.needs_swap
            or piece.reads_whole_table
            or (not piece.is_bound and (piece.uses_rows or has_next_swap))
        ):
            return
        yield piece
        if piece.ends_transaction:
            return


def _conversions(swapped: Sequence[Piece]) -> Iterator[Conversion]:
    dropped: list[str] = []
    for piece in swapped:
        change, table = piece.change, piece.table.name if piece.table else ""
        if piece.conversion:
            yield replace(piece.conversion, dropped=dropped.copy())
        elif piece.is_own:
            continue
        elif change.command and change.action == "AT_DropNotNull":
            dropped.append(f"{table}.{change.command.name} NOT NULL")
        else:
            dropped += [
                f"{table}.{each.name}" if each.table else each.name for each in effects.dropped(change)
            ]


def _steps(swapped: Sequence[Piece]) -> Iterator[Piece]:
    """Their ids depend on the whole swap, so that a corrected file begins it again."""
    built, conversions = [each for each in swapped if each.needs_swap], list(_conversions(swapped))
    ids, first = [f"{built[-1].change.id}{SPARE}"], built[0]
    groups = [
        (each, next(piece for piece in built if piece.table_name == each.table))
        for each in spares.by_table(conversions)
    ]
    for each, piece in groups:
        yield Piece(piece.change, table=piece.table, tables=piece.tables, ids=ids, action=each)
    for each, piece in groups:
        change = replace(
            piece.change, text=_filling(each), settings={**piece.change.settings, **FILLING_SPARES}
        )
        yield Piece(
            change, BATCHES, piece.table, each.table, piece.tables, ids=ids, is_silent=True, is_added=True
        )
    columns = ", ".join(each.column for each in conversions)
    for kind, text in (
        (IndexTwins, f"-- the indexes on {columns} are built again"),
        (ValidateTwins, f"-- the constraints on {columns} are validated again"),
        (SwapStep, ";\n".join(each.change.text for each in swapped if not each.is_own)),
    ):
        step = kind(
            text=text,
            line=first.line,
            tables=list(dict.fromkeys(each.table_name for each in built)),
            conversions=conversions,
            additions=[each.change.text for each in built if each.is_twin],
        )
        own_ids = [] if kind is SwapStep else ids
        yield Piece(
            first.change,
            step.shown_kind if own_ids else step.kind,
            first.table,
            tables=first.tables,
            ids=own_ids,
            step=step,
            is_added=True,
        )


def _filling(own: Spares) -> str:
    """A row whose value is NULL needs no write."""
    assignments = ", ".join(f"{each.spare} = {each.value}" for each in own.conversions)
    terms = (
        f"{each.spare} IS NULL" + (f" AND {each.value} IS DISTINCT FROM NULL" if each.is_plain else "")
        for each in own.conversions
    )
    return f"UPDATE {own.table} SET {assignments} WHERE {' OR '.join(terms)}"
