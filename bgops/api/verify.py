"""Counts, over today's key range, the rows that an operation should have left none of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from bgops.config import Database
from bgops.db.errors import as_refusal
from bgops.db.session import Connection
from bgops.errors import DatabaseError, InvalidStatement
from bgops.executor import read_only
from bgops.log import Log
from bgops.planning.kinds import load_step
from bgops.planning.steps import Step
from bgops.statement import recheck
from bgops.store import identities, operations
from bgops.store.operations import Record, Status
from bgops.text import plural
from bgops.walkers.protocol import Walker
from bgops.work.verify import VerifyWork


@dataclass(frozen=True)
class Verdict:
    examined: int
    matching: int
    is_complete: bool = True


def verify(
    connection: Connection,
    database: Database,
    operation: int,
    where: str | None = None,
    *,
    pacing: Mapping[str, str] | None = None,
    most_rows: float = math.inf,
) -> Verdict:
    """Gives up after `most_rows`. The result is recorded, but counts as clean only for a finished operation."""
    record = operations.load(connection, operation)
    walker, work = _compile(record, where)
    with as_refusal():
        try:
            verdict = _count(connection, record, walker, work, pacing or {}, Log(database.name), most_rows)
        except DatabaseError as error:
            if error.sqlstate != "25006":
                raise
            raise InvalidStatement(f"{error}; give a --where that only reads") from None
    if verdict.is_complete:
        is_clean = record.status is Status.FINISHED and not verdict.matching
        event = "verification failed" if verdict.matching else "verified"
        detail = f"{plural(verdict.matching, 'row')} of {verdict.examined:,} match {where or 'the filter'}"
        with connection.transaction():
            identities.set_verified(connection, operation, clean=is_clean)
            operations.note(connection, operation, event, detail)
    return verdict


def _compile(record: Record, where: str | None) -> tuple[Walker, VerifyWork]:
    step = load_step(record)
    if where is not None:
        matching = f"SELECT FROM {step.walker.source} WHERE ", f" AND {recheck.condition(where, '--where')}"
        return step.walker.unfiltered(), VerifyWork(text=where, matching=matching)
    if not step.work.recheck:
        raise InvalidStatement(
            f"the rows that operation {record.id} changed would still match its filter; "
            'say which rows are wrong with --where, as in --where "total_cents IS DISTINCT FROM total * 100"'
        )
    return step.walker, VerifyWork(text=step.work.text, matching=step.work.recheck)


def _count(
    connection: Connection,
    record: Record,
    walker: Walker,
    work: VerifyWork,
    pacing: Mapping[str, str],
    log: Log,
    most_rows: float,
) -> Verdict:
    with connection.transaction(read_only.settings(record), read_only=True):
        span = walker.bounds(connection)
        examined, matching = 0, work.count(connection, walker.unreachable())
    if span:
        step = Step(walker, work, record.family)
        for batch in read_only.run(connection, record, step, span, pacing, log, most_rows=most_rows + 1):
            examined, matching = examined + batch.examined, matching + batch.changed
    return Verdict(examined, matching, is_complete=examined <= most_rows)
