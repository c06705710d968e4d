"""`--max-lag`: hold while a physical standby is too far behind."""

import math
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from bgops.db.session import FAST_BOOKKEEPING, Row, Session
from bgops.pacing import health
from bgops.pacing.protocol import Delay, Review, ServerCheck
from bgops.store import pace
from bgops.store.pace import SlotState
from bgops.stored import from_fields
from bgops.units import format_duration
from bgops.waits import Hold, WaitKind

_HIDDEN = "the lag of the standby {} cannot be read; grant pg_monitor to this role"
_UNREADABLE = "replica lag cannot be read ({}); let this role read it, or set --max-lag to off"

# While a standby's lag is in doubt, a slot looks again this often, and for this long before it holds.
_LOOK_AGAIN = 0.02
_REPLY_TIMEOUT = 1.0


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


@dataclass(frozen=True)
class StandbyReply:
    """A standby's latest reply, which came between two times on this process's clock."""

    stamp: str | None
    after: float
    before: float


@dataclass(frozen=True)
class Lag:
    """The bounds on a standby's lag in seconds, which are None if this role may not see it."""

    name: str
    least: float | None
    most: float | None
    pid: int = 0  # of its sender


class LagProbes:
    """One for each database in a process, as lag is judged against earlier probes.

    A frozen standby's figure stands still, so the time since its last reply is added. That time is measured
    here, because the reply's own timestamp is by the standby's clock, which may be wrong.
    """

    def __init__(self) -> None:
        self._probes: deque[tuple[float, int]] = deque(maxlen=64)
        self._replies: dict[int, StandbyReply] = {}  # by the process id of the standby's sender
        self._lock = threading.Lock()

    def lags(self, session: Session) -> list[Lag]:
        row = health.row(session, "health.standbys")
        if row is None:
            return []
        with self._lock:
            now = time.monotonic()
            replies = {seen["pid"]: self._reply(seen, row["position"], now) for seen in row["standbys"]}
            # After a failover, positions that were never reached here mean nothing.
            probes = [probe for probe in self._probes if probe[1] <= row["position"]]
            probes.append((now, row["position"]))
            self._probes, self._replies = deque(probes, maxlen=64), replies
        lags = []
        for seen in row["standbys"]:
            standby, reply = from_fields(Standby, seen), replies[seen["pid"]]
            least, most = (
                lag(replace(standby, lag=(standby.lag or 0.0) + now - replied_at), probes, now)
                for replied_at in (reply.before, reply.after)
            )
            lags.append(Lag(standby.name, least, most, seen["pid"]))
        return lags

    def _reply(self, seen: Row, position: int, now: float) -> StandbyReply:
        stamp, last = seen["reply"], self._replies.get(seen["pid"])
        if last is None:
            last = StandbyReply(stamp, -math.inf, now)
        elif last.stamp != stamp:
            last = StandbyReply(stamp, self._probes[-1][0], now)
        # A standby that has received everything has nothing to reply to, so its silence raises no doubt.
        return replace(last, after=last.before) if (seen["received"] or 0) >= position else last


class ReplicaLag(ServerCheck):
    _in_doubt_since: float | None = None
    _lagging_slots: set[str] | None = None

    @staticmethod
    def review(given: Review) -> Iterator[str]:
        if given.pacing.lag_limit == math.inf:
            return
        _, problems = _read(LagProbes(), given.session, given.database.ignore_replicas)
        for problem in problems:
            yield health.warning(problem, "lag", is_given=given.pacing.max_lag is not None)

    def probe(self, state: SlotState) -> Delay | Hold | None:
        limit, is_given = self.pacing.lag_limit, self.pacing.max_lag is not None
        # A server that hides its lag may hide its senders too, so a limit that was given is always tested.
        if limit == math.inf or not (state.sends_wal or is_given):
            return None
        probes: LagProbes = self.context.shared.setdefault(LagProbes, LagProbes())
        lags, problems = _read(probes, self.connection, self.context.defaults.get("ignore_replicas", ()))
        for problem in problems:
            if is_given:
                return Hold(WaitKind.REPLICA_LAG, problem)
            self.repeat_warning(health.warning(problem, "lag", is_given=False))
        if is_given and (gone := self._gone_while_lagging(lags, limit)):
            return Hold(
                WaitKind.REPLICA_LAG,
                f"the standby on the slot {gone} was behind, and has disconnected; bring it back, or drop the slot",
            )
        if behind := [each.name for each in lags if (each.least or 0) > limit]:
            return Hold(
                WaitKind.REPLICA_LAG, f"the standby {behind[0]} is more than {format_duration(limit)} behind"
            )
        return self._await_reply([each.name for each in lags if (each.most or 0) > limit])

    def _gone_while_lagging(self, lags: list[Lag], limit: float) -> str | None:
        """Remembers the slots of standbys that lag, until each is dropped or its standby is seen to have caught up."""
        known = set(self.context.record.lagging_slots) if self._lagging_slots is None else self._lagging_slots
        # A standby that has stopped replying is lagging too.
        behind = {
            each.pid
            for each in lags
            if (each.least or 0) > limit or (self._in_doubt_since and (each.most or 0) > limit)
        }
        if not (known or behind) or self.context.slot is None:
            return None
        try:
            senders = {
                row["name"]: row["pid"] for row in health.rows(self.connection, "health.physical_slots")
            }
        except health.Unreadable as cause:
            self.warn_once(
                f"the replication slots cannot be read ({cause}), so a standby that disconnects holds nothing"
            )
            return None
        gone = {name for name in known & senders.keys() if senders[name] not in {each.pid for each in lags}}
        self._lagging_slots = gone | {name for name, pid in senders.items() if pid in behind}
        if self._lagging_slots != known:
            with self.connection.transaction(FAST_BOOKKEEPING):
                pace.set_lagging_slots(self.connection, self.context.record, sorted(self._lagging_slots))
        return min(gone, default=None)

    def _await_reply(self, in_doubt: list[str]) -> Delay | Hold | None:
        """A standby that has WAL left to receive and has not been heard from may have been frozen for hours."""
        if not in_doubt:
            self._in_doubt_since = None
            return None
        self._in_doubt_since = self._in_doubt_since or time.monotonic()
        if time.monotonic() - self._in_doubt_since < _REPLY_TIMEOUT:
            return Delay(_LOOK_AGAIN)
        return Hold(WaitKind.REPLICA_LAG, f"the standby {in_doubt[0]} is behind, and is not replying")


def _read(probes: LagProbes, session: Session, ignored: Collection[str]) -> tuple[list[Lag], list[str]]:
    """Returns each standby's lag, and a sentence for whatever could not be read. An ignored standby has no lag."""
    try:
        lags = [
            replace(each, least=0, most=0) if each.name in ignored else each for each in probes.lags(session)
        ]
    except health.Unreadable as cause:
        return [], [_UNREADABLE.format(cause)]
    return lags, [_HIDDEN.format(each.name) for each in lags if each.least is None]
