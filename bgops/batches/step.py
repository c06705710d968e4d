"""The life of a step that runs in batches: its range is fixed, jobs tile it, and each batch moves a job's cursor."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from bgops.batches import transaction
from bgops.batches.job_runner import JobRunner
from bgops.batches.protocol import BatchContext, Batches
from bgops.db.errors import REFUSED, ErrorKind, classify
from bgops.db.keys import Range
from bgops.db.session import Connection, Session
from bgops.db.settings import for_reading
from bgops.errors import DatabaseError
from bgops.steps import bad_rows
from bgops.steps.key_walk import WALKING
from bgops.steps.protocol import Worker
from bgops.steps.stops import Ending, Failed, Failure, SchemaChanged, Stop, TriggerWrites
from bgops.store import jobs, operations, steps
from bgops.waits import Hold, WaitKind


@dataclass(kw_only=True)
class BatchedStep(Batches):
    _jobs: JobRunner = field(init=False, repr=False)

    @abstractmethod
    def fix_range(self, worker: Worker) -> None:
        """Adds the first job, which covers all the rows, unless there are none."""

    @abstractmethod
    def rows_before_start(self, connection: Connection, enough: int) -> int:
        """`rows_left`, for a step whose range is not yet fixed."""

    def rows_due(self, session: Session) -> int:
        """The rows that no job covers, and that are to be tried again in another round."""
        return 0

    def begin_round(self, worker: Worker) -> None:
        """Adds a job for the rows that are due. It is called once every job is done."""

    def why_unfinished(self, session: Session) -> Hold | Failure | None:
        """Asked once no job is left and no row is due."""
        return (
            bad_rows.at_the_end(session, self.record, self.record.bad_rows) if self.record.bad_rows else None
        )

    def prepare(self, worker: Worker) -> None:
        if self.first_size and not worker.pacer.sizing.fixed:
            worker.pacer.sizing = replace(worker.pacer.sizing, size=self.first_size)
        self.context = BatchContext(worker.connection, worker.code, lambda: worker.pacer.sizing.size)
        self._jobs = JobRunner(worker, self)
        if self.has_first_look and not jobs.step_has_committed(worker.connection, self.record):
            with self._noting_trigger_writes(worker.connection):
                self.look_first(worker)
        if self.uses_time and "bgops.write_time" not in self.record.settings:
            worker.wait_for_allowance()
            with worker.connection.transaction():
                steps.fix_write_time(worker.connection, self.record)
            self._reload(worker.connection)
        if not self.record.bounded:
            self.fix_range(worker)
            self._reload(worker.connection)

    @property
    def has_first_look(self) -> bool:
        return bool(self.obstacles)

    def look_first(self, worker: Worker) -> None:
        """Fails the step before its first batch, if it would otherwise have to stop half done."""
        connection = worker.connection
        settings = transaction.settings(self.record, worker.slot, worker.pacer.pacing.lock_timeout)
        for query in self.obstacles:
            with (
                worker.long_statement(),
                connection.transaction(settings, read_only=True),
            ):
                connection.rows("staging.lift_limits")
                try:
                    with connection.interruptible():
                        found = connection.run(query).rows
                except DatabaseError as error:
                    # Batches name the row that such an error comes from.
                    if classify(error) is not ErrorKind.BAD_ROW:
                        raise
                    found = []
                if found:
                    raise DatabaseError(found[0]["reason"], REFUSED)

    @contextmanager
    def _noting_trigger_writes(self, connection: Connection) -> Iterator[None]:
        try:
            yield
        except TriggerWrites as seen:
            with connection.transaction():
                steps.outdate(connection, self.record, seen.tables)
            raise SchemaChanged from None

    def do_next(self, worker: Worker) -> bool:
        try:
            with self._noting_trigger_writes(worker.connection):
                if self._jobs.work_next():
                    return True
        except Failed as failed:
            if classify(failed.error) is ErrorKind.DEADLINE:
                raise Stop(Hold(WaitKind.DEADLINE, self.if_nothing_fits, seconds=5.0)) from None
            raise
        if not self.rows_due(worker.connection):
            return False
        self._reload(worker.connection)
        if not self.needs_round(worker.connection):
            return False
        self.begin_round(worker)
        self._reload(worker.connection)
        return True

    def needs_round(self, session: Session) -> bool:
        return self.rows_due(session) > 0 and self._has_no_job(session)

    def ending(self, session: Session) -> Ending | None:
        if not self.record.bounded or not self._has_no_job(session) or self.rows_due(session):
            return None
        return Ending(self.why_unfinished(session))

    def rows_left(self, connection: Connection, enough: int) -> int:
        """It counts the rows themselves, because a new table's statistics are unreliable."""
        if not self.record.bounded:
            return self.rows_before_start(connection, enough)
        with connection.transaction(for_reading(self.record.settings), WALKING, read_only=True):
            rows = self.rows_due(connection)
            for span in jobs.ranges_left(connection, self.record):
                rest: Range | None = span
                while rest and rows < enough:
                    chunk = self.next_chunk(connection, rest, enough - rows)
                    rows, rest = rows + chunk.rows, chunk.rest_of(span)
        return rows

    def _has_no_job(self, session: Session) -> bool:
        remaining = jobs.remaining(session, self.record)
        return not remaining.pending and not remaining.waiting

    def _reload(self, session: Session) -> None:
        """Another slot may have gone on to the next step, whose jobs this one would misread."""
        record = operations.load(session, self.record.id)
        if record.step != self.record.step:
            raise jobs.Lost
        self.record = record
