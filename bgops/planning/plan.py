"""What an operation would do. `plan` prints this, and `enqueue` stores it, so the two cannot disagree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bgops.config import Database
from bgops.db import settings as batch_settings
from bgops.db.catalog import Table, estimated_rows, find_table
from bgops.db.errors import as_refusal
from bgops.db.keys import Range
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidOption, InvalidStatement
from bgops.options import Options, Pacing
from bgops.pacing import pacer
from bgops.pacing.protocol import Review
from bgops.planning.parts import Part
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
    settings: Mapping[str, str]  # those that it has beyond the operation's
    schema: str | None
    pacing: Pacing
    span: Range | None
    rows: int
    first_batch: list[str]
    warnings: list[str]

    @property
    def step(self) -> Step:
        return self.compiled.step

    @property
    def full_name(self) -> str:
        return identifier(self.table.schema, self.table.name)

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


def make_all(
    session: Session,
    parts: Sequence[Part],
    shared: Mapping[str, str],
    options: Options,
    database: Database,
    whole: Subject | None = None,
) -> list[Plan]:
    """A plan for each part. `whole` is what `parts.subject` gave, if it was asked."""
    plans = []
    for part in parts:
        with part.entered(session, shared):
            is_located = whole and len(parts) == 1 and part.schema is None
            subject = whole if whole and is_located else part.request.locate(session, options)
            plans.append(_in_schema(_make(session, subject, part, shared, options, database)))
    if options.cascade and not any(plan.compiled.deletes for plan in plans):
        raise InvalidOption(
            f"{'--follow' if options.follow else '--cascade'} is only for a DELETE; leave it out"
        )
    used = {"all"}.union(*(plan.compiled.followed for plan in plans))
    if unused := [text for text in options.follow if text not in used]:
        raise InvalidOption(
            f"--follow names {unused[0]}, which does not lead from any table that is deleted from; also name the "
            "links in between, which bgops plan --cascade shows"
        )
    return plans


def warnings_of(plans: Sequence[Plan]) -> list[str]:
    found = [warning for plan in plans for warning in plan.warnings]
    if len(plans) > 1 and sum(plan.schema == plans[0].schema for plan in plans) > 1:
        found.insert(
            0,
            "a script is not atomic: its statements run one after another, each in many transactions, and a failure "
            "leaves the earlier ones done",
        )
    return list(dict.fromkeys(found))


def _in_schema(plan: Plan) -> Plan:
    """Without their schemas, the tables of all steps would have the same names."""
    if plan.schema is None:
        return plan
    targets = plan.compiled.targets or [plan.table]
    for table in targets:
        if table.schema != plan.schema:
            raise InvalidStatement(
                f"it would write {table.schema}.{table.name}, which is not in that schema, and would do so again for "
                "other schemas; name the table without a schema, and narrow --schemas to the schemas that have it"
            )
    names = plan.step.work.tables
    must_exist = [identifier(table.schema, table.name) for table in targets]
    work = replace(plan.step.work, tables={name: name for name in names.values()}, must_exist=must_exist)
    table = replace(plan.table, label=names.get(plan.table.label, plan.table.label))
    return replace(plan, table=table, compiled=replace(plan.compiled, step=replace(plan.step, work=work)))


def _make(
    session: Session,
    subject: Subject,
    part: Part,
    shared: Mapping[str, str],
    options: Options,
    database: Database,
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
        if span and not compiled.is_cascade:
            # The planner rightly scans a small table for a large share of its rows, which deserves no warning.
            size = min(pacing.batch_size or TYPICAL_BATCH, TYPICAL_BATCH, max(rows // 100, 10))
            first_batch = _batch_sql(session, compiled, span, size)
            for text in first_batch if compiled.is_linear else ():
                found += warnings.whole_scans(session, text, compiled.unindexed)
            if size < (pacing.batch_size or 0):
                first_batch = _batch_sql(session, compiled, span, min(pacing.batch_size or 0, _LARGEST_SHOWN))
    settings = part.settings(shared)
    return Plan(table, compiled, settings, part.schema, pacing, span, rows, first_batch, found)


def _batch_sql(session: Session, compiled: Compiled, span: Range, rows: int) -> list[str]:
    """What saves the rows is left out, as it is long, and needs bgops to be installed."""
    step, work = compiled.step, compiled.without_saving or compiled.step.work
    conditions, first = step.walker.example(session, span, rows)
    return [work.sql(step.walker, condition, first) for condition in conditions]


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
