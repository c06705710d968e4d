"""Nothing that a file takes away and puts back may be missing for the application in between.

Where a long step lies between the two statements, the first moves down to the second. A trigger that must not fire for
the file's own writes is silenced for bgops alone.
"""

from collections.abc import Collection, Sequence

from bgops.db.session import Row
from bgops.ddl import effects
from bgops.ddl.effects import Named
from bgops.ddl.pieces import Piece, are_together
from bgops.ddl.silencing import Silence
from bgops.ddl.survey import Known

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
        found = [(each, drop) for drop in piece.drops for each in later if _puts_back(each, *drop)]
        if found:
            again, (dropped, described, tables) = min(found, key=lambda each: later.index(each[0]))
            piece.is_put_back = True
            _close_drop(pieces, piece, again, dropped, tables if described["acts"] else (), tables, allowed)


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


def _puts_back(piece: Piece, dropped: Named, described: Row, tables: Sequence[Known]) -> bool:
    made, constraint = effects.created(piece.change), piece.change.definition
    if made is None or piece.is_own or piece.change.action == "RenameStmt":
        return False
    if made.table and piece.table not in tables:
        return False
    if {made.kind, dropped.kind} <= {"index", "constraint"} and made.name == dropped.name:
        return True
    if constraint and _TYPES.get(constraint.contype) == described["type"]:
        columns = {*constraint.words("fk_attrs"), *constraint.words("keys")} or piece.change.words & {
            *described["columns"]
        }
        return described["type"] == "p" or columns == set(described["columns"])
    return made.kind == dropped.kind and (
        made.name == dropped.name or (not made.name and dropped.name.endswith("_idx"))
    )


def _span(pieces: list[Piece], first: Piece, last: Piece) -> list[Piece]:
    return pieces[pieces.index(first) : pieces.index(last) + 1]


def _bind(span: Sequence[Piece]) -> None:
    for each in span[1:]:
        each.is_bound = True


def _refuse(piece: Piece, again: Piece, what: str, why: str, allowed: Collection[str]) -> None:
    if "late-writes" not in allowed and not piece.is_done:
        raise piece.change.refusal(
            f"the application would be without {what} until line {again.change.written.line}, {why}; put the two "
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
        _refuse(off, on, "what it switches off", "as the statements in between take long", allowed)


def _silence(pieces: list[Piece], first: Piece, last: Piece, table: Known, trigger: str | None) -> None:
    for each in _span(pieces, first, last):
        each.is_silent = True
    start = first.own(silences=Silence(first.table_name, trigger, is_on=True), table=table)
    pieces.insert(pieces.index(first), start)
    pieces.insert(
        pieces.index(last), last.own(silences=Silence(last.table_name, trigger, is_on=False), table=table)
    )


def _close_drop(
    pieces: list[Piece],
    drop: Piece,
    again: Piece,
    dropped: Named,
    acts_on: Sequence[Known],
    tables: Sequence[Known],
    allowed: Collection[str],
) -> None:
    span, what = _span(pieces, drop, again), f"the {dropped.kind} {dropped.name}"
    if are_together(span):
        _bind(span)
        return
    writer = next((each for each in span[1:-1] if any(map(each.may_write, acts_on))), None)
    if writer and dropped.kind != "trigger":
        _refuse(
            drop,
            again,
            what,
            f"and it cannot be kept while line {writer.change.written.line} writes",
            allowed,
        )
        return
    moved, names = [drop], set(effects.changed_names(drop.change))
    for each in span[1:]:
        needed = names & each.change.words - ({dropped.name} if each is again else set())
        is_in_the_way = (
            effects.is_destructive(each.change) and not each.is_attached and set(each.tables) & set(tables)
        )
        if needed and not each.is_quick:
            _refuse(drop, again, what, f"and line {each.change.written.line} needs it gone", allowed)
            return
        if each is not again and not each.is_own and (needed or is_in_the_way):
            moved.append(each)
            names |= effects.changed_names(each.change)
    if writer:
        _silence(pieces, drop, again, tables[0], dropped.name)
    for each in moved:
        pieces.remove(each)
        each.is_attached, each.is_bound = bool(again.step or again.is_attached), True
    at = pieces.index(again) + bool(again.step)
    pieces[at:at] = moved
    again.is_bound |= again.is_quick
