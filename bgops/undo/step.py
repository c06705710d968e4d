"""The step of an undo. A saved row that cannot be undone is recorded as a conflict, and left alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from bgops.batches.body import RUN_DEFERRED
from bgops.batches.step import BatchedStep
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, is_permanent
from bgops.db.keys import Chunk, Key, Range, RowName, format_key
from bgops.db.quoting import literal, set_local
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, InvalidStatement, Refused
from bgops.steps.counts import Count
from bgops.steps.protocol import Worker
from bgops.steps.saved_tables import DELETE, INSERT, UPDATE, SavedTable
from bgops.steps.stops import Failure
from bgops.store import operations
from bgops.text import plural
from bgops.undo import store, target
from bgops.undo.segment import Segment
from bgops.undo.store import Slice
from bgops.undo.walk import SavedWalker
from bgops.waits import Hold, MustWait, WaitKind

_CONFLICT = "55000"  # the row is not in the state that is needed
_KEPT_BY_TRIGGER = "a trigger kept it from being written"


@dataclass(kw_only=True)
class UndoStep(BatchedStep):
    kind = "undo"

    undoes: int
    saved_rows: int
    force: bool

    _targets: dict[str, target.Target | None] = field(init=False, default_factory=dict)

    @property
    def _walker(self) -> SavedWalker:
        return SavedWalker(self.undoes, self.record.id if self.record.staging_rounds else None)

    def fix_range(self, worker: Worker) -> None:
        with worker.connection.transaction():
            span = self._walker.bounds(worker.connection)
            operations.set_bounds(worker.connection, self.record, span, self.saved_rows, ())

    def rows_before_start(self, connection: Connection, enough: int) -> int:
        return self.saved_rows

    def rows_due(self, session: Session) -> int:
        return store.count_conflicts(session, self.record, is_due=True)

    def begin_round(self, worker: Worker) -> None:
        connection = worker.connection
        with connection.transaction():
            operations.lock(connection, self.record)
            if self.needs_round(connection):
                whole = self._walker.bounds(connection)
                store.begin_retry(
                    connection, self.record, whole.high if whole else self.record.first_key or ()
                )

    def why_unfinished(self, session: Session) -> Hold | Failure | None:
        if not (count := store.count_conflicts(session, self.record, is_due=False)):
            return super().why_unfinished(session)
        summary = f"the rest is undone, but {plural(count, 'conflict')} had to be left alone"
        first, undo = store.first_conflict(session, self.record), self.record.id
        force = "" if self.force else ", with --force to overwrite values that have been edited"
        row = f"{format_key(first['key'])} in" if first["key"] else "a row of"
        return Failure(
            f"{summary}, such as {row} {first['table_name']}: {first['reason']}. bgops show {undo} lists them. To try "
            f"them again, run: bgops undo {self.undoes}{force}. To leave them as they are, run: bgops cancel {undo}",
            logged=summary,
        )

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        return self._walker.next_chunk(session, span, rows)

    def row_name(self, session: Session, key: Key) -> RowName:
        return self._walker.row_name(session, key)

    def require_runnable(self, session: Session) -> None:
        for name in self.tables.values():
            if session.value("catalog.exists", name=name):
                session.run(f"EXPLAIN SELECT FROM {name} FOR UPDATE")

    def counts(self, where: str | None) -> list[Count]:
        raise InvalidStatement(
            f"operation {self.record.id} is an undo, which has no filter. bgops show {self.record.id} lists the rows "
            f"that it left alone; to count others, run: bgops verify {self.undoes} --where SQL"
        )

    def write(self, transaction: DeadlineSession, chunk: Chunk, conditions: Sequence[str]) -> int:
        self._targets.clear()
        try:
            return self._write(transaction, chunk)
        except DatabaseError as error:
            raise _without_saved_values(error) from None

    def _write(self, transaction: DeadlineSession, chunk: Chunk) -> int:
        units = [list(each) for _, each in groupby(self._walker.slices(transaction, chunk.span), _unit)]
        if len(units) != 1 or (chunk.rows > 1 and not units[0][0].table.is_atomic):
            changed = sum(self._undo(transaction, self._load(transaction, unit)) for unit in units)
            transaction.run(RUN_DEFERRED)
            return changed
        # This batch cannot be made smaller.
        segments = self._load(transaction, units[0])
        left_out = [set(segment.left_out) for segment in segments]
        try:
            with transaction.connection.atomic():
                changed = self._undo(transaction, segments)
                transaction.run(RUN_DEFERRED)
                return changed
        except DatabaseError as error:
            if self.is_ordered:
                _wait_for_row(error)
            if classify(error) is not ErrorKind.BAD_ROW:
                raise
            reason = str(_without_saved_values(error))
            for segment, earlier in zip(segments, left_out, strict=True):
                segment.left_out = earlier
                self._add_conflicts(transaction, segment, segment.all_conflicts(reason), error.sqlstate)
            return 0

    def _load(self, session: Session, unit: Sequence[Slice]) -> list[Segment]:
        record, segments = self.record, list[Segment]()
        for table, found in groupby(unit, lambda each: each.table):
            slices, prefix = list(found), f"bgops.saved{len(segments)}_"
            numbers = [number for each in slices for number in each.numbers]
            due = store.take_due(session, record, numbers) if record.staging_rounds else numbers
            if (now := self._target(session, table)) is None:
                continue
            session.run(
                set_local(
                    {"search_path": table.search_path, f"{prefix}0": f"{{{','.join(map(str, numbers))}}}"}
                )
            )
            later = store.blocked(record, min(numbers)) if self.is_ordered else None
            left_out = set(numbers) - set(due)
            segments.append(
                Segment(table, now, prefix, numbers, self.force, store.blocked(record), later, left_out)
            )
            store.load(session, record, slices, prefix)
        return segments

    def _target(self, session: Session, table: SavedTable) -> target.Target | None:
        """Looks the table up once in each batch, as it can be altered between them."""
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
        numbers = store.add_conflicts(session, self.record, segment.saved.label, found, sqlstate)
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


def _wait_for_row(error: DatabaseError) -> None:
    """Setting the row aside would let earlier saved rows go first."""
    kind = {ErrorKind.LOCKED: WaitKind.ROW_LOCK, ErrorKind.DEADLINE: WaitKind.DEADLINE}.get(classify(error))
    if kind:
        raise MustWait(Hold(kind, "the next saved row must be undone before the others"))
