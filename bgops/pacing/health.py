"""Whether the database is well enough for another batch. Each check gives its reason to hold, or None."""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bgops.db.failures import Trouble, trouble, without_values
from bgops.db.session import BOOKKEEPING, Connection, Session
from bgops.errors import DatabaseError
from bgops.options import Pacing
from bgops.units import format_duration, format_size

UNREADABLE_LAG = "the lag of the standby {} cannot be read; grant pg_monitor to this role"

# A failing archiver is held for sooner than a slow one, as its backlog can only grow.
_FAILING_SHARE = 1 / 16


@dataclass(frozen=True)
class Standby:
    name: str
    replayed: int | None
    lag: float | None
    catching_up: bool | None


def lag(standby: Standby, probes: Iterable[tuple[float, int]], now: float) -> float | None:
    """Seconds behind, or None if unknown. `probes` are the primary's positions at times up to now.

    The server's figure lingers after a standby has caught up, so a position that it is seen to have
    reached puts a limit on it.
    """
    if standby.replayed is None:
        return None
    reached = [now - at for at, position in probes if standby.replayed >= position]
    reported = math.inf if standby.catching_up else standby.lag or 0.0
    return min(reported, *reached) if reached else reported


def archive_backlog(archiver: Mapping[str, Any]) -> int:
    """Bytes of finished WAL segments that are not yet archived."""
    size = archiver["segment_size"]

    def start(name: str) -> int:
        return (int(name[8:16], 16) << 32) + int(name[16:], 16) * int(size)

    known = [start(archiver["archived"]) + size] if archiver["archived"] else []
    known += [start(archiver["failed"])] if archiver["failed"] and archiver["is_failing"] else []
    return max(int(archiver["position"] // size * size - max(known)), 0) if known else 0


class Health:
    """One for each database in a process, as lag is judged against earlier probes."""

    def __init__(self) -> None:
        self._probes: deque[tuple[float, int]] = deque(maxlen=64)
        self._lock = threading.Lock()

    def lags(self, session: Session, ignored: Collection[str]) -> list[tuple[str, float | None]]:
        row = session.row("health.standbys")
        if row is None:
            return []
        now = time.monotonic()
        with self._lock:
            # After a failover, positions that were never reached here mean nothing.
            probes = [probe for probe in self._probes if probe[1] <= row["position"]]
            probes.append((now, row["position"]))
            self._probes = deque(probes, maxlen=64)
        standbys = (Standby(**standby) for standby in row["standbys"])
        return [
            (standby.name, lag(standby, probes, now)) for standby in standbys if standby.name not in ignored
        ]

    def lagging(self, session: Session, pacing: Pacing, ignored: Collection[str]) -> str | None:
        if pacing.lag_limit == math.inf:
            return None
        for name, seconds in self.lags(session, ignored):
            if seconds is None and pacing.max_lag is not None:
                return UNREADABLE_LAG.format(name) + ", or tune --max-lag off"
            if seconds is not None and seconds > pacing.lag_limit:
                return f"the standby {name} to catch up: its replica lag is over {format_duration(pacing.lag_limit)}"
        return None


def archive_behind(session: Session, pacing: Pacing) -> str | None:
    limit = pacing.max_archive_backlog
    if limit == math.inf:
        return None
    archiver = session.one("health.archive")
    backlog = archive_backlog(archiver)
    if archiver["is_failing"] and backlog >= limit * _FAILING_SHARE:
        return "WAL archiving to recover: archive_command is failing, and the archive backlog grows"
    return (
        f"WAL archiving to catch up: the archive backlog is over {format_size(limit)}"
        if backlog > limit
        else None
    )


def asked_to_hold(connection: Connection, query: str, settings: Mapping[str, str]) -> str | None:
    """Runs --hold-while. It holds on a true or non-zero first value, and on any error of its own."""
    is_statement = re.match(
        r"(?is)(\s|--.*?\n|/\*.*?\*/)*(select|with|values|table|insert|update|delete)\b", query
    )
    try:
        with connection.transaction({**settings, **BOOKKEEPING, "statement_timeout": "2s"}, read_only=True):
            row = connection.first_row(query if is_statement else f"SELECT {query}")
    except DatabaseError as error:
        if trouble(error) is Trouble.PASSING and connection.driver.closed:
            raise
        return f"the --hold-while query to run without error: {without_values(error)}"
    return "the --hold-while query to turn false" if row is not None and (not row or row[0]) else None
