"""`--max-lag`: hold while a physical standby is too far behind."""

import math
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from bgops.db.session import Session
from bgops.pacing.protocol import Review, ServerCheck
from bgops.store.pace import SlotState
from bgops.units import format_duration
from bgops.waits import Hold, WaitKind

_UNREADABLE = "the lag of the standby {} cannot be read; grant pg_monitor to this role"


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


class LagProbes:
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


class ReplicaLag(ServerCheck):
    @staticmethod
    def review(given: Review) -> Iterator[str]:
        if given.pacing.lag_limit == math.inf:
            return
        for name, seconds in LagProbes().lags(given.session, given.database.ignore_replicas):
            if seconds is None:
                then = "it will not be held for lag" if given.pacing.max_lag is None else "it will be held"
                yield f"{_UNREADABLE.format(name)}. Until then {then}"

    def probe(self, state: SlotState) -> Hold | None:
        limit = self.pacing.lag_limit
        if not state.sends_wal or limit == math.inf:
            return None
        probes: LagProbes = self.context.shared.setdefault(LagProbes, LagProbes())
        for name, seconds in probes.lags(self.connection, self.context.defaults.get("ignore_replicas", ())):
            if seconds is None and self.pacing.max_lag is not None:
                return Hold(WaitKind.REPLICA_LAG, _UNREADABLE.format(name))
            if seconds is not None and seconds > limit:
                return Hold(
                    WaitKind.REPLICA_LAG, f"the standby {name} is more than {format_duration(limit)} behind"
                )
        return None
