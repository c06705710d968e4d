"""What an operation would do. `plan` prints this, and `enqueue` stores it, so the two cannot disagree."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bgops.config import Database
from bgops.db import settings as batch_settings
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.engine.requests import Subject
from bgops.keys.key import Range
from bgops.keys.walk import WALKING, estimated_rows
from bgops.options import Options, Pacing
from bgops.pacing import health, vacuum
from bgops.pacing.governor import effective
from bgops.statement import warnings
from bgops.statement.prepare import Prepared, as_refusal
from bgops.units import format_duration
from bgops.work.batch import HandlerWork
from bgops.work.statement import StatementWork

# The batch that is shown, and whose plan is judged, where the size is adaptive.
TYPICAL_BATCH = 5000
_LARGEST_SHOWN = 100_000


@dataclass(frozen=True)
class Plan:
    subject: Subject
    prepared: Prepared
    settings: Mapping[str, str]
    pacing: Pacing
    span: Range | None
    rows: int
    first_batch: list[str]
    warnings: list[str]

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
    prepared = subject.prepare()
    walk = prepared.walk
    pacing = effective({}, database.defaults, options.pacing)
    found = [
        *prepared.warnings,
        *check_pacing(session, pacing, subject.table.oid, subject.table.label, database),
    ]
    with as_refusal():
        span = walk.bounds(session)
        rows = walk.estimate(session, span, prepared.tables) if span else 0
        first_batch = []
        if span:
            # A large share of a small table is rightly read by a whole scan, which would be no news.
            size = min(pacing.batch_size or TYPICAL_BATCH, TYPICAL_BATCH, max(rows // 100, 10))
            first_batch = _batch_sql(session, prepared, span, size)
            for text in first_batch:
                found += warnings.whole_scans(session, text)
            if size < (pacing.batch_size or 0):
                first_batch = _batch_sql(session, prepared, span, min(pacing.batch_size or 0, _LARGEST_SHOWN))
    return Plan(subject, prepared, settings, pacing, span, rows, first_batch, list(dict.fromkeys(found)))


def _batch_sql(session: Session, prepared: Prepared, span: Range, rows: int) -> list[str]:
    with session.probing():
        session.run(set_local(WALKING))
        conditions = prepared.walk.conditions(session, prepared.walk.step(session, span, rows).span)
    match prepared.definition["kind"]:
        case "statement":
            return list(map(StatementWork(prepared.definition).sql, conditions))
        case "handler":
            return list(map(HandlerWork(None, prepared.definition, prepared.walk).sql, conditions))
    return []


def check_pacing(
    session: Session, pacing: Pacing, table: int, label: str, database: Database
) -> Iterator[str]:
    """Refuses options that cannot work, and yields warnings about those that may not do what was meant."""
    if pacing.vacuum_every < math.inf:
        vacuum.require_owner(session, table, label)
    deadlock_timeout = session.value("health.deadlock_timeout")
    deadline = pacing.deadline(deadlock_timeout)
    if deadline >= deadlock_timeout:
        yield (
            f"--batch-timeout is not below the server's deadlock_timeout ({format_duration(deadlock_timeout)}), "
            "so the application may lose a deadlock with a batch"
        )
    if pacing.batch_size is None and max(deadline / 2, Pacing.batch_time) < pacing.batch_time < math.inf:
        yield f"batches will aim at {format_duration(deadline / 2)}, half of --batch-timeout, not at --batch-time"
    if pacing.lag_limit < math.inf:
        for name, lag in health.Health().lags(session, database.ignore_replicas):
            if lag is None:
                then = "it will not be held for lag" if pacing.max_lag is None else "it will be held"
                yield f"{health.UNREADABLE_LAG.format(name)}. Until then {then}"


def explain(session: Session, plan: Plan) -> list[str]:
    return [
        line
        for text in plan.first_batch
        for row in session.run(f"EXPLAIN {text}").rows
        for line in row.values()
    ]


def matching_rows(session: Session, plan: Plan) -> int | None:
    """The planner's guess at the rows that the filter matches."""
    matching = plan.prepared.matching
    return None if matching is None else estimated_rows(session, matching) if plan.span else 0
