"""What an operation would do. `plan` prints this, and `enqueue` stores it, so the two cannot disagree."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from bgops.config import Database
from bgops.db import settings as batch_settings
from bgops.db.catalog import Table, estimated_rows, find_table
from bgops.db.errors import as_refusal
from bgops.db.keys import Range
from bgops.db.session import Session
from bgops.options import Options, Pacing
from bgops.pacing import pacer
from bgops.pacing.protocol import Review
from bgops.planning.requests import Subject
from bgops.planning.steps import Compiled, Step
from bgops.statement import warnings

# The size of the batch that is shown and explained, unless --batch-size gives one.
TYPICAL_BATCH = 5000
_LARGEST_SHOWN = 100_000


@dataclass(frozen=True)
class Plan:
    table: Table
    compiled: Compiled
    settings: Mapping[str, str]
    pacing: Pacing
    span: Range | None
    rows: int
    first_batch: list[str]
    warnings: list[str]

    @property
    def step(self) -> Step:
        return self.compiled.step

    @property
    def listing(self) -> str | None:
        """The query that is staged, if any is."""
        return None if self.step.method == "range" else self.compiled.matching

    @property
    def batches(self) -> int:
        return math.ceil(self.rows / (self.pacing.batch_size or TYPICAL_BATCH))


def enter(session: Session, options: Options) -> dict[str, str]:
    """Puts the open savepoint under the settings that the batches will have, and returns them."""
    settings = batch_settings.record(session, options.set)
    return settings | {"row_security": "on" if "row-security" in options.allow else "off"}


def make(
    session: Session, subject: Subject, settings: Mapping[str, str], options: Options, database: Database
) -> Plan:
    compiled, table = subject.compile(), subject.table
    step, pacing = compiled.step, pacer.effective({}, database.defaults, options.pacing)
    if step.relation != table.oid:
        table = find_table(session, step.walker.table)
    found = [*compiled.warnings, *pacer.review(Review(session, pacing, database, table.oid, table.label))]
    with as_refusal():
        span = step.walker.bounds(session)
        rows = step.walker.estimate(session, span, step.family) if span else 0
        first_batch = []
        if span:
            # The planner rightly scans a small table for a large share of its rows, which deserves no warning.
            size = min(pacing.batch_size or TYPICAL_BATCH, TYPICAL_BATCH, max(rows // 100, 10))
            first_batch = _batch_sql(session, step, span, size)
            for text in first_batch if compiled.is_linear else ():
                found += warnings.whole_scans(session, text, compiled.unindexed)
            if size < (pacing.batch_size or 0):
                first_batch = _batch_sql(session, step, span, min(pacing.batch_size or 0, _LARGEST_SHOWN))
    return Plan(table, compiled, settings, pacing, span, rows, first_batch, list(dict.fromkeys(found)))


def _batch_sql(session: Session, step: Step, span: Range, rows: int) -> list[str]:
    conditions, first = step.walker.example(session, span, rows)
    return [step.work.sql(step.walker, condition, first) for condition in conditions]


def explain(session: Session, plan: Plan) -> list[str]:
    return [
        line
        for text in filter(None, [plan.listing, *plan.first_batch])
        for row in session.run(f"EXPLAIN {text}").rows
        for line in row.values()
    ]


def matching_rows(session: Session, plan: Plan) -> int | None:
    """The planner's guess at the rows that the filter matches."""
    matching = plan.compiled.matching
    return None if matching is None else estimated_rows(session, matching) if plan.span else 0
