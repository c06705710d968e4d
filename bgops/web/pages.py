"""What each page shows of one database."""

from dataclasses import dataclass

from bgops.api.status import recurring_entries, registries_and_reconcilers
from bgops.config import Database
from bgops.db.session import Row, Session
from bgops.statuses import Status
from bgops.store import identities, overview, reports
from bgops.web import charts
from bgops.web.presenting import present, present_history

# Counting further would make the overview slower with every operation.
MOST_COUNTED = 1000
_PAGE, _SUMMARY, _ENDED_IN_SUMMARY = 50, 20, 3


@dataclass(frozen=True)
class PageRequest:
    """Which of a database's operations to show. A summary is the short list of the front page."""

    status: Status | None = None
    search: str | None = None
    beyond: tuple[Status, int] | None = None  # the page begins after this operation, or ends before it
    backwards: bool = False
    is_summary: bool = False


def database(session: Session, database: Database, listing: PageRequest) -> Row:
    vitals = overview.vitals(session)
    ids, has_previous, has_next = (
        _summary(session, listing) if listing.is_summary else _page(session, listing)
    )
    shown = present(session, overview.summaries(session, ids), database.name, vitals)
    samples = overview.samples(session, [row["id"] for row in shown if row["shown_status"] == "active"])
    registries, reconcilers = registries_and_reconcilers(session)
    counts = overview.counts(session, MOST_COUNTED + 1, listing.search)
    abandoned = 0 if listing.search else len(vitals.abandoned)
    return {
        "vitals": vitals,
        "counts": counts | {"active": max(counts["active"] - abandoned, 0)},
        "operations": [row | {"chart": charts.throughput(samples.get(row["id"], []))} for row in shown],
        "archived": overview.archived(session, listing.search, _SUMMARY) if listing.search else [],
        "previous": _place(shown[0]) if shown and has_previous else None,
        "next": _place(shown[-1]) if shown and has_next else None,
        "recurring": recurring_entries(session, database, vitals),
        "registries": registries,
        "reconcilers": reconcilers,
    }


def _place(row: Row) -> str:
    return f"{row['status']}-{row['id']}"


def _summary(session: Session, listing: PageRequest) -> tuple[list[int], bool, bool]:
    unfinished = [status for status in Status if not status.is_final]
    found = overview.page(session, unfinished, _SUMMARY + 1, search=listing.search)
    most_ended = _SUMMARY if listing.search else _ENDED_IN_SUMMARY
    ended = overview.latest_ended(session, most_ended + 1, listing.search)
    # An operation that ends between the two queries is in both.
    ids = list(dict.fromkeys([*found[:_SUMMARY], *ended[:most_ended]]))
    return ids, False, len(found) > _SUMMARY or len(ended) > most_ended


def _page(session: Session, listing: PageRequest) -> tuple[list[int], bool, bool]:
    """Returns the page's operations, and whether there are more before them and after them."""
    found = overview.page(
        session,
        overview.ORDER if listing.status is None else [listing.status],
        _PAGE + 1,
        search=listing.search,
        beyond=listing.beyond,
        backwards=listing.backwards,
    )
    ids, has_more = found[:_PAGE], len(found) > _PAGE
    return (ids[::-1], has_more, True) if listing.backwards else (ids, listing.beyond is not None, has_more)


def operation(session: Session, database: Database, reference: str) -> Row:
    report = reports.report(session, identities.resolve(session, reference), database.name)
    vitals, samples = overview.vitals(session), overview.samples(session, [report.id])[report.id]
    # If the operation should be running but makes no progress, extend the chart to the present.
    is_still = Status[report.status.upper()].goes_on and not report.rows_per_second
    (shown,) = present(session, [vars(report)], database.name, vitals)
    step_tables = overview.step_tables(session, report.id)
    return {
        "operation": shown,
        "step_tables": [table["full_name"] for table in step_tables],
        "full_names": {report.table: shown["full_name"]}
        | {t["table_name"]: t["full_name"] for t in step_tables if t["full_name"]},
        "history": present_history(reports.history(session, report.id), shown),
        "chart": charts.throughput(samples, until=vitals.now if is_still else None),
    }
