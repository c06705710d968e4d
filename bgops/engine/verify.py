"""Counts, in batches over today's key range, the rows that an operation should have left none of."""

import math
import time
from dataclasses import dataclass, replace

from bgops.db.failures import Trouble, trouble
from bgops.db.session import BOOKKEEPING, Connection
from bgops.errors import DatabaseError, InvalidStatement
from bgops.keys.key import Range
from bgops.keys.walk import WALKING, Walk, after_walking
from bgops.pacing.sizing import Batch, Sizing
from bgops.statement import recheck
from bgops.statement.prepare import as_refusal
from bgops.store import identities, operations
from bgops.store.operations import Record, Status
from bgops.text import plural

# Counting locks no rows, so these batches can be longer than those that write.
_BATCH_TIME = 0.2
_DEADLINE = 10.0


@dataclass(frozen=True)
class Verdict:
    examined: int
    matching: int
    is_complete: bool = True


def verify(
    connection: Connection, operation: int, where: str | None = None, *, most_rows: float = math.inf
) -> Verdict:
    """Gives up after `most_rows`. The result is recorded, but counts as clean only for a finished operation."""
    record = operations.load(connection, operation)
    with as_refusal():
        try:
            verdict = _count(connection, record, *_query(record, where), most_rows)
        except DatabaseError as error:
            if error.sqlstate != "25006":
                raise
            raise InvalidStatement(f"{error}; give a --where that only reads") from None
    if verdict.is_complete:
        with connection.transaction():
            identities.set_verified(
                connection, operation, clean=record.status is Status.FINISHED and not verdict.matching
            )
            detail = (
                f"{plural(verdict.matching, 'row')} of {verdict.examined:,} match {where or 'the filter'}"
            )
            operations.note(
                connection, operation, "verification failed" if verdict.matching else "verified", detail
            )
    return verdict


def _query(record: Record, where: str | None) -> tuple[Walk, str, str]:
    if where is not None:
        walk = replace(record.walk, bounding=(), skipping=())
        return walk, f"SELECT FROM {walk.source} WHERE ", f" AND {recheck.condition(where, '--where')}"
    if not record.definition.get("recheck"):
        raise InvalidStatement(
            f"the rows that operation {record.id} changed would match its filter all the same; "
            'say which rows are wrong with --where, as in --where "total_cents IS DISTINCT FROM total * 100"'
        )
    head, tail = record.definition["recheck"]
    return record.walk, head, tail


def _count(
    connection: Connection, record: Record, walk: Walk, head: str, tail: str, most_rows: float
) -> Verdict:
    settings = {**record.settings, **BOOKKEEPING, "lock_timeout": 0, "statement_timeout": f"{_DEADLINE}s"}

    def matching(condition: str) -> int:
        return int(
            connection.run(f"SELECT count(*) FROM ({head}({condition}){tail}) matching").rows[0]["count"]
        )

    with connection.transaction(settings, read_only=True):
        span: Range | None = walk.bounds(connection)
        # No range reaches a NULL key.
        nulls = [f"{column.reference(walk.qualifier)} IS NULL" for column in walk.columns if column.nullable]
        examined, found = 0, matching(" OR ".join(nulls) or "false")
    sizing = Sizing(size=1000)
    while span:
        rows, began = int(min(sizing.next_size(), most_rows + 1 - examined)), time.monotonic()
        try:
            with connection.transaction(settings, WALKING, read_only=True):
                step = walk.step(connection, span, rows)
                conditions = walk.conditions(connection, step.span)
                connection.run(after_walking(record.settings))
                found += sum(map(matching, conditions))
        except DatabaseError as error:
            if trouble(error) is not Trouble.DEADLINE or rows == 1:
                raise
            sizing = sizing.narrowed(rows, too_slow=True)
            continue
        examined += step.rows
        if examined > most_rows:
            return Verdict(examined, found, is_complete=False)
        done = Batch(step.rows, step.rows, time.monotonic() - began)
        sizing = sizing.after(done, batch_time=_BATCH_TIME, deadline=_DEADLINE)
        span = None if step.is_last else Range(step.span.high, span.high)
    return Verdict(examined, found)
