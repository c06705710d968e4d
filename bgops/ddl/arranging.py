"""Turns a file's changes into the steps that run it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from bgops.ddl import describing, effects, gaps, late_writes, losses, repairs, swapping
from bgops.ddl.as_written import TransactionStep
from bgops.ddl.changes import Change, is_write
from bgops.ddl.effects import Lock
from bgops.ddl.forms import Chooser
from bgops.ddl.pending import PendingStatement
from bgops.ddl.pieces import ALONE, BATCHES, Piece
from bgops.ddl.silencing import SILENT
from bgops.ddl.spares import Spares
from bgops.ddl.step import Item
from bgops.ddl.survey import Known, Survey
from bgops.statement import tree
from bgops.steps.protocol import Step


@dataclass(frozen=True, eq=False)
class Arranged:
    step: Step
    pieces: Sequence[Piece]  # the first is the one that it is named after
    settings: Mapping[str, str]

    @property
    def ids(self) -> list[str]:
        return [each for piece in self.pieces for each in piece.ids]


def arrange(
    survey: Survey,
    changes: Sequence[Change],
    allowed: Collection[str],
    done: Collection[str],
    *,
    as_steps: bool = False,
) -> tuple[list[Arranged], list[str]]:
    """Returns the steps, and warnings.

    `done` has the ids of changes to leave out. With `as_steps`, one transaction has proved too slow for them.
    """
    has_only_rows = all(effects.written(each) for each in changes)
    chooser = Chooser(survey, allowed, done, batches_all=as_steps or has_only_rows, online_all=as_steps)
    pieces = [
        piece
        for change, following in zip(changes, [*changes[1:], None], strict=True)
        for piece in chooser.pieces(
            change, is_in_group=change.is_bound or bool(following and following.is_bound)
        )
    ]
    late_writes.join_moves(pieces)
    swapping.mark_twins(pieces)
    gaps.close_all(pieces, allowed)
    kept_until = late_writes.keep_filled(pieces)
    if "late-writes" not in allowed:
        losses.require_none(pieces, kept_until)
    repairs.add_repairs(survey.session, pieces)
    pieces = [each for each in pieces if not each.is_done]
    if any(each.needs_swap for each in pieces):
        swapping.add_swaps(pieces)
        gaps.require_closed(pieces, allowed)
    warnings = [
        *describing.broken_early(pieces),
        *describing.not_kept(pieces, kept_until),
        *describing.left_narrow(survey.session, pieces),
    ]
    return [_step(run, can_split=not as_steps) for run in _runs(pieces, as_steps=as_steps)], warnings


def _runs(pieces: Sequence[Piece], *, as_steps: bool) -> Iterator[list[Piece]]:
    """The pieces of each step."""
    run: list[Piece] = []
    for piece in pieces:
        if run and not _joins(run, piece, as_steps=as_steps):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


def _joins(run: Sequence[Piece], piece: Piece, *, as_steps: bool) -> bool:
    if run[0].step:
        return piece.is_attached
    if not (run[0].is_quick and piece.is_quick):
        return False
    if isinstance(piece.action, Spares):
        return not piece.action.is_first
    if piece.is_bound and not run[-1].ends_transaction:
        return True
    # A statement that takes long must not wait behind a lock that an earlier one holds.
    is_late = piece.reads_whole_table and not all(map(_is_harmless, run))
    return not (run[-1].ends_transaction or is_late or (as_steps and piece.table is not run[-1].table))


def _step(run: Sequence[Piece], *, can_split: bool) -> Arranged:
    first = run[0]
    settings = _settings(first)
    if first.kind == BATCHES:
        table = first.table_name or tree.sql_name(first.change.mentions[0])
        return Arranged(PendingStatement(text=first.change.text, table=table), run, settings)
    if first.step:
        first.step.items = _items(run[1:], [])
        return Arranged(first.step, run, settings)
    new = [
        each.table for each in run if effects.new_relation(each.change) and each.table and each.table.is_new
    ]
    items = _items(run, new)
    own = [f"-- {each.action.describe(each.table.label)}" for each in run if each.action and each.table]
    step = TransactionStep(
        text=";\n".join(each.sql for each in items if each.sql) or "\n".join(own),
        line=first.change.written.line,
        items=items,
        is_alone=first.kind == ALONE,
        can_split=can_split and not any(each.is_own or each.is_silent for each in run),
        reads_whole_tables=any(each.reads_whole_table for each in run),
    )
    return Arranged(step, run, {})


def _settings(piece: Piece) -> dict[str, str]:
    return {**piece.change.settings, **(SILENT if piece.is_silent else {})}


def _is_harmless(piece: Piece, new: Collection[Known] = ()) -> bool:
    """`new` has the tables that are made in the same transaction, which nothing else can be using."""
    if piece.is_own or effects.is_opaque(piece.change):
        return False
    return effects.lock(piece.change, piece.kind) is Lock.NONE or bool(
        piece.tables and all(each in new for each in piece.tables)
    )


def _items(run: Sequence[Piece], new: Collection[Known]) -> list[Item]:
    items: list[Item] = []
    for before, piece in zip([None, *run], run, strict=False):
        item = _item(piece, new)
        if before and _are_one_statement(before, piece):
            # PostgreSQL then rewrites the table only once.
            earlier = items.pop()
            item = replace(
                earlier,
                sql=f"{earlier.sql}, {piece.change.clause}",
                changes=[*earlier.changes, *item.changes],
                tables=[*earlier.tables, *item.tables],
                is_harmless=earlier.is_harmless and item.is_harmless,
            )
        items.append(item)
    return items


def _are_one_statement(*pieces: Piece) -> bool:
    written = pieces[0].change.written
    return all(
        not each.is_own and not each.needs_swap and each.change.command and each.change.written is written
        for each in pieces
    )


def _item(piece: Piece, new: Collection[Known]) -> Item:
    change = piece.change
    writes_rows = not piece.is_own and bool(
        is_write(change) or effects.written(change) or effects.is_opaque(change)
    )
    return Item(
        piece.line,
        "" if piece.is_own else change.text,
        _settings(piece),
        piece.ids,
        tables=[] if writes_rows and change.action != "TruncateStmt" else _locked(piece),
        writes_rows=writes_rows,
        is_harmless=_is_harmless(piece, new),
        is_bound=piece.is_bound,
        action=piece.action,
        spare=piece.conversion.spare if piece.conversion else None,
        is_twin=piece.is_twin,
    )


def _locked(piece: Piece) -> list[str]:
    if piece.action:
        return [piece.action.table]
    if effects.lock(piece.change, piece.kind) is Lock.NONE:
        return []
    dropped = [table for each in piece.drops for table in each.tables if each.named.kind != "view"]
    named = [*map(tree.sql_name, piece.change.mentions), *([piece.table_name] if piece.table_name else [])]
    return [*named, *(each.real_name for each in dropped if each.real_name)]
