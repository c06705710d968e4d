"""Adds to an operation's report what a person needs to act on it, and withholds what would mislead."""

from collections.abc import Sequence
from datetime import UTC, datetime

from bgops.db.session import Row, Session
from bgops.store import overview
from bgops.store.reports import rows_written
from bgops.text import with_database
from bgops.units import format_duration
from bgops.waits import WaitKind

_LOCK_WAITS = {
    WaitKind.TABLE_LOCK.label: "The lock is held by",
    WaitKind.ROW_LOCK.label: "The lock is probably held by",
}
# An operation whose partition was dropped has only its report.
_UNKNOWN: Row = {"step_count": 1} | dict.fromkeys(
    ("estimated_rows", "held_until", "full_name", "discreet_error", "saved_rows", "undo_status")
)
# bgops itself gives the reason for such a bad row.
_CHANGED_MEANWHILE = "40001"


def present(session: Session, reports: Sequence[Row], database: str, vitals: overview.Vitals) -> list[Row]:
    circumstances = overview.circumstances(session, [row["id"] for row in reports])
    holders = overview.lock_holders(
        session, [row["id"] for row in reports if row["waiting_kind"] in _LOCK_WAITS]
    )
    shown = []
    for report in reports:
        may_have_staged = dict.fromkeys(
            ("has_staged_values", "is_at_staged_values"), report["method"] == "snapshot"
        )
        row = report | circumstances.get(report["id"], _UNKNOWN | may_have_staged)
        lead = _window(row, vitals.now) or _lock(row, [each for each in holders if each["id"] == row["id"]])
        is_past_estimate = (
            row["status"] != "finished" and 0 < (row["estimated_rows"] or 0) < row["rows_examined"]
        )
        is_abandoned = row["status"] == "active" and row["id"] in vitals.abandoned
        shown.append(
            row
            | {
                "shown_status": "no runner" if is_abandoned else row["status"],
                "full_name": row["full_name"] or row["table"],
                "waiting_for": lead + with_database(row["waiting_for"] or "", database),
                "error": with_database(_error(row), database),
                "bad_rows": [
                    bad | {"error": with_database(_bad_rows_error(bad, row), database)}
                    for bad in row.get("bad_rows", ())
                ],
                "rows_written": rows_written(row["tables"], row["rows_changed"]),
                "is_past_estimate": is_past_estimate,
            }
        )
    return shown


def present_history(events: Sequence[Row], operation: Row) -> list[Row]:
    def shown(event: Row) -> Row:
        is_hidden = event["event"] == "failed" and operation["has_staged_values"]
        detail = _hidden(operation) if is_hidden else event["detail"] or ""
        # The event is recorded when the undo is queued.
        word = "undo begun" if event["event"] == "undone" else event["event"]
        return event | {"event": word, "detail": with_database(detail, operation["database"])}

    return list(map(shown, events))


def _error(operation: Row) -> str:
    """A snapshot stages values, and the server may quote one in an error."""
    if operation["error"] and operation["is_at_staged_values"]:
        return str(operation["discreet_error"] or _hidden(operation))
    return operation["error"] or ""


def _bad_rows_error(bad: Row, operation: Row) -> str:
    is_hidden = operation["is_at_staged_values"] and bad["sqlstate"] != _CHANGED_MEANWHILE
    return _hidden(operation) if is_hidden else bad["error"] or ""


def _hidden(operation: Row) -> str:
    return f"The error may quote a staged value, so only bgops show {operation['id']} has it."


def _window(row: Row, now: float) -> str:
    opens_at = row["held_until"]
    if row["waiting_kind"] != WaitKind.WINDOW.label or opens_at is None or opens_at <= now:
        return ""
    # It is rounded to the minute, as the hold was timed a moment after its length was worked out.
    when = datetime.fromtimestamp(round(opens_at / 60) * 60, UTC)
    return f"Its window opens in {format_duration(round(opens_at - now))}, at {when:%H:%M} UTC. "


def _lock(row: Row, holders: Sequence[Row]) -> str:
    if not holders:
        return ""
    return f"{_LOCK_WAITS[row['waiting_kind']]} {' or '.join(map(_process, holders))}. "


def _process(holder: Row) -> str:
    age = holder["age"] and f"in a transaction for {format_duration(max(round(holder['age']), 1))}"
    return (
        f"process {holder['pid']} ({', '.join(filter(None, [holder['role'], holder['application'], age]))})"
    )
