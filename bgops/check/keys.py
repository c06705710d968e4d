"""Finds integer keys and sequences that have used over half of their range."""

from bgops.check.findings import Level, Report
from bgops.db.catalog import ask
from bgops.db.quoting import identifier
from bgops.db.session import Connection, Row, Session

_LEAST_LIMIT, _BIGINT = 2**15 - 1, 2**63 - 1


def check_keys(report: Report, connection: Connection) -> None:
    with report.about("keys", worst=Level.WARNING) as warnings:
        with connection.transaction({"statement_timeout": "60s"}, read_only=True):
            keys = connection.rows("check.keys")
        for key in keys:
            # One transaction would need a lock on every table.
            with connection.transaction(read_only=True):
                warnings.extend(filter(None, [_warning(connection, key)]))


def _warning(session: Session, key: Row) -> str | None:
    used, limit = int(key["drawn"] or 0), int(key["most"] or _BIGINT)
    if key["is_primary"] and key["rises"] is not False:
        found = ask(session, f"SELECT max({identifier(key['column'])}) FROM {key['label']}", 1.0)
        used = max(used, (found and found["max"]) or 0)
    narrow = []
    if key["column"] and 2 * used > _LEAST_LIMIT:
        narrow = session.rows("columns.narrow", table=key["table"], column=key["column"])
    limit = min([limit, *(row["most"] for row in narrow)])
    if 2 * used <= limit:
        return None
    name = ".".join(filter(None, [key["label"], key["column"]]))
    opening = f"{name} has used {min(used / limit, 1):.0%} of its range"
    lines = [row["line"] for row in narrow]
    if key["sequence"] and (key["has_own_limit"] or not key["column"]):
        lines.append(
            f"ALTER SEQUENCE {key['sequence']} AS bigint {'NO MAXVALUE' if key['rises'] else 'NO MINVALUE'};"
        )
    if not lines:
        return None
    return f"{opening}; to widen it, give this file to bgops run --allow move-column: {' '.join(lines)}"
