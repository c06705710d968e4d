"""What each page shows of one database."""

from dataclasses import dataclass

from bgops.api.status import recurring_entries, registries_and_reconcilers
from bgops.config import Database
from bgops.db.session import Row, Session
from bgops.store import identities, overview, reports
from bgops.store.operations import Status
from bgops.web import charts

# Counting further would make the overview slower with every operation.
MOST_COUNTED = 1000
_PAGE, _SUMMARY, _ENDED_IN_SUMMARY = 50, 20, 3


@dataclass(frozen=True)
class Listing:
    """Which of a database's operations to show. A summary is the short list of the front page."""

    status: Status | None = None
    after: tuple[Status, int] | None = None
    is_summary: bool = False


def database(session: Session, database: Database, listing: Listing) -> Row:
    vitals = overview.vitals(session)
    size = _SUMMARY if listing.is_summary else _PAGE
    statuses = overview.ORDER if listing.status is None else [listing.status]
    found = overview.page(session, statuses, listing.after, size + 1)
    if listing.is_summary:
        size = min(size, sum(row["ended_age"] is None for row in found) + _ENDED_IN_SUMMARY)
    shown = found[:size]
    samples = overview.samples(session, [row["id"] for row in shown if row["status"] == "active"])
    registries, reconcilers = registries_and_reconcilers(session)
    return {
        "vitals": vitals,
        "counts": overview.counts(session, MOST_COUNTED + 1),
        "operations": [row | {"chart": charts.throughput(samples.get(row["id"], []))} for row in shown],
        "next": f"{shown[-1]['status']}-{shown[-1]['id']}" if len(found) > size else None,
        "recurring": recurring_entries(session, database, vitals.now),
        "registries": registries,
        "reconcilers": reconcilers,
    }


def operation(session: Session, database: Database, reference: str) -> Row:
    report = reports.report(session, identities.resolve(session, reference), database.name)
    samples = overview.samples(session, [report.id])[report.id]
    # If the operation should be running but makes no progress, extend the chart to the present.
    is_still = Status[report.status.upper()].goes_on and not report.rows_per_second
    return {
        "operation": report,
        "history": reports.history(session, report.id),
        "chart": charts.throughput(samples, until=overview.vitals(session).now if is_still else None),
    }
