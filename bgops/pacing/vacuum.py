"""Vacuums between batches, so that a rewrite reuses its own space."""

from collections.abc import Sequence

from bgops.db.session import Connection, Session
from bgops.errors import InvalidOption


def require_owner(session: Session, table: int, label: str) -> None:
    if not session.value("catalog.may_vacuum", table=table):
        raise InvalidOption(
            f"--vacuum-every needs a role that owns {label}, as anyone else's VACUUM does nothing; "
            "connect as its owner, or leave the option out"
        )


def table_rows(session: Session, family: Sequence[int]) -> int:
    return int(session.value("catalog.size", tables=family))


def mark(session: Session) -> str:
    """The point in time from which the next vacuum should be able to reclaim space."""
    return str(session.value("health.next_xid"))


def run(connection: Connection, table: int, since: str) -> str | None:
    """Returns what kept the vacuum from doing its job, if anything did."""
    if not connection.value("catalog.may_vacuum", table=table):
        return "the runner's role does not own the table, so it cannot vacuum"
    # Truncating takes a lock that stalls readers, and the space is about to be used again.
    connection.run(f"VACUUM (TRUNCATE false, SKIP_LOCKED) {connection.value('catalog.label', table=table)}")
    holder = connection.value("health.oldest_snapshot", xid=since)
    return holder and f"vacuum cannot reclaim space while {holder} holds an old snapshot"
