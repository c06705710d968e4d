"""Plans a script that has more than statements to batch: a migration file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bgops.analysis.compiled import Compiled
from bgops.config import Database
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.ddl import arranging, current_settings, describing, effects, rehearsal
from bgops.ddl.arranging import Arranged
from bgops.ddl.as_written import TransactionStep
from bgops.ddl.changes import Change, is_write
from bgops.ddl.pieces import BATCHES, Piece
from bgops.ddl.survey import Survey
from bgops.errors import InvalidOption, InvalidStatement
from bgops.options import Options, Pacing
from bgops.pacing import pacer
from bgops.planning import plan as planning
from bgops.planning import schemas
from bgops.planning.parts import NO_TABLE, File, Part
from bgops.planning.plan import Line, Plan
from bgops.planning.requests import Statement

_SMALL = 10_000
_HOW = {
    "transaction": "as written",
    "alone": "as written, by itself",
    "index": "index, built concurrently",
    "validate": "validated online",
}


@dataclass(frozen=True)
class Planner:
    session: Session
    shared: Mapping[str, str]
    options: Options
    database: Database
    may_lock: bool = True  # whether it may rehearse the file
    shows_rows: bool = False
    own: int = 0  # the operation that it is continuing, if any

    @property
    def _pacing(self) -> Pacing:
        return pacer.effective({}, self.database.defaults, self.options.pacing)

    def plans(self, part: Part, done: Collection[str] = (), *, as_steps: bool = False) -> list[Plan]:
        """For one schema. `done` has the ids of the changes to leave out."""
        assert isinstance(part.request, File)
        session, options = self.session, self.options
        changes = [
            current_settings.written_out(session, each, part.settings(self.shared))
            for each in part.request.changes
        ]
        usual = {**self.shared, **part.settings(self.shared)}
        pacing = self._pacing
        is_blind = not as_steps and _follows_a_file(session, self.own)
        with part.entered(session, self.shared):
            survey = Survey(session, usual, pacing.batch_size or _SMALL, is_blind=is_blind)
            arranged, warnings = arranging.arrange(survey, changes, options.allow, done, as_steps=as_steps)
            _require_possible(changes, arranged, options, part.schema)
        compiled: dict[Arranged, Plan] = {}

        def compile_batches(through: Session, each: Arranged) -> None:
            if each not in compiled:
                compiled[each] = self._batches(through, part, each)

        for each in arranged:
            if each.pieces[0].kind == BATCHES and each.pieces[0].is_checkable and not as_steps:
                compile_batches(session, each)
        checked_now = set(compiled)
        if self.may_lock:
            time_limit = min(pacing.deadline(session.value("health.deadlock_timeout")), 1.0) / 2
            with session.rolled_back():
                session.run(set_local(usual))
                warnings += rehearsal.rehearse(
                    session,
                    arranged,
                    usual,
                    compile_batches,
                    lock_timeout=pacing.lock_timeout,
                    time_limit=time_limit,
                    is_blind=is_blind,
                )
        found = [self._plan(part, each, compiled.get(each), is_now=each in checked_now) for each in arranged]
        return [replace(each, warnings=[*warnings, *each.warnings]) for each in found[:1]] + found[1:]

    def _batches(self, session: Session, part: Part, each: Arranged) -> Plan:
        change = each.pieces[0].change
        own = Part(
            Statement(change.text, is_in_script=True),
            change.written.place,
            part.schema,
            own_settings=each.settings,
        )
        return planning.make(
            session, own, self.shared, self.options, self.database, shows_rows=self.shows_rows
        )

    def _plan(self, part: Part, each: Arranged, compiled: Plan | None, *, is_now: bool) -> Plan:
        """With `is_now`, it was compiled against the schema as it is before the file starts."""
        first, own = each.pieces[0], replace(part, own_settings=each.settings)
        method = compiled.step.method if compiled else None
        known: dict[str, Any] = {
            "line": first.change.written.line,
            "changes": each.ids,
            "lines": [_line(piece, method) for piece in each.pieces if not piece.is_own],
        }
        tables = [table.oid for piece in each.pieces for table in piece.tables if table.oid]
        written = [piece.table.oid for piece in each.pieces if piece.table and piece.table.oid]
        if compiled and is_now:
            # An earlier step may yet change what it depends on, so what is stored is compiled afresh when it starts.
            return replace(compiled, stored=each.step, **known)
        each.step.method = method
        named = next((piece.table for piece in each.pieces if piece.table), None)
        table = named.as_table() if named else NO_TABLE
        rows = describing.rows_of(first) if first.kind == BATCHES else 0
        described = Compiled(
            step=each.step,
            table=table,
            family=written,
            writes=written,
            reads_tables=tables,
            rows=rows,
            warnings=(),
        )
        warnings = compiled.warnings if compiled else []
        return Plan(
            table, described, own.settings(self.shared), part.schema, self._pacing, [], warnings, own, **known
        )


def closing(part: Part, shared: Mapping[str, str], options: Options, line: int) -> Plan:
    """The last step of a corrected script, which removes whatever the script had added for itself before."""
    step = TransactionStep(text="-- what bgops has added for itself is removed", line=line, ends_file=True)
    compiled = Compiled(step=step, table=NO_TABLE, family=(), writes=(), reads_tables=(), rows=0, warnings=())
    pacing = pacer.effective({}, {}, options.pacing)
    return Plan(NO_TABLE, compiled, part.settings(shared), None, pacing, [], [], part, line=line)


def _follows_a_file(session: Session, own: int) -> bool:
    return bool(
        session.value("catalog.exists", name="bgops.leftovers")
        and session.value("ddl.unfinished_file", own=own)
    )


def _line(piece: Piece, method: str | None) -> Line:
    change = piece.change
    how = _HOW.get(piece.kind) or " by ".join(filter(None, ["batches", method]))
    lock = effects.lock(change, piece.kind)
    if piece.needs_swap:
        how = "filled in batches, then swapped" if piece.conversion else "built online, with the swap"
    if piece.is_quick and piece.scans and any(each.is_large for each in piece.tables):
        lock = effects.Lock.THROUGHOUT
    return Line(change.written.line, how, lock.value, describing.breaks(piece), change.text)


def _require_possible(
    changes: Sequence[Change], arranged: Sequence[Arranged], options: Options, schema: str | None
) -> None:
    if all(
        each.node.tag == "SelectStmt" and not each.node.intoClause and not is_write(each) for each in changes
    ):
        raise InvalidStatement(
            "the script only selects; give an UPDATE, DELETE, INSERT, MERGE or schema change. To write through a "
            "function in batches, put :batch where the range goes and name the walked table with --table"
        )
    for change in changes:
        if change.node.tag == "SelectStmt" and is_write(change) and not change.has_placeholder:
            raise change.refusal("it is a SELECT whose WITH clause writes; give that write by itself")
    if options.keep_undo and (
        other := next((each for each in arranged if each.pieces[0].kind != BATCHES), None)
    ):
        raise InvalidOption(
            f"--keep-undo cannot undo {other.pieces[0].change.written.place}, which does not run in batches; leave the "
            "option out, or give the statements that change rows by themselves"
        )
    for piece in (piece for each in arranged for piece in each.pieces):
        table, node = piece.table, piece.change.node
        if table and table.kind in "rp" and not piece.is_own:
            schemas.require_within(table.as_table(), schema)
        if (
            piece.kind == BATCHES
            and node.tag == "DeleteStmt"
            and not node.whereClause
            and "no-where" not in options.allow
        ):
            raise piece.change.refusal("this DELETE has no filter; add a WHERE, or give --allow no-where")
