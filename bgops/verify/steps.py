"""Counts, over today's key range, the rows that an operation should have left none of."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.config import Database
from bgops.db.catalog import find_table
from bgops.db.errors import as_refusal
from bgops.db.keys import FromItem
from bgops.db.session import Connection, Session
from bgops.db.settings import FILLING_SPARES, for_reading
from bgops.errors import DatabaseError, InvalidStatement, NotFinished
from bgops.log import Log
from bgops.planning import kinds, starting
from bgops.statement import recheck
from bgops.statuses import Status
from bgops.steps import key_walk
from bgops.steps.counts import Count, of_condition
from bgops.steps.protocol import Step
from bgops.store import identities, operations, reports
from bgops.store.operations import Record
from bgops.text import plural
from bgops.verify import counting

_QUIET_WAIT = 0.5


@dataclass(frozen=True)
class Verdict:
    examined: int
    matching: int
    is_complete: bool = True
    warnings: Sequence[str] = ()


def verify(
    connection: Connection,
    database: Database,
    operation: int,
    where: str | None = None,
    *,
    pacing: Mapping[str, str] | None = None,
    most_rows: float = math.inf,
    longest_wait: float = math.inf,
) -> Verdict:
    """Gives up after `most_rows`. The result is recorded, but counts as clean only for a finished operation."""
    whole, log = operations.load(connection, operation), Log(database.name)
    checks, warnings = _counts(
        connection, database, whole, None if where is None else recheck.condition(where, "--where")
    )
    examined = matching = 0
    for record, count in checks:
        if examined > most_rows:
            break
        with as_refusal():
            _wait_for_older_writers(connection, record, count.target, log, longest_wait)
            try:
                seen, found = counting.run(connection, record, count, pacing or {}, log, most_rows - examined)
            except DatabaseError as error:
                if error.sqlstate != "25006":
                    raise
                raise InvalidStatement(f"{error}; give a --where that only reads") from None
        examined, matching = examined + (0 if count.examines_again else seen), matching + found
        if found and count.finding:
            warnings.append(f"{plural(found, 'row')} {count.finding}")
        elif found and whole.step_count > 1:
            in_step = f" in step {record.step}" if where is None else ""
            warnings.append(f"{plural(found, 'row')} of {record.table_name} still matching{in_step}")
        elif not found and not count.finding and (others := recheck.tables_required(count.matching)):
            warnings.append(
                f"the filter looks for rows in {', '.join(others)}, so if those rows are gone it matches nothing, "
                f"whatever is left in {record.table_name}; to be sure, give a --where that does not depend on them"
            )
    if is_complete := examined <= most_rows:
        is_clean = whole.status is Status.FINISHED and not whole.undone_by and not matching
        detail = f"{plural(matching, 'row')} of {examined:,} match {where or 'the filter'}"
        with connection.transaction():
            identities.set_verified(connection, operation, clean=is_clean)
            operations.note(connection, operation, "verification failed" if matching else "verified", detail)
    return Verdict(examined, matching, is_complete, tuple(warnings))


def _counts(
    connection: Connection, database: Database, whole: Record, where: str | None
) -> tuple[list[tuple[Record, Count]], list[str]]:
    """Also returns a warning for each table that the --where cannot be about."""
    if whole.kind is None:
        return [(whole, _after_retention(connection, database, whole, where))], []
    found: list[tuple[Record, list[Count]]] = []
    for number in range(1, whole.step_count + 1):
        step = kinds.load(operations.load(connection, whole.id, number))
        with connection.transaction(for_reading(step.record.settings), read_only=True):
            if starting.is_dropped(connection, step):
                continue
            counts = [] if FILLING_SPARES in step.record.settings else step.counts(where)
            if counts:
                _require_same_schemas(connection, step, where)
        if counts:
            found.append((step.record, counts))
        elif whole.status is not Status.FINISHED:
            raise NotFinished(
                f"operation {whole.id} changes the schema, and is {whole.status}; verify it once it has finished"
            )
    if where is None:
        return [(record, count) for record, counts in found for count in counts], []
    if not found:
        raise InvalidStatement(f"operation {whole.id} has no statement that changes rows; leave out --where")
    fitting = [
        each for each in found if len(found) == 1 or _has_columns(connection, each[0], each[1][0])
    ] or found
    others = {record.table_name for record, _ in found} - {record.table_name for record, _ in fitting}
    # Steps on the same table would count its rows again.
    unique = {(r.table_name, c.target.source, c.finding): (r, c) for r, counts in fitting for c in counts}
    return list(unique.values()), [
        f"{name} was not checked, as it lacks a column of the --where" for name in sorted(others)
    ]


def _require_same_schemas(session: Session, step: Step, where: str | None) -> None:
    """A table may have been made again since, but a name must not fall through to another schema."""
    for mention in step.dependencies.mentions:
        found = session.row("catalog.table", name=mention.name)
        is_used = where is None or mention.name == step.fixed.table
        if is_used and (found is None or found["schema"] != mention.schema):
            raise InvalidStatement(
                f"the table {mention.schema}.{mention.relname} was dropped or renamed, so operation {step.record.id} "
                "cannot be verified; give a --where that does not need it, or change that back"
            )


def _after_retention(connection: Connection, database: Database, record: Record, where: str | None) -> Count:
    if reports.report(connection, record.id, database.name).steps:
        raise InvalidStatement(
            f"the steps of operation {record.id} were erased when its retention ended, so it cannot be verified"
        )
    if where is None:
        raise InvalidStatement(
            f"the statement of operation {record.id} was erased when its retention ended; "
            "say which rows are wrong with --where"
        )
    with connection.transaction(for_reading(record.settings), read_only=True):
        table = find_table(connection, record.table_name)
        return of_condition(FromItem(table=table.sql_name), key_walk.whole_table(connection, table), where)


def _has_columns(connection: Connection, record: Record, count: Count) -> bool:
    try:
        with connection.transaction(for_reading(record.settings), read_only=True):
            connection.run(f"EXPLAIN {count.matching.fill()}")
    except DatabaseError as error:
        # Counting reports any other error.
        return error.sqlstate != "42703"
    return True


def _wait_for_older_writers(
    connection: Connection, record: Record, target: FromItem, log: Log, longest_wait: float
) -> None:
    """A transaction that has already written to the table may still commit a row that matches."""
    with connection.transaction(for_reading(record.settings), read_only=True):
        family = connection.value("catalog.reach", table=find_table(connection, target.table).oid, only=False)
    began, is_told = time.monotonic(), False
    older = connection.rows("catalog.writers", tables=family)
    while older:
        waited, names = time.monotonic() - began, ", ".join(writer["name"] for writer in older)
        reason = f"{names} has written to {record.table_name}, and may still commit a matching row"
        if waited > longest_wait:
            raise NotFinished(
                f"operation {record.id} cannot be verified yet, because {reason}; try again once it has ended"
            )
        if waited > _QUIET_WAIT and not is_told:
            is_told = True
            log.event("verify is waiting", logging.WARNING, operation=record.id, reason=reason)
        time.sleep(min(0.01 + waited / 4, 1.0))
        older = [writer for writer in connection.rows("catalog.writers", tables=family) if writer in older]
