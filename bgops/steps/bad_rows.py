"""What an operation says when it fails for its bad rows."""

from bgops.db.keys import RowName
from bgops.db.session import Session
from bgops.steps.stops import Failure
from bgops.store import jobs, operations
from bgops.store.operations import Record
from bgops.text import plural


def at_the_end(session: Session, record: Record, count: int) -> Failure:
    summary = f"the rest is done, with {plural(count, 'bad row')} set aside"
    return _failure(session, record, summary, "; the last is", "Correct them")


def too_many(session: Session, record: Record) -> Failure:
    """Where rows tie on the key, all rows of a bad key count."""
    needed = operations.load(session, record.id).bad_rows
    advice = f"Correct it, or tune --skip-errors to {needed} or more"
    return _failure(session, record, "stopped at a bad row", ",", advice)


def _failure(session: Session, record: Record, summary: str, link: str, advice: str) -> Failure:
    job = jobs.latest_failure(session, record)
    if job is None:
        return Failure(summary, fix=advice)
    state = f"SQLSTATE {job['sqlstate']}"
    row = f"{RowName(**job['bad_row'])}: {job['error']} ({state})"
    logged = f"{summary} ({state}); bgops show {record.id} has the keys"
    return Failure(f"{summary}{link} {row}", logged, advice, quotes_server=True)
