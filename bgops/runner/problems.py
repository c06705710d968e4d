"""Logs a lasting problem once, whichever of a scheduler's threads meets it, and however often."""

import logging
import threading
from collections.abc import Hashable, Mapping

from bgops.errors import Error
from bgops.log import Log


def as_error(raised: Exception) -> Error:
    """Any exception but bgops's own is a bug, and is reported as one."""
    return raised if isinstance(raised, Error) else Error(f"unexpected {raised!r}")


class Problems:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._reasons: dict[Hashable, set[str]] = {}  # why each source has failed since it last succeeded

    def report(
        self,
        source: Hashable,
        event: str,
        reason: str,
        *,
        always: bool = False,
        level: int = logging.WARNING,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        with self._lock:
            is_new = all(reason not in known for known in self._reasons.values())
            self._reasons.setdefault(source, set()).add(reason)
        if is_new or always:
            self._log.event(event, level, reason=reason, **(fields or {}))

    def clear(self, source: Hashable) -> None:
        with self._lock:
            self._reasons.pop(source, None)
