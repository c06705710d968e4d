"""Changes the pacing options of an operation that exists."""

from collections.abc import Mapping

from bgops.config import Database
from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.pacing import pacer
from bgops.pacing.protocol import Review
from bgops.store import operations


def tune(session: Session, operation: int, options: Mapping[str, str], database: Database) -> list[str]:
    """Returns warnings about the options."""
    if not options:
        return []
    record = operations.load(session, operation)
    if record.status.is_final:
        raise Conflict(f"operation {operation} is {record.status}, so its pacing can no longer be changed")
    pacing = pacer.effective(record.defaults, database.defaults, {**record.options, **options})
    warnings = list(pacer.review(Review(session, pacing, database, record.relation, record.table_name)))
    operations.tune(session, record, options)
    return warnings
