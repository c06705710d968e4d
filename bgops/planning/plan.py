"""What an operation would do. `plan` prints this, and `enqueue` stores it, so the two cannot disagree."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from bgops.analysis.compiled import Compiled
from bgops.config import Database
from bgops.db import settings as batch_settings
from bgops.db.catalog import Table, estimated_rows
from bgops.db.errors import as_refusal
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidOption, InvalidStatement
from bgops.options import Options, Pacing
from bgops.pacing import pacer
from bgops.pacing.protocol import Review
from bgops.planning import schemas
from bgops.planning.parts import Part
from bgops.planning.requests import Statement, Subject
from bgops.statement import moves, warnings
from bgops.steps.protocol import Step

# The size of the batch that is shown and explained, unless --batch-size gives one.
TYPICAL_BATCH = 5000
_LARGEST_SHOWN = 100_000


@dataclass(frozen=True)
class Line:
    """How one statement of a file will run."""

    number: int
    how: str
    lock: str
    breaks: Sequence[str]  # the names that old code can no longer use
    text: str


@dataclass(frozen=True)
class Plan:
    table: Table
    compiled: Compiled
    settings: Mapping[str, str]  # those that it has beyond the operation's
    schema: str | None
    pacing: Pacing
    first_batch: list[str]
    warnings: list[str]
    part: Part
    line: int | None = None
    changes: Sequence[str] = ()
    lines: Sequence[Line] = ()  # only in a file
    stored: Step | None = None  # what is queued, if that is not `step`

    @property
    def step(self) -> Step:
        return self.compiled.step

    @property
    def rows(self) -> int:
        return self.compiled.rows

    @property
    def has_rows(self) -> bool:
        return bool(self.listing or self.compiled.span)

    @property
    def listing(self) -> str | None:
        """The query that is staged, if any is."""
        return None if self.step.method in ("range", None) else self.compiled.matching

    @property
    def batches(self) -> int:
        return math.ceil(self.rows / (self.pacing.batch_size or TYPICAL_BATCH))


def enter(session: Session, options: Options) -> dict[str, str]:
    """Puts the open savepoint under the settings that the batches will have, and returns them."""
    settings = batch_settings.record(session, options.set)
    return settings | {"row_security": "on" if "row-security" in options.allow else "off"}


def make_each(
    session: Session,
    parts: Sequence[Part],
    shared: Mapping[str, str],
    options: Options,
    database: Database,
    whole: Subject | None = None,
    *,
    shows_rows: bool = False,
) -> list[Plan]:
    """A plan for each part. `whole` is what `parts.subject` gave, if it was asked."""
    is_located = len(parts) == 1 and parts[0].schema is None

    def plan_of(part: Part) -> Plan:
        return make(
            session, part, shared, options, database, whole if is_located else None, shows_rows=shows_rows
        )

    plans: list[Plan] = []
    for part in parts:
        plans.append(plan_of(part))
        if len(plans) > 1 and (move := _as_move(plans[-2], plans[-1])):
            # Such a statement is refused if its rows depend on each other, and the next check then says what to do.
            with suppress(InvalidStatement):
                both = [*plans[-2].changes, *part.changes]
                plans[-2:] = [
                    plan_of(replace(part, request=Statement(move, is_in_script=True), changes=both))
                ]
        _require_no_late_writes(plans, options)
    if options.schemas and plans:
        _require_schemas_alike(session, plans, options.schemas)
    if options.cascade and plans and not any(plan.compiled.deletes for plan in plans):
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
    return list(dict.fromkeys(warning for plan in plans for warning in plan.warnings))


def make(
    session: Session,
    part: Part,
    shared: Mapping[str, str],
    options: Options,
    database: Database,
    subject: Subject | None = None,
    *,
    shows_rows: bool,
) -> Plan:
    with part.entered(session, shared):
        subject = subject or part.request.locate(session, options, part.schema)
        pacing = pacer.effective({}, database.defaults, options.pacing)
        return _make(
            session, subject, subject.compile(shows_rows), part, part.settings(shared), pacing, database
        )


def _make(
    session: Session,
    subject: Subject,
    compiled: Compiled,
    part: Part,
    settings: Mapping[str, str],
    pacing: Pacing,
    database: Database,
) -> Plan:
    # A sweep walks one table, but goes by the name of the one that it checks.
    is_own = compiled.table.oid == subject.table.oid and part.schema is None
    table = subject.table if is_own else compiled.table
    found = [*compiled.warnings, *pacer.review(Review(session, pacing, database, table.oid, table.label))]
    with as_refusal():
        # The planner rightly scans a small table for a large share of its rows, which deserves no warning.
        size = min(pacing.batch_size or TYPICAL_BATCH, TYPICAL_BATCH, max(compiled.rows // 100, 10))
        first_batch = compiled.first_batch(size)
        if compiled.is_linear:
            found += [
                each
                for text in first_batch
                for each in warnings.whole_scans(session, text, compiled.unindexed)
            ]
        if size < (pacing.batch_size or 0):
            first_batch = compiled.first_batch(min(pacing.batch_size or 0, _LARGEST_SHOWN))
    return Plan(
        table, compiled, settings, part.schema, pacing, first_batch, found, part, part.line, part.changes
    )


def _as_move(copy: Plan, delete: Plan) -> str | None:
    is_possible = copy.schema == delete.schema and copy.compiled.copies_from and delete.compiled.deletes
    return (
        moves.as_one(copy.step.text, delete.step.text)
        if is_possible and not delete.compiled.is_cascade
        else None
    )


def _require_no_late_writes(plans: Sequence[Plan], options: Options) -> None:
    """The last step must not delete what an earlier one has copied."""
    *earlier, last = plans
    if "late-writes" in options.allow or not last.compiled.deletes:
        return
    for copy in (plan.compiled for plan in earlier if plan.schema == last.schema):
        if set(copy.copies_from) & set(last.compiled.writes):
            raise InvalidStatement(
                f"{last.part.place} deletes from a table that an earlier one copies, so a row that the application "
                "writes in between would be lost; move the rows in one statement, as in WITH moved AS (DELETE ... "
                "RETURNING *) INSERT ... SELECT * FROM moved, or give --allow late-writes if nothing writes to them"
            )


def _require_schemas_alike(session: Session, plans: Sequence[Plan], pattern: str) -> None:
    dependencies = [plan.step.dependencies for plan in plans]
    tables = {
        each.relname
        for found in dependencies
        for each in found.mentions
        if each.name == identifier(each.relname)
    }
    functions = {name for plan in plans for name in plan.compiled.functions}
    schemas.require_alike(session, schemas.matching(session, pattern), tables, functions)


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
    if matching is None:
        return None
    return estimated_rows(session, matching) if plan.has_rows else 0
