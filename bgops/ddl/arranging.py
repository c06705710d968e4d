"""Turns a file's changes into the steps that run it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bgops.ddl import effects, gaps, late_writes, repairs
from bgops.ddl.changes import Change, is_write
from bgops.ddl.forms import Chooser
from bgops.ddl.pieces import ALONE, BATCHES, Piece
from bgops.ddl.silencing import SILENT
from bgops.ddl.step import Item, PendingStatement, TransactionStep
from bgops.ddl.survey import Survey
from bgops.statement import tree
from bgops.steps.protocol import Step
from bgops.units import format_duration

# For a rough idea of how long the long steps take.
_ROWS_A_SECOND = {BATCHES: 50_000, "index": 500_000, "validate": 2_000_000}


@dataclass(frozen=True)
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
) -> list[Arranged]:
    """`done` has the ids of changes to leave out. With `as_steps`, one transaction has proved too slow for them."""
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
    gaps.close_all(pieces, allowed)
    late_writes.keep_filled(pieces, allowed)
    repairs.add_repairs(survey.session, pieces)
    runs = list(_runs([each for each in pieces if not each.is_done], as_steps=as_steps))
    return [_step(run, can_split=not as_steps) for run in runs]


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
    if piece.is_bound and not run[-1].ends_transaction:
        return True
    # A statement that takes long must not wait behind a lock that an earlier one holds.
    is_late = _reads_whole_table(piece) and not all(map(_is_harmless, run))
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
    items = _items(
        run,
        [
            each.table
            for each in run
            if effects.new_relation(each.change) and each.table and each.table.is_new
        ],
    )
    step = TransactionStep(
        text=";\n".join(each.sql for each in items if each.sql)
        or "; ".join(dict.fromkeys(map(describe_own, run))),
        line=first.change.written.line,
        items=items,
        is_alone=first.kind == ALONE,
        can_split=can_split and not any(each.is_own or each.is_silent for each in run),
        reads_whole_tables=any(map(_reads_whole_table, run)),
    )
    return Arranged(step, run, {})


def _settings(piece: Piece) -> dict[str, str]:
    return {**piece.change.settings, **(SILENT if piece.is_silent else {})}


def _reads_whole_table(piece: Piece) -> bool:
    node = piece.change.node
    return (
        not piece.is_own
        and bool(node.tag == "CreateTableAsStmt" or node.intoClause)
        and any(each.is_large for each in piece.tables)
    )


def _is_harmless(piece: Piece, new: Collection[object] = ()) -> bool:
    """`new` has the tables that are made in the same transaction, which nothing else can be using."""
    if piece.is_own or effects.is_opaque(piece.change):
        return False
    return effects.lock(piece.change, piece.kind) == "none" or bool(
        piece.tables and all(each in new for each in piece.tables)
    )


def _items(run: Sequence[Piece], new: Collection[object]) -> list[Item]:
    items: list[Item] = []
    for before, piece in zip([None, *run], run, strict=False):
        change = piece.change
        sql, ids = ("", []) if piece.is_own else (change.text, list(piece.ids))
        is_same = (
            before and not before.is_own and before.change.written is change.written and before.change.command
        )
        if sql and is_same and change.command:
            # PostgreSQL then rewrites the table only once.
            earlier = items.pop()
            sql, ids = f"{earlier.sql}, {change.clause}", [*earlier.changes, *ids]
            locked = earlier.tables
        else:
            locked = []
        writes_rows = not piece.is_own and bool(
            is_write(change) or effects.written(change) or effects.is_opaque(change)
        )
        items.append(
            Item(
                change.written.line,
                sql,
                _settings(piece),
                ids,
                tables=[
                    *locked,
                    *([] if writes_rows and change.action != "TruncateStmt" else _locked(piece)),
                ],
                writes_rows=writes_rows,
                is_harmless=_is_harmless(piece, new),
                is_bound=piece.is_bound,
                keeps=piece.keeps,
                silences=piece.silences,
            )
        )
    return items


def _locked(piece: Piece) -> list[str]:
    if action := piece.keeps or piece.silences:
        return [action.table]
    if effects.lock(piece.change, piece.kind) == "none":
        return []
    dropped = [table for named, _, tables in piece.drops for table in tables if named.kind != "view"]
    named = [*map(tree.sql_name, piece.change.mentions), *([piece.table_name] if piece.table_name else [])]
    return [*named, *(each.real_name for each in dropped if each.real_name)]


def describe_own(piece: Piece) -> str:
    label = piece.table.label if piece.table else ""
    if piece.keeps:
        columns = sorted({name for fill in piece.keeps.fills for name in fill.values})
        if columns:
            return f"-- a trigger keeps {', '.join(columns)} of {label} filled"
        return f"-- the trigger that has kept {label} filled is dropped"
    is_on = piece.silences and piece.silences.is_on
    return f"-- triggers on {label} {'stop firing' if is_on else 'fire again'} for bgops's own writes"


def rows_of(piece: Piece) -> int:
    return 0 if piece.kind not in _ROWS_A_SECOND else max((each.rows for each in piece.tables), default=0)


def warnings(arranged: Sequence[Arranged]) -> Iterator[str]:
    for place, each in enumerate(arranged):
        later = [one.pieces[0] for one in arranged[place + 1 :] if one.pieces[0].kind in _ROWS_A_SECOND]
        broken = [(piece, name) for piece in each.pieces for name in breaks(piece)]
        if later and broken:
            seconds = sum(rows_of(piece) / _ROWS_A_SECOND[piece.kind] for piece in later)
            piece, name = broken[0]
            yield (
                f"code that uses {name} is broken from line {piece.change.written.line} on, and the rest of the file "
                f"takes perhaps {format_duration(max(round(seconds), 1))}; move that line to the end, "
                "or to a later file"
            )
            return


def breaks(piece: Piece) -> list[str]:
    """The names that old code can no longer use."""
    if piece.is_own or piece.table is None or piece.table.is_new:
        return []
    found = [each for each in effects.broken(piece.change) if each.name not in piece.added]
    return [".".join([*each.table[-1:], each.name]) for each in found if not piece.is_put_back]
