"""`--max-archive-backlog`: hold while too much WAL is waiting to be archived."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bgops.db.session import Session
from bgops.options import Pacing
from bgops.pacing import health
from bgops.pacing.protocol import Blocker, Review, ServerCheck
from bgops.store.pace import SlotState
from bgops.units import format_size
from bgops.waits import Hold, WaitKind

_DEFAULT_LIMIT = 512 * 1024**2
# A failing archiver causes a hold sooner than a slow one, because its backlog can only grow.
_FAILING_SHARE = 1 / 16
# The server counts no failure when archive_command is not found, is killed, hangs or is empty. So an archiver
# that has work, and has had no success for this many seconds, is taken to be failing.
_STALLED_AFTER = 30.0

_UNREADABLE = (
    "the archive backlog cannot be read ({}); let this role read it, or set --max-archive-backlog to off"
)


def archive_backlog(archiver: Mapping[str, Any]) -> int:
    """Bytes of finished WAL segments that are not yet archived."""
    size = archiver["segment_size"]

    def start(name: str) -> int:
        return (int(name[8:16], 16) << 32) + int(name[16:], 16) * int(size)

    known = [start(archiver["archived"]) + size] if archiver["archived"] else []
    known += [start(archiver["failed"])] if archiver["failed"] and archiver["is_failing"] else []
    return max(int(archiver["position"] // size * size - max(known)), 0) if known else 0


@dataclass(frozen=True)
class Backlog:
    size: int
    has_failed: bool  # whether the last attempt that the server counted was a failure
    is_stalled: bool
    seconds: float = 0.0  # how long the oldest segment has waited, where that can be seen

    def is_stuck(self, limit: float) -> bool:
        return (self.has_failed or self.is_stalled) and self.size >= limit * _FAILING_SHARE


class ArchiveProbes:
    """One for each database in a process, as the backlog may have to be judged against earlier probes."""

    def __init__(self) -> None:
        # The archiver's counters, and the earliest position that was seen while they had those values.
        self._unarchived: tuple[str, int] | None = None

    def backlog(self, session: Session) -> Backlog:
        (archiver,) = health.rows(session, "health.archive")
        has_failed, since_success = archiver["is_failing"], archiver["seconds_since_success"]
        is_quiet = since_success is None or since_success > _STALLED_AFTER
        is_known = archiver["archived"] or (archiver["failed"] and has_failed)
        size, seconds = archive_backlog(archiver) if is_known else self._at_least(session, archiver), 0.0
        if archiver["may_list"] and (not is_known or (size and is_quiet)):
            with suppress(health.Unreadable):
                (waiting,) = health.rows(session, "health.waiting_segments")
                size, seconds = waiting["segments"] * archiver["segment_size"], waiting["seconds"]
        return Backlog(size, has_failed, is_quiet and size > 0, seconds)

    def _at_least(self, session: Session, archiver: Mapping[str, Any]) -> int:
        """Where the statistics name no segment, counts those that were finished while the archiver stood still."""
        seen = self._unarchived
        if seen is None or seen[0] != archiver["progress"] or seen[1] > archiver["position"]:
            checkpoint = health.value_or_none(session, "health.unarchived_checkpoint")
            seen = self._unarchived = archiver["progress"], checkpoint or archiver["position"]
        size: int = archiver["segment_size"]
        return max(int(archiver["position"] // size - seen[1] // size), 0) * size


def _limit(pacing: Pacing) -> float:
    return _DEFAULT_LIMIT if pacing.max_archive_backlog is None else pacing.max_archive_backlog


class WalArchive(ServerCheck):
    @staticmethod
    def review(given: Review) -> Iterator[str]:
        limit = _limit(given.pacing)
        if limit == math.inf or not health.value_or_none(given.session, "health.archives_wal"):
            return
        try:
            backlog = ArchiveProbes().backlog(given.session)
        except health.Unreadable as cause:
            is_given = given.pacing.max_archive_backlog is not None
            yield health.warning(_UNREADABLE.format(cause), "archiving", is_given=is_given)
            return
        is_overdue = backlog.is_stalled and backlog.seconds > _STALLED_AFTER
        if backlog.has_failed or is_overdue or backlog.is_stuck(limit):
            yield Blocker(
                f"archive_command is failing or stuck, so work is held once {format_size(limit * _FAILING_SHARE)} "
                "of WAL awaits archiving; find the cause in the server's log, and fix the command"
            )

    def probe(self, state: SlotState) -> Hold | None:
        limit = _limit(self.pacing)
        if not state.archives_wal or limit == math.inf:
            return None
        probes: ArchiveProbes = self.context.shared.setdefault(ArchiveProbes, ArchiveProbes())
        try:
            backlog = probes.backlog(self.connection)
        except health.Unreadable as cause:
            if self.pacing.max_archive_backlog is not None:
                return Hold(WaitKind.WAL_ARCHIVE, _UNREADABLE.format(cause))
            self.repeat_warning(health.warning(_UNREADABLE.format(cause), "archiving", is_given=False))
            return None
        if backlog.is_stuck(limit):
            trouble = "failing" if backlog.has_failed else "failing or stuck"
            return Hold(
                WaitKind.WAL_ARCHIVE, f"archive_command is {trouble}, and the archive backlog is growing"
            )
        if backlog.size > limit:
            return Hold(WaitKind.WAL_ARCHIVE, f"the archive backlog is over {format_size(limit)}")
        return None
