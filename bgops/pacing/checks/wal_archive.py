"""`--max-archive-backlog`: hold while too much WAL is waiting to be archived."""

import math
from collections.abc import Mapping
from typing import Any

from bgops.pacing.protocol import ServerCheck
from bgops.store.pace import SlotState
from bgops.units import format_size
from bgops.waits import Hold, WaitKind

# A failing archiver causes a hold sooner than a slow one, because its backlog can only grow.
_FAILING_SHARE = 1 / 16


def archive_backlog(archiver: Mapping[str, Any]) -> int:
    """Bytes of finished WAL segments that are not yet archived."""
    size = archiver["segment_size"]

    def start(name: str) -> int:
        return (int(name[8:16], 16) << 32) + int(name[16:], 16) * int(size)

    known = [start(archiver["archived"]) + size] if archiver["archived"] else []
    known += [start(archiver["failed"])] if archiver["failed"] and archiver["is_failing"] else []
    return max(int(archiver["position"] // size * size - max(known)), 0) if known else 0


class WalArchive(ServerCheck):
    def probe(self, state: SlotState) -> Hold | None:
        limit = self.pacing.max_archive_backlog
        if not state.archives_wal or limit == math.inf:
            return None
        archiver = self.connection.one("health.archive")
        backlog = archive_backlog(archiver)
        if archiver["is_failing"] and backlog >= limit * _FAILING_SHARE:
            return Hold(
                WaitKind.WAL_ARCHIVE, "archive_command is failing, and the archive backlog is growing"
            )
        if backlog > limit:
            return Hold(WaitKind.WAL_ARCHIVE, f"the archive backlog is over {format_size(limit)}")
        return None
