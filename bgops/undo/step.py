"""The step of an undo. A saved row that cannot be undone is recorded as a conflict, and left alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bgops.batches import transaction as batch
from bgops.batches.step import BatchedStep
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, is_permanent
from bgops.db.keys import Chunk, Key, Range, RowName, format_key
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, InvalidStatement
from bgops.steps.counts import Count
from bgops.steps.protocol import Worker
from bgops.steps.saved_tables import DELETE, INSERT, UPDATE, SavedTable
from bgops.steps.stops import Again, Failure
from bgops.steps.watch import Observer
from bgops.store import operations
from bgops.text import plural
from bgops.undo import store
from bgops.undo.restorer import Restorer
from bgops.undo.store import Slice
from bgops.undo.targets import Targets
from bgops.undo.walk import SavedWalker
from bgops.waits import Hold, MustWait, WaitKind

_ROWS_LOOKED_AT = 5000


@dataclass(kw_only=True)
class UndoStep(BatchedStep):
    kind = "undo"

    undoes: int
    saved_rows: int
    force: bool

    _observer: Observer = field(init=False, default_factory=Observer)
    _targets: Targets = field(init=False, default_factory=Targets)
    _slices: Sequence[Slice] = field(init=False, default=())  # of the latest chunk
    # A batch that could not be made smaller and was rejected, with the error.
    _rejected: tuple[Chunk, DatabaseError] | None = field(init=False, default=None)

    @property
    def _walker(self) -> SavedWalker:
        return SavedWalker(self.undoes, self.record.id if self.record.staging_rounds else None)

    def fix_range(self, worker: Worker) -> None:
        self._find_earlier_edits(worker, is_retry=False)
        with worker.connection.transaction():
            span = self._walker.bounds(worker.connection)
            operations.set_bounds(worker.connection, self.record, span, self.saved_rows, ())

    def rows_before_start(self, connection: Connection, enough: int) -> int:
        return self.saved_rows

    def rows_due(self, session: Session) -> int:
        return store.count_conflicts(session, self.record, is_due=True)

    def begin_round(self, worker: Worker) -> None:
        connection = worker.connection
        self._find_earlier_edits(worker, is_retry=True)
        with connection.transaction():
            operations.lock(connection, self.record)
            if self.needs_round(connection):
                whole = self._walker.bounds(connection)
                store.begin_retry(
                    connection, self.record, whole.high if whole else self.record.first_key or ()
                )

    def _find_earlier_edits(self, worker: Worker, *, is_retry: bool) -> None:
        """A row that several steps changed is restored wholly or not at all, so its first change is judged first."""
        connection = worker.connection
        if (
            self.force
            or not self.is_ordered
            or not (ignored := _changed_again(store.layouts_by_step(connection, self.undoes)))
        ):
            return
        walker = SavedWalker(self.undoes, self.record.id if is_retry else None)
        settings = batch.settings(self.record, worker.slot, worker.pacer.pacing.lock_timeout)
        span = walker.bounds(connection)
        with worker.long_statement():
            while span:
                with connection.transaction(settings), connection.interruptible():
                    chunk, slices = walker.next_slices(connection, span, _ROWS_LOOKED_AT)
                    targets = Targets()
                    targets.read(connection, [each.table for each in slices], force=False)
                    restorer = Restorer(connection, self.record, self._observer, targets, is_ordered=True)
                    for each in slices:
                        if (
                            columns := ignored.get((each.step, each.table.name, each.table.verb))
                        ) is not None:
                            wanted = store.due(connection, self.record, each.numbers) if is_retry else None
                            for segment in restorer.load([each], wanted):
                                restorer.add_conflicts({segment: segment.edited(columns)})
                span = chunk.rest_of(span)

    def why_unfinished(self, session: Session) -> Hold | Failure | None:
        if not (count := store.count_conflicts(session, self.record, is_due=False)):
            return super().why_unfinished(session)
        first = store.first_conflict(session, self.record)
        causes = count - first["consequences"] or count
        more = (
            f", with {plural(count - causes, 'other row')} that cannot go back without them"
            if causes < count
            else ""
        )
        summary = f"the rest is undone, but {plural(causes, 'conflict')} had to be left alone{more}"
        row = f"the key {format_key(first['key'])} in" if first["key"] else "a row of"
        fix = f"To leave them so, cancel operation {self.record.id}. Otherwise resolve them"
        if not self.force:
            fix += " (--force overwrites later edits, and helps with nothing else)"
        return Failure(
            f"{summary}. The first is {row} {first['table_name']}: {first['reason']}", summary, fix
        )

    def next_chunk(self, session: Session, span: Range, rows: int) -> Chunk:
        chunk, self._slices = self._walker.next_slices(session, span, rows)
        return chunk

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
        restorer = Restorer(
            transaction,
            self.record,
            self._observer,
            self._targets,
            force=self.force,
            is_ordered=self.is_ordered,
        )
        wanted = None
        if self.record.staging_rounds:
            wanted = store.take_due(
                transaction, self.record, [n for each in self._slices for n in each.numbers]
            )
        with transaction.paused() as connection:
            self._targets.read(connection, [each.table for each in self._slices], force=self.force)
        segments = restorer.load(self._slices, wanted)
        rejected, self._rejected = self._rejected, None
        if rejected and rejected[0] == chunk:
            error = rejected[1]
            restorer.add_conflicts(
                {each: each.all_conflicts(str(error)) for each in segments}, error.sqlstate
            )
            return 0
        changed = restorer.undo(segments)
        restorer.finish()
        return changed

    def after_error(self, error: DatabaseError, chunk: Chunk) -> DatabaseError:
        if is_permanent(error) and self._targets.were_reused:
            self._targets = Targets()
            raise Again
        error = _without_saved_values(error)
        if self._slices and (chunk.rows == 1 or self._slices[0].table.is_atomic):
            if self.is_ordered:
                _wait_for_row(error)
            if classify(error) is ErrorKind.BAD_ROW:
                self._rejected = chunk, error
                raise Again
        return error


def _changed_again(layouts: Sequence[tuple[int, SavedTable]]) -> dict[tuple[int, str, str], set[str]]:
    """For each step, table and verb whose rows a later step may have changed again, the columns that those set."""
    found = {}
    for step, table in layouts:
        later = [other for number, other in layouts if number > step and other.name == table.name]
        columns = {column.name for other in later if other.verb == UPDATE for column in other.columns}
        # After an INSERT, or a change of the key, the row that has the key may be another.
        is_same_row = all(other.verb != INSERT for other in later) and columns.isdisjoint(
            c.name for c in table.key
        )
        if table.verb != DELETE and columns and is_same_row:
            found[step, table.name, table.verb] = columns
    return found


def _without_saved_values(error: DatabaseError) -> DatabaseError:
    """A trigger's message can quote a value under any SQLSTATE, and so can a type's. A constraint's does not."""
    is_about_value = classify(error) is ErrorKind.BAD_ROW and not error.sqlstate.startswith("23")
    if is_about_value or (error.has_context and is_permanent(error)):
        return DatabaseError(
            "the server or a trigger rejects a saved row; the server's log says why", error.sqlstate
        )
    return error


def _wait_for_row(error: DatabaseError) -> None:
    """Setting the row aside would let earlier saved rows go first."""
    kind = {ErrorKind.LOCKED: WaitKind.ROW_LOCK, ErrorKind.DEADLINE: WaitKind.DEADLINE}.get(classify(error))
    if kind:
        raise MustWait(Hold(kind, "the next saved row must be undone before the others"))
