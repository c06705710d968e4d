"""Tries one step's batches at the places that were chosen, and narrows down those that fail."""

from collections.abc import Mapping, Sequence

from bgops.api.dry_run.bench import Bench, Trial
from bgops.api.dry_run.findings import Findings, Problem
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import ErrorKind, classify, with_hint
from bgops.db.keys import Chunk, Range
from bgops.db.quoting import identifier, literal
from bgops.db.session import Row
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
                shown = self._differences(before, conditions) if before else list(work.saver.shown)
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

    def _rows(self, conditions: Sequence[str]) -> dict[object, Row]:
        """For work that cannot show its own rows. It tells only what happens to the walked table."""
        walker, table = self._walker, self._walker.qualifier
        is_keyless = isinstance(walker, StagedWalker) and walker.is_keyless and not walker.inserts
        texts = (f'concat({column.reference(table)}) COLLATE "C"' for column in walker.columns)
        key = f"ARRAY[{'' if is_keyless else ', '.join(texts)}]::text[]"
        return {
            tuple(row["key"]) if self._has_unique_key else (row["part"], row["place"]): row
            for condition in conditions
            if (rows := f"FROM {walker.source}, {condition}" if is_keyless else walker.rows_in(condition))
            for row in self._bench.connection.run(
                f"SELECT {key} AS key, {table}.tableoid::regclass::text AS part, {table}.ctid::text AS place, "
                f"{self._cells(table)} AS cells, has_table_privilege({table}.tableoid, 'SELECT') AS can_follow {rows}"
            ).rows
            if self._has_unique_key or row["can_follow"]
        }

    @property
    def _has_unique_key(self) -> bool:
        walker = self._walker
        return not walker.is_keyless if isinstance(walker, StagedWalker) else getattr(walker, "unique", False)

    def _cells(self, table: str) -> str:
        values = (f"{table}.{identifier(name)}" for name in self._plan.table.columns)
        cells = (f'CASE num_nulls({value}) WHEN 0 THEN concat({value}) END COLLATE "C"' for value in values)
        return f"ARRAY[{', '.join(cells)}]"

    def _followed(self, before: Mapping[object, Row]) -> dict[object, Row]:
        """Without a unique key, a row is found again through the chain of its versions."""
        found: dict[object, Row] = {}
        for part in {row["part"] for row in before.values()}:
            places = [row["place"] for row in before.values() if row["part"] == part]
            rows = self._bench.connection.run(
                f"SELECT place, cells FROM (SELECT place, currtid2({literal(part)}, place::tid) AS latest "
                f"FROM unnest({literal(places)}::text[]) AS place OFFSET 0) AS old, "
                f"LATERAL (SELECT {self._cells('t')} AS cells FROM ONLY {part} t "
                "WHERE ctid = old.latest OFFSET 0) AS new"
            ).rows
            found |= {(part, row["place"]): row for row in rows}
        return found

    def _differences(self, before: Mapping[object, Row], conditions: Sequence[str]) -> list[Change]:
        after = self._rows(conditions) if self._has_unique_key else self._followed(before)
        table, found = self._plan.table, []
        for name, row in before.items():
            old = dict(zip(table.columns, row["cells"], strict=True))
            if name not in after:
                found.append(Change(table.label, row["key"], old, None))
                continue
            cells = zip(table.columns, after[name]["cells"], strict=True)
            if new := {column: value for column, value in cells if value != old[column]}:
                found.append(Change(table.label, row["key"], {column: old[column] for column in new}, new))
        return found
