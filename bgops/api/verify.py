"""Counts, over today's key range, the rows that an operation should have left none of."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.config import Database
from bgops.db.catalog import find_table
from bgops.db.errors import as_refusal
from bgops.db.session import Connection
from bgops.errors import DatabaseError, InvalidStatement, NotFinished
from bgops.executor import read_only
from bgops.log import Log
from bgops.planning.kinds import load_step, load_walker
from bgops.planning.steps import Step
from bgops.statement import recheck
from bgops.store import identities, operations, reports, steps
from bgops.store.operations import Record, Status
from bgops.text import plural
from bgops.walkers.protocol import Walker
from bgops.walkers.whole_table import WholeTableWalker
from bgops.work.verify import VerifyWork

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
    records, warnings = _steps_to_check(connection, database, whole, where)
    checks = [(record, *check) for record in records for check in _compile(record, where)]
    if where is not None:
        # Steps on the same table would count its rows again.
        unique = {(r.table_name, w.source, work.finding): (r, w, work) for r, w, work in checks}
        checks = list(unique.values())
    examined = matching = 0
    for record, walker, work in checks:
        if examined > most_rows:
            break
        with as_refusal():
            _wait_for_older_writers(connection, record, walker, log, longest_wait)
            try:
                found = _count(connection, record, walker, work, pacing or {}, log, most_rows - examined)
            except DatabaseError as error:
                if error.sqlstate != "25006":
                    raise
                raise InvalidStatement(f"{error}; give a --where that only reads") from None
        examined, matching = examined + found.examined, matching + found.matching
        if found.matching and work.finding:
            warnings.append(f"{plural(found.matching, 'row')} {work.finding}")
        elif found.matching and whole.step_count > 1:
            in_step = f" in step {record.step}" * (where is None)
            warnings.append(f"{plural(found.matching, 'row')} of {record.table_name} still matching{in_step}")
        elif not found.matching and not work.finding and (others := recheck.tables_required(work.matching)):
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


def _steps_to_check(
    connection: Connection, database: Database, whole: Record, where: str | None
) -> tuple[list[Record], list[str]]:
    """Also returns a warning for each table that the --where cannot be about."""
    if whole.step_count == 1:
        if reports.report(connection, whole.id, database.name).steps:
            raise InvalidStatement(
                f"the steps of operation {whole.id} were erased when its retention ended, so it cannot be verified"
            )
        return [whole], []
    records = [operations.load(connection, whole.id, step) for step in range(1, whole.step_count + 1)]
    records = [record for record in records if not steps.is_dropped(connection, record)]
    fitting = [record for record in records if where is None or _has_columns(connection, record, where)]
    if not fitting:
        return records, []
    others = {record.table_name for record in records} - {record.table_name for record in fitting}
    return fitting, [
        f"{name} was not checked, as it lacks a column of the --where" for name in sorted(others)
    ]


def _has_columns(connection: Connection, record: Record, where: str) -> bool:
    query = f"SELECT FROM {load_step(record).walker.source} WHERE {recheck.condition(where, '--where')}"
    try:
        with connection.transaction(read_only.settings(record), read_only=True):
            connection.run(f"EXPLAIN {query}")
    except DatabaseError as error:
        # Counting reports any other error.
        return error.sqlstate != "42703"
    return True


def _compile(record: Record, where: str | None) -> list[tuple[Walker, VerifyWork]]:
    step = load_step(record)
    further = [
        (load_walker(check["walker"]), VerifyWork(text="", matching=check["query"], finding=check["finding"]))
        for check in step.work.further_checks
    ]
    if where is not None:
        matching = f"SELECT FROM {step.walker.source} WHERE ", f" AND {recheck.condition(where, '--where')}"
        return [
            (step.walker.for_verifying(is_filtered=False), VerifyWork(text=where, matching=matching)),
            *further,
        ]
    if not step.work.text:
        raise InvalidStatement(
            f"the statement of operation {record.id} was erased when its retention ended; "
            "say which rows are wrong with --where"
        )
    if not step.work.recheck:
        changer = f"step {record.step} of " * (record.step_count > 1) + f"operation {record.id}"
        raise InvalidStatement(
            f"the rows that {changer} changed would still match its filter; "
            'say which rows are wrong with --where, as in --where "total_cents IS DISTINCT FROM total * 100"'
        )
    work = VerifyWork(text=step.work.text, matching=step.work.recheck)
    return [(step.walker.for_verifying(is_filtered=True), work), *further]


def _wait_for_older_writers(
    connection: Connection, record: Record, walker: Walker, log: Log, longest_wait: float
) -> None:
    """A transaction that has already written to the table may still commit a row that matches."""
    with connection.transaction(read_only.settings(record), read_only=True):
        family = connection.value("catalog.reach", table=find_table(connection, walker.table).oid, only=False)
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
        # One piece cannot be made smaller, so no deadline applies to it.
        pacing = {**pacing, "batch_timeout": "off"} if isinstance(walker, WholeTableWalker) else pacing
        step = Step(walker, work, record.relation, record.family)
        for batch in read_only.run(connection, record, step, span, pacing, log, most_rows=most_rows + 1):
            examined, matching = examined + batch.examined, matching + batch.changed
    return Verdict(examined, matching, is_complete=examined <= most_rows)
