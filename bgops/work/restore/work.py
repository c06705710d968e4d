"""One batch of an undo. A saved row that cannot be undone is recorded as a conflict, and left alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, is_permanent
from bgops.db.keys import Chunk, Range
from bgops.db.quoting import literal, set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError, Refused
from bgops.store import saved
from bgops.store.saved import Slice
from bgops.store.saved_tables import DELETE, INSERT, UPDATE, SavedTable
from bgops.waits import Hold, MustWait, WaitKind
from bgops.walkers.protocol import Walker
from bgops.walkers.saved import SavedWalker
from bgops.work.protocol import Work, WorkContext
from bgops.work.restore import target
from bgops.work.restore.segment import Segment

_CONFLICT = "55000"  # the row is not in the state that is needed
_KEPT_BY_TRIGGER = "a trigger kept it from being written"


@dataclass(kw_only=True)
class RestoreWork(Work):
    kind = "restore"

    force: bool

    _context: WorkContext = field(init=False)
    _targets: dict[str, target.Target] = field(init=False, default_factory=dict)

    def open(self, context: WorkContext) -> None:
        self._context = context

    def sql(self, walker: Walker, condition: str, span: Range | None = None) -> str:
        return (
            " UNION ALL ".join(
                f"SELECT FROM (SELECT FROM {name} FOR UPDATE) AS locked" for name in self.tables.values()
            )
            or "SELECT"
        )

    def run(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        walker = self._context.walker
        assert isinstance(walker, SavedWalker)
        self._targets.clear()
        try:
            return self._run(transaction, walker, chunk)
        except DatabaseError as error:
            raise _without_saved_values(error) from None

    def _run(self, transaction: DeadlineSession, walker: SavedWalker, chunk: Chunk) -> int:
        units = [list(each) for _, each in groupby(walker.slices(transaction, chunk.span), _unit)]
        if len(units) != 1 or (chunk.rows > 1 and not units[0][0].table.is_atomic):
            changed = sum(self._undo(transaction, self._load(transaction, unit)) for unit in units)
            transaction.run("SET CONSTRAINTS ALL IMMEDIATE")
            return changed
        # This batch cannot be made smaller.
        segments = self._load(transaction, units[0])
        left_out = [set(segment.left_out) for segment in segments]
        try:
            with transaction.connection.atomic():
                changed = self._undo(transaction, segments)
                transaction.run("SET CONSTRAINTS ALL IMMEDIATE")
                return changed
        except DatabaseError as error:
            _wait_if_order_matters(walker, error)
            if classify(error) is not ErrorKind.BAD_ROW:
                raise
            reason = str(_without_saved_values(error))
            for segment, earlier in zip(segments, left_out, strict=True):
                segment.left_out = earlier
                self._add_conflicts(transaction, segment, segment.all_conflicts(reason), error.sqlstate)
            return 0

    def _load(self, session: Session, unit: Sequence[Slice]) -> list[Segment]:
        record, segments = self._context.record, list[Segment]()
        for table, found in groupby(unit, lambda each: each.table):
            slices, prefix = list(found), f"bgops.saved{len(segments)}_"
            numbers = [number for each in slices for number in each.numbers]
            session.run(
                set_local(
                    {"search_path": table.search_path, f"{prefix}0": f"{{{','.join(map(str, numbers))}}}"}
                )
            )
            later = saved.blocked(record, min(numbers)) if self._context.walker.is_ordered else None
            segments.append(
                Segment(
                    table,
                    self._target(session, table),
                    prefix,
                    numbers,
                    self.force,
                    saved.blocked(record),
                    later,
                )
            )
            saved.load(session, record, slices, prefix)
            if record.staging_rounds:
                segments[-1].left_out = set(numbers) - set(saved.take_due(session, record, numbers))
        return segments

    def _target(self, session: Session, table: SavedTable) -> target.Target:
        """Once in each batch, as the table can be altered between them."""
        if repr(table) not in self._targets:
            try:
                self._targets[repr(table)] = target.look_up(session, table, lock=True)
            except Refused as refusal:
                raise DatabaseError(str(refusal), "55000") from None
        return self._targets[repr(table)]

    def _undo(self, session: Session, segments: Sequence[Segment]) -> int:
        deleted, updated, inserted = (
            [s for s in segments if s.saved.verb == verb] for verb in (DELETE, UPDATE, INSERT)
        )
        changed = self._write_together(session, deleted)
        changed += sum(self._update(session, segment) for segment in updated if segment.size)
        for segment in inserted:
            session.run(segment.lock())
        return changed + self._write_together(session, inserted)

    def _write_together(self, session: Session, segments: Sequence[Segment]) -> int:
        """A conflict can make others of the rows conflicts too, so they are looked for until there is no new one."""
        others = [segment for segment in segments if segment.saved.is_atomic]
        while (
            sum(self._add_conflicts(session, each, each.conflicts(others)) for each in segments if each.size)
            and others
        ):
            pass
        if not (segments := [segment for segment in segments if segment.size]):
            return 0
        if len(segments) == 1:
            count = session.run(segments[0].write(others)).count
        else:
            writes = ", ".join(
                f"w{n} AS ({segment.write(others)} RETURNING 1)" for n, segment in enumerate(segments)
            )
            counts = " + ".join(f"(SELECT count(*) FROM w{n})" for n in range(len(segments)))
            count = session.run(f"WITH {writes} SELECT {counts} AS count").rows[0]["count"]
        may_be_gone = self.force and segments[0].saved.verb == INSERT
        if count < sum(segment.size for segment in segments) and not may_be_gone:
            raise DatabaseError(_KEPT_BY_TRIGGER, "23000")
        return count

    def _update(self, session: Session, segment: Segment) -> int:
        """The statement's own filter keeps it off conflicts, so there is nothing to lock first."""
        (row,) = session.run(
            f"WITH written AS ({segment.write(())} RETURNING s.number) SELECT count(*), "
            f"CASE WHEN count(*) < {literal(segment.size)} THEN array_agg(number) END AS numbers FROM written"
        ).rows
        if row["count"] < segment.size:
            segment.left_out.update(row["numbers"] or ())
            self._add_conflicts(
                session, segment, segment.conflicts((), "it changed meanwhile, or " + _KEPT_BY_TRIGGER)
            )
        return int(row["count"])

    def _add_conflicts(
        self, session: Session, segment: Segment, found: str, sqlstate: str = _CONFLICT
    ) -> int:
        numbers = saved.add_conflicts(session, self._context.record, segment.saved.label, found, sqlstate)
        segment.left_out.update(numbers)
        return len(numbers)


def _without_saved_values(error: DatabaseError) -> DatabaseError:
    """A trigger's message can quote a value under any SQLSTATE, and so can a type's. A constraint's does not."""
    is_about_value = classify(error) is ErrorKind.BAD_ROW and not error.sqlstate.startswith("23")
    if is_about_value or (error.has_context and is_permanent(error)):
        return DatabaseError(
            "the server or a trigger rejects a saved row; the server's log says why", error.sqlstate
        )
    return error


def _unit(each: Slice) -> object:
    """Slices that are next to each other and have the same unit are undone in one statement."""
    return each.statement if each.table.is_atomic else (each.step, each.table)


def _wait_if_order_matters(walker: SavedWalker, error: DatabaseError) -> None:
    """Setting the row aside would let earlier saved rows go first."""
    kind = {ErrorKind.LOCKED: WaitKind.ROW_LOCK, ErrorKind.DEADLINE: WaitKind.DEADLINE}.get(classify(error))
    if kind and walker.is_ordered:
        raise MustWait(Hold(kind, "the next saved row must be undone before the others"))
