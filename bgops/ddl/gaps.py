"""Nothing that a file takes away and puts back may be missing for the application in between.

Where a long step lies between the two statements, the first moves down to the second. A trigger that must not fire for
the file's own writes is silenced for bgops alone.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bgops.ddl import effects
from bgops.ddl.pieces import QUICK, Piece, are_together
from bgops.ddl.silencing import Silence
from bgops.ddl.survey import Dropped, Known

_ENABLING = ("AT_EnableTrig", "AT_EnableAlwaysTrig", "AT_EnableTrigUser", "AT_EnableTrigAll")
# What switches something off, and what can switch it on again.
_SWITCHES = {
    "AT_DisableTrig": _ENABLING,
    "AT_DisableTrigUser": _ENABLING,
    "AT_DisableTrigAll": _ENABLING,
    "AT_DisableRule": ("AT_EnableRule", "AT_EnableAlwaysRule"),
    "AT_DisableRowSecurity": ("AT_EnableRowSecurity",),
    "AT_NoForceRowSecurity": ("AT_ForceRowSecurity",),
}
_TYPES = {"CONSTR_FOREIGN": "f", "CONSTR_PRIMARY": "p", "CONSTR_UNIQUE": "u", "CONSTR_CHECK": "c"}


def close_all(pieces: list[Piece], allowed: Collection[str]) -> None:
    """It begins at the end, so that nothing is moved twice."""
    for piece in reversed(pieces.copy()):
        later = pieces[pieces.index(piece) + 1 :]
        if piece.change.action in _SWITCHES and (again := _switching_on(piece, later)):
            _close_switch(pieces, piece, again, allowed)
        if piece.change.action == "drop default":
            _close_default(pieces, piece, later)
        makers = {
            place: again for place, each in enumerate(piece.drops) if (again := _putting_back(each, later))
        }
        if makers:
            first, last = min(makers.values(), key=later.index), max(makers.values(), key=later.index)
            piece.put_back_by = first
            _close_drop(pieces, piece, first, piece.drops[min(makers)], allowed)
            if not are_together(_span(pieces, first, last)):
                refuse_gap(piece, last, "some of what it drops", "unless each has a DROP of its own", allowed)


def require_closed(pieces: list[Piece], allowed: Collection[str]) -> None:
    """For when the pieces have been moved again."""
    for piece in pieces:
        again = piece.put_back_by
        if again and again in pieces[pieces.index(piece) :] and not are_together(_span(pieces, piece, again)):
            refuse_gap(piece, again, str(piece.drops[0]), "as a change of type lies in between", allowed)


def _putting_back(dropped: Dropped, later: Sequence[Piece]) -> Piece | None:
    return next((each for each in later if puts_back(each, dropped)), None)


def _close_default(pieces: list[Piece], drop: Piece, later: Sequence[Piece]) -> None:
    """A default that is set again is dropped only when something needs it gone."""
    column = drop.change.command and drop.change.command.name
    on_it = [
        e
        for e in later
        if e.table is drop.table and e.change.command and e.change.command.name == column and not e.is_own
    ]
    if not any(each.change.action == "AT_ColumnDefault" for each in on_it):
        return
    for each in later:
        takes_defaults = effects.is_opaque(each.change) or any(
            each.change.node.find("InsertStmt", "MergeStmt", "SetToDefault")
        )
        is_needed = (drop.table and takes_defaults and each.may_write(drop.table)) or effects.is_destructive(
            each.change
        )
        if each in on_it or is_needed:
            if each.is_quick and not each.is_attached:
                pieces.remove(drop)
                pieces.insert(pieces.index(each), drop)
            return


def _switching_on(off: Piece, later: Sequence[Piece]) -> Piece | None:
    name = off.change.command and off.change.command.name
    for each in later:
        is_same = each.change.command and (not name or each.change.command.name in (name, None))
        if (
            each.change.action in _SWITCHES[off.change.action]
            and each.table is off.table
            and is_same
            and not each.is_own
        ):
            return each
    return None


def puts_back(piece: Piece, dropped: Dropped) -> bool:
    made, constraint, named = effects.created(piece.change), piece.change.definition, dropped.named
    if made is None or piece.is_own or piece.change.action == "RenameStmt":
        return False
    if made.table and piece.table not in dropped.tables:
        return False
    if {made.kind, named.kind} <= {"index", "constraint"} and made.name == named.name:
        return True
    if constraint and _TYPES.get(constraint.contype) == dropped.type:
        listed = {*constraint.words("fk_attrs"), *constraint.words("keys")}
        return dropped.type == "p" or (listed or piece.change.words & {*dropped.columns}) == {
            *dropped.columns
        }
    if made.kind == named.kind == "index" and not made.name:
        return {each.name for each in piece.change.node.indexParams} == {*dropped.columns}
    return (made.kind, made.name) == (named.kind, named.name)


def _span(pieces: list[Piece], first: Piece, last: Piece) -> list[Piece]:
    return pieces[pieces.index(first) : pieces.index(last) + 1]


def _bind(span: Sequence[Piece]) -> None:
    for each in span[1:]:
        each.is_bound = True


def refuse_gap(piece: Piece, again: Piece, what: str, why: str, allowed: Collection[str]) -> None:
    if "late-writes" not in allowed and not piece.is_done:
        raise piece.change.refusal(
            f"the application would be without {what} until line {again.line}, {why}; put the two "
            "statements next to each other, or give --allow late-writes if nothing else writes meanwhile"
        )


def _close_switch(pieces: list[Piece], off: Piece, on: Piece, allowed: Collection[str]) -> None:
    span, command = _span(pieces, off, on), off.change.command
    if are_together(span):
        _bind(span)
    elif off.table and command and off.change.action in ("AT_DisableTrig", "AT_DisableTrigUser"):
        _silence(pieces, off, on, off.table, command.name)
        pieces.remove(off)
        pieces.insert(pieces.index(on), off)
        off.is_done, off.is_bound, on.is_bound = on.is_done, True, True
    else:
        refuse_gap(off, on, "what it switches off", "as the statements in between take long", allowed)


def _silence(pieces: list[Piece], first: Piece, last: Piece, table: Known, trigger: str | None) -> None:
    for each in _span(pieces, first, last):
        each.is_silent = True
    start = first.own(Silence(first.table_name, trigger, is_on=True), table)
    pieces.insert(pieces.index(first), start)
    pieces.insert(pieces.index(last), last.own(Silence(last.table_name, trigger, is_on=False), table))


def _close_drop(
    pieces: list[Piece], drop: Piece, again: Piece, dropped: Dropped, allowed: Collection[str]
) -> None:
    span = _span(pieces, drop, again)
    if are_together(span):
        _bind(span)
        return
    moved, is_trigger = _moving_with(span, dropped), dropped.named.kind == "trigger"
    writer = next((each for each in span[1:-1] if _would_notice(each, drop, dropped)), None)
    obstacle = writer if writer and not is_trigger else _obstacle(span, moved)
    if obstacle:
        refuse_gap(
            drop, again, str(dropped), f"and it cannot be kept while line {obstacle.line} runs", allowed
        )
        return
    if writer:
        _silence(pieces, drop, again, dropped.tables[0], dropped.named.name)
    _restate(drop, again)
    for each in moved:
        pieces.remove(each)
        each.is_attached, each.is_bound = bool(again.step or again.is_attached), True
    at = pieces.index(again) + bool(again.step)
    pieces[at:at] = moved
    again.is_bound |= again.is_quick


def _would_notice(piece: Piece, drop: Piece, dropped: Dropped) -> bool:
    """Whether it could give other rows if the drop came after it."""
    if not piece.uses_rows:
        return False
    if not dropped.tables:
        return dropped.acts_on_writes or drop.change.cascades
    return (dropped.acts_on_writes or drop.change.cascades) and any(map(piece.may_write, dropped.tables))


def _moving_with(span: Sequence[Piece], dropped: Dropped) -> list[Piece]:
    """The drop, and those after it that need it done. The last of the span is among them only if it cannot wait."""
    drop, *between, again = span
    moved, names = [drop], drop.changed_names
    for each in between:
        renames_its_table = not drop.change.command and dropped.named.relation and each.table is drop.table
        if (
            names & each.words
            or any(map(each.needs_gone, moved))
            or (renames_its_table and each.changed_names & drop.words)
        ):
            moved.append(each)
            names |= each.changed_names
    if again.step and (names - {dropped.named.name}) & again.words:
        moved.append(again)
    return moved


def _obstacle(span: Sequence[Piece], moved: Sequence[Piece]) -> Piece | None:
    """A piece that cannot be moved, or that would then meet other tables or rows than the file means it to."""
    for each in moved[1:]:
        if (
            not each.is_quick
            or (each.needs_swap and not span[-1].is_quick)
            or (each.is_attached and not span[-1].is_attached)
        ):
            return each
        for passed in span[span.index(each) + 1 : -1]:
            is_affected = each.uses_rows or any(
                table in passed.tables or passed.may_write(table) for table in each.tables
            )
            if passed not in moved and passed.uses_rows and is_affected:
                return passed
    return None


def _restate(drop: Piece, again: Piece) -> None:
    """Where it goes, it is in a transaction, and its table may have another name."""
    change = drop.change
    if change.node.concurrent:
        place = next(n for n, token in enumerate(change.source.tokens) if token.kind == "CONCURRENTLY")
        drop.change, drop.kind = replace(change, text=change.source.edited([((place, place + 1), "")])), QUICK
    elif change.command and again.table is drop.table and again.table_name != drop.table_name:
        drop.change = replace(change, text=f"ALTER TABLE {again.table_name} {change.clause}")
        drop.table_name = again.table_name
