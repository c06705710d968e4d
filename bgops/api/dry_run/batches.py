"""Tries one step's batches at the places that were chosen, and narrows down those that fail."""

from collections.abc import Sequence
from dataclasses import replace

from bgops.api.dry_run.bench import Bench, Trial
from bgops.api.dry_run.findings import Findings, Problem
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, with_hint
from bgops.db.keys import Chunk, Range
from bgops.db.quoting import identifier
from bgops.errors import DatabaseError
from bgops.planning.plan import Plan
from bgops.store.saved_tables import Change
from bgops.units import format_duration
from bgops.walkers.protocol import WALKING, Walker, after_walking
from bgops.walkers.staged import StagedWalker
from bgops.work.protocol import Work

_FIRST_SIZE, _LARGEST_SIZE = 500, 20_000
_GROWTH = 4
_MOST_ERRORS = 5
_MOST_COMPARED = 2000


class Batches:
    def __init__(self, bench: Bench, plan: Plan, walker: Walker, work: Work, findings: Findings) -> None:
        self._bench, self._plan, self._walker, self._work, self._findings = (
            bench,
            plan,
            walker,
            work,
            findings,
        )
        self._size = min(bench.pacing.batch_size or work.first_size or _FIRST_SIZE, _LARGEST_SIZE)
        self.trials: list[tuple[Trial, Chunk]] = []
        self.has_seen_all = True
        self.is_stopped = False

    def try_start_of(self, span: Range) -> None:
        """Does one batch's worth of rows, or all of a range that is not much longer."""
        left, size = max(self._size, 0 if self._work.first_size else _FIRST_SIZE), self._size
        while left > 0 and self._bench.has_time and not self.is_stopped:
            chunk, trial = self._attempt(span, min(size, left), self._work)
            if isinstance(trial, Trial):
                self.trials.append((trial, chunk))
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

    def repeat(self, chunk: Chunk, work: Work) -> Trial | None:
        """The second time, a batch writes no whole pages to the WAL."""
        _, trial = self._attempt(chunk.span, chunk.rows, work, shows=False)
        return trial if isinstance(trial, Trial) else None

    def _attempt(
        self, span: Range, rows: int, work: Work, *, shows: bool = True
    ) -> tuple[Chunk, Trial | DatabaseError]:
        bench, walker, chunk = self._bench, self._walker, None
        work.saver.shown.clear()
        try:
            with bench.rolled_back(WALKING):
                chunk = walker.next_chunk(bench.connection, span, rows)
                conditions = walker.conditions(bench.connection, chunk.span)
                bench.connection.run(after_walking(bench.settings))
                compares = shows and not work.saves and sum(map(len, self._findings.samples)) < _MOST_COMPARED
                before = self._rows(conditions) if compares else {}
                timed = DeadlineSession(bench.connection, bench.deadline)
                trial = bench.measure(timed, work, chunk.rows, lambda: work.run(timed, chunk, conditions))
                shown = (
                    self._differences(before, self._rows(conditions)) if before else list(work.saver.shown)
                )
        except DatabaseError as error:
            if chunk is None or classify(error) is ErrorKind.TRANSIENT:
                raise
            return chunk, error
        self._findings.samples += [shown] * shows
        self._findings.batches += 1
        return chunk, trial

    def _resize(self, trial: Trial) -> None:
        if self._bench.pacing.batch_size is None and trial.examined >= self._size:
            fitting = min(self._bench.pacing.batch_time, self._bench.deadline / 2) / max(trial.seconds, 1e-6)
            self._size = max(min(int(self._size * min(fitting, _GROWTH)), _LARGEST_SIZE), min(self._size, 10))

    def _report(self, chunk: Chunk, error: DatabaseError) -> None:
        kind, findings, walker = classify(error), self._findings, self._plan.step.walker
        if kind is ErrorKind.LOCKED:
            findings.unknown.append("some rows were not tried, because another transaction had locked them")
        elif (
            error.sqlstate == "23503" and isinstance(walker, StagedWalker) and walker.cycle_place is not None
        ):
            findings.unknown.append(
                "some rows were not tried, because the rows that refer to them must go first"
            )
        else:
            text = with_hint(error)
            if kind is ErrorKind.DEADLINE:
                text = f"it cannot be done within the {format_duration(self._bench.deadline)} batch timeout"
                text += f". {self._work.if_too_slow}" if self._work.if_too_slow else ""
            is_one_row = kind in (ErrorKind.BAD_ROW, ErrorKind.DEADLINE)
            key = self._walker.name_of(self._bench.connection, chunk.span.high) if is_one_row else ()
            findings.errors.append(Problem(self._plan.table.label, key, error.sqlstate, text))
            self.is_stopped = not is_one_row or len(findings.errors) >= _MOST_ERRORS
        self.has_seen_all = False

    def _rows(self, conditions: Sequence[str]) -> dict[tuple[str, ...], list[str | None]]:
        """For work that cannot show its own rows. It tells only what happens to the walked table."""
        walker, table = self._walker, self._walker.qualifier
        if isinstance(walker, StagedWalker) and walker.is_keyless:
            return {}
        key = ", ".join(f'concat({column.reference(table)}) COLLATE "C"' for column in walker.columns)
        values = (f"{table}.{identifier(name)}" for name in self._plan.table.columns)
        cells = ", ".join(
            f'CASE num_nulls({value}) WHEN 0 THEN concat({value}) END COLLATE "C"' for value in values
        )
        return {
            tuple(row["key"]): row["cells"]
            for condition in conditions
            if (rows := walker.rows_in(condition))
            for row in self._bench.connection.run(
                f"SELECT ARRAY[{key}] AS key, ARRAY[{cells}] AS cells {rows}"
            ).rows
        }

    def _differences(
        self, before: dict[tuple[str, ...], list[str | None]], after: dict[tuple[str, ...], list[str | None]]
    ) -> list[Change]:
        table, found = self._plan.table, []
        for key, old in before.items():
            gone = Change(table.label, key, dict(zip(table.columns, old, strict=True)), None)
            if key not in after:
                found.append(gone)
            elif differing := [
                each for each in zip(table.columns, old, after[key], strict=True) if each[1] != each[2]
            ]:
                found.append(
                    replace(
                        gone, before={n: a for n, a, _ in differing}, after={n: b for n, _, b in differing}
                    )
                )
        return found
