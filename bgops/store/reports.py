"""Operations as users see them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bgops.db.session import Connection, Session
from bgops.statuses import Status
from bgops.store import operations, overview
from bgops.stored import from_fields


@dataclass(frozen=True)
class Operation:
    """An operation at one moment, with the fields of `bgops show --json`. Times are ISO 8601 text."""

    id: int
    database: str
    name: str | None
    table: str | None
    status: str
    rows_examined: int
    rows_changed: int
    batches: int
    progress: float | None
    rows_per_second: float | None
    seconds_left: float | None
    waiting_for: str | None
    error: str | None
    bad_keys: Sequence[Sequence[str]]
    bad_rows: Sequence[Mapping[str, Any]]
    statement: str
    options: Mapping[str, str]
    created_at: str
    started_at: str | None
    finished_at: str | None
    waiting_kind: str | None
    method: str | None
    snapshot_at: str | None
    steps: Sequence[Mapping[str, Any]]
    tables: Sequence[Mapping[str, Any]]
    queued_by: str | None
    undo_until: str | None
    undo_bytes: int | None
    undone_by: int | None
    duty_cycle: float | None

    @property
    def rows_written(self) -> int:
        return rows_written(self.tables, self.rows_changed)


def rows_written(tables: Sequence[Mapping[str, Any]], rows_changed: int) -> int:
    """In all tables. `rows_changed` has only what the plain statement would report."""
    return max(sum(each["inserted"] + each["updated"] + each["deleted"] for each in tables), rows_changed)


def _operation(report: Mapping[str, Any], database: str) -> Operation:
    known = {**report, "database": database}
    known["bad_keys"] = [row["key"] for row in report["bad_rows"]]
    return from_fields(Operation, known)


def report(session: Session, operation: int, database: str) -> Operation:
    found = session.value("operations.report", id=operation)
    if found is None:
        raise operations.unknown(operation)
    return _operation(found, database)


def reports(
    connection: Connection,
    database: str,
    *,
    ended: int | None = None,
    statuses: Collection[Status] = (),
    search: str | None = None,
) -> list[Operation]:
    """Of the operations that match, those that have not ended, and the `ended` that ended last, or all of them."""
    wanted = [int(status) for status in statuses or Status]
    # For a long list, the planner's estimate would start the JIT, which takes far longer than the query.
    with connection.transaction({"jit": "off"}, read_only=True):
        rows = connection.rows(
            "overview.reports", ended=ended, statuses=wanted, matches=overview.matches(search)
        )
        old = overview.archived(connection, search, ended) if search else []
    old = [each for each in reversed(old) if Status[each["status"].upper()] in wanted]
    return [_operation(each, database) for each in (*old, *(row["report"] for row in rows))]


def history(session: Session, operation: int) -> list[dict[str, Any]]:
    return session.rows("operations.history", id=operation)
