"""A dry run's batches: tries them where the step says, narrows down those that fail, and scales up the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence

from bgops.batches import body
from bgops.batches.comparing import RowsBefore
from bgops.batches.protocol import BatchContext, Batches
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, with_hint
from bgops.db.keys import Chunk, Range, RowName
from bgops.dry_run import estimates
from bgops.dry_run.bench import Bench, Trial, Written
from bgops.dry_run.findings import Findings, Problem
from bgops.errors import DatabaseError
from bgops.steps.key_walk import WALKING, after_walking
from bgops.steps.stops import Again
from bgops.steps.watch import RUN_DEFERRED
from bgops.units import format_duration

_FIRST_SIZE, _LARGEST_SIZE = 500, 20_000
_GROWTH = 4
_MOST_ERRORS = 5
_MOST_COMPARED = 2000
_MOST_IN_A_BATCH = 5000
# The SQLSTATE of a batch that depends on earlier ones, which a dry run has rolled back.
CHILDREN_FIRST = "23BG0"


class Trials:
    def __init__(self, bench: Bench, step: Batches, findings: Findings) -> None:
        self._bench, self._step, self._findings = bench, step, findings
        self._size = min(bench.pacing.batch_size or step.first_size or _FIRST_SIZE, _LARGEST_SIZE)
        self.done: list[tuple[Trial, Chunk]] = []
        self.has_seen_all = True
        self.is_stopped = False
        step.context = BatchContext(bench.connection, bench.code, lambda: _MOST_IN_A_BATCH)
        step.saver.only_shows = True

    @property
    def trials(self) -> list[Trial]:
        return [trial for trial, _ in self.done]

    def try_start_of(self, span: Range) -> None:
        """Does one batch's worth of rows, or all of a range that is not much longer."""
        left, size = max(self._size, 0 if self._step.first_size else _FIRST_SIZE), self._size
        while left > 0 and self._bench.has_time and not self.is_stopped:
            chunk, trial = self._attempt(span, min(size, left))
            if isinstance(trial, Trial):
                self.done.append((trial, chunk))
                self._resize(trial)
            elif chunk.rows > 1 and size > 1 and classify(trial) is not ErrorKind.FATAL:
                size = max(min(size, chunk.rows) // _GROWTH, 1)
                continue
            else:
                self._report(chunk, trial)
                size = self._size
            if chunk.is_last:
                return
            span, left = Range(chunk.span.high, span.high), left - max(chunk.rows, 1)
        self.has_seen_all = False

    def repeat(self) -> Trial | None:
        """Runs the batch that wrote most once more. The second time, it writes no whole pages to the WAL."""
        # That would also repeat what its triggers or its handler do outside the database.
        if not self.done or self._step.side_effects or self._step.requires:
            return None
        _, chunk = max(self.done, key=lambda each: each[0].rows_written)
        _, trial = self._attempt(chunk.span, chunk.rows, shows=False)
        return trial if isinstance(trial, Trial) else None

    def conclude(
        self, spread: Sequence[Trial], rows: float, changed: float, listing_seconds: float = 0.0
    ) -> None:
        """Estimates a step that examines and changes so many rows. `spread` are the trials that are typical of it."""
        bench, findings, trials = self._bench, self._findings, self.trials
        if rows and not trials:
            findings.unknown.append("no batch succeeded, so nothing could be measured")
            return
        if changed and not findings.sample(1) and bench.sample:
            findings.unknown.append("the rows that it writes cannot be shown for this kind of work")
        repeat = self.repeat()
        findings.rows_changed = changed
        working = estimates.working_seconds(spread, repeat, rows, changed)
        findings.seconds = estimates.seconds(working, listing_seconds, rows, changed, bench.pacing)
        scale = changed / max(sum(trial.changed for trial in trials), 1)
        new_rows: Counter[str] = Counter()
        for trial in trials:
            for label, (inserted, updated, _) in trial.written.items():
                new_rows[label] += round(scale * (inserted + updated))
        self.add_sizes(
            trials, repeat, scale * sum(trial.rows_written for trial in trials) or changed, new_rows
        )

    def add_sizes(
        self, trials: Sequence[Trial], repeat: Trial | None, written: float, new_rows: Mapping[str, float]
    ) -> None:
        findings = self._findings
        extents = {label: self._bench.extent(name) for label, name in self._step.tables.items()}
        table_bytes = sum(each["total_bytes"] for each in extents.values())
        findings.wal_bytes = estimates.wal_bytes(trials, repeat, written, table_bytes)
        findings.growth_bytes = estimates.growth_bytes(new_rows, extents, findings.wal_bytes)
        if findings.wal_bytes is None:
            findings.unknown.append(
                "the WAL is unknown, because no row was written or the server does not tell its position"
            )

    def _attempt(
        self, span: Range, rows: int, *, shows: bool = True, is_repeat: bool = False
    ) -> tuple[Chunk, Trial | DatabaseError]:
        bench, step, chunk = self._bench, self._step, None
        step.saver.shown.clear()

        def batch() -> tuple[int, Written]:
            assert chunk
            timed = DeadlineSession(bench.connection, bench.deadline)
            outcome = body.write(step, timed, chunk, conditions)
            timed.run(RUN_DEFERRED)
            return outcome.changed, outcome.written

        try:
            with bench.rolled_back(WALKING):
                chunk = step.next_chunk(bench.connection, span, rows)
                conditions = step.select(bench.connection, chunk.span)
                bench.connection.run(after_walking(bench.settings))
                compares = (
                    shows
                    and not step.captures_rows
                    and sum(map(len, self._findings.samples)) < _MOST_COMPARED
                )
                selection = step.selection(chunk, conditions) if compares else None
                before = selection and RowsBefore(bench, selection)
                trial = bench.measure(chunk.rows, batch)
                shown = before.changes() if before else list(step.saver.shown)
        except Again:
            assert chunk
            if not is_repeat:
                return self._attempt(span, rows, shows=shows, is_repeat=True)
            return chunk, DatabaseError("the batch reached its deadline", "57014")
        except DatabaseError as error:
            if chunk is None or classify(error) is ErrorKind.TRANSIENT:
                raise
            return chunk, error
        if shows:
            self._findings.samples.append(shown)
        self._findings.batches += 1
        return chunk, trial

    def _resize(self, trial: Trial) -> None:
        if self._bench.pacing.batch_size is None and trial.examined >= self._size:
            fitting = min(self._bench.pacing.batch_time, self._bench.deadline / 2) / max(trial.seconds, 1e-6)
            self._size = max(min(int(self._size * min(fitting, _GROWTH)), _LARGEST_SIZE), min(self._size, 10))

    def _report(self, chunk: Chunk, error: DatabaseError) -> None:
        kind, findings, step = classify(error), self._findings, self._step
        self.has_seen_all = False
        if kind is ErrorKind.LOCKED:
            findings.unknown.append("some rows were not tried, because another transaction had locked them")
            return
        if error.sqlstate == CHILDREN_FIRST:
            self.is_stopped = True
            return
        if error.sqlstate == "23503" and step.deletes_in_order:
            findings.unknown.append(
                "some rows were not tried, because the rows that refer to them must go first"
            )
            return
        text = with_hint(error)
        if kind is ErrorKind.DEADLINE:
            text = f"it cannot be done within the {format_duration(self._bench.deadline)} batch timeout"
            text += f". {step.if_too_slow}" if step.if_too_slow else ""
        name = RowName((), ())
        if is_one_row := kind in (ErrorKind.BAD_ROW, ErrorKind.DEADLINE):
            with self._bench.rolled_back():
                name = step.row_name(self._bench.connection, chunk.span.high)
        findings.errors.append(Problem(name.table or self._bench.table.label, name.key, error.sqlstate, text))
        self.is_stopped = not is_one_row or len(findings.errors) >= _MOST_ERRORS
