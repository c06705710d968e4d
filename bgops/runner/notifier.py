"""Sends one database's notifications, on a thread that no work waits for."""

import math
import threading
import time
from collections.abc import Collection

from bgops.config import Notify
from bgops.errors import Error
from bgops.log import Log
from bgops.pacing.clock import backoff
from bgops.runner.connections import Connections
from bgops.runner.problems import Problems
from bgops.store import notifications
from bgops.store.notifications import Notification

RECEIVER_TIMEOUT = 5.0
# This outlasts an attempt, so that normally only one runner sends each event.
_CLAIM_LASTS = 3 * RECEIVER_TIMEOUT
_POLL = 1.0
_LOOK_FOR_STALLS_EVERY = 30.0
_LONGEST_BACKOFF, _LONGEST_RETRY_AFTER = 300.0, 3600.0
_POSTPONED = "notifications postponed"
# The receiver's problem lasts until a delivery succeeds, and not only until a round with nothing due.
_RECEIVER = "receiver"


class Notifier(threading.Thread):
    def __init__(
        self, notify: Notify, connections: Connections, log: Log, problems: Problems, code: Collection[str]
    ) -> None:
        super().__init__(name=f"bgops notifier {log.database}", daemon=True)
        self._notify, self._connections, self._log, self._code = notify, connections, log, code
        self._finishing = threading.Event()
        self._looked_for_stalls_at = self._quiet_until = -math.inf
        self._problems = problems

    def finish(self, seconds: float) -> None:
        """Has it send what is due and then end. What is not sent in time is left for another runner."""
        self._finishing.set()
        self.join(seconds)

    def run(self) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._finishing.is_set()
            try:
                self._send_due()
            except Exception as error:
                # Only bgops's own errors are known not to repeat the URL.
                reason = str(error) if isinstance(error, Error) else f"unexpected {type(error).__name__}"
                self._problems.report(self, _POSTPONED, reason)
            else:
                self._problems.clear(self)
            self._finishing.wait(_POLL)
        self._connections.close_idle(0)

    def _send_due(self) -> None:
        url = self._notify.address()
        while (
            time.monotonic() > self._quiet_until and (claimed := self._claim()) and self._send(url, claimed)
        ):
            pass

    def _claim(self) -> Notification | None:
        with self._connections.borrow() as connection:
            is_time = time.monotonic() - self._looked_for_stalls_at > _LOOK_FOR_STALLS_EVERY
            if is_time and "stalled" in self._notify.events:
                self._looked_for_stalls_at = time.monotonic()
                with connection.transaction():
                    notifications.record_stalls(connection, self._code)
            with connection.transaction():
                return notifications.claim(connection, self._notify.events, _CLAIM_LASTS)

    def _send(self, url: str, claimed: Notification) -> bool:
        """No connection or lock is held while the receiver is waited for."""
        # The HTTP client is slow to load, and most runs send nothing.
        from bgops.runner import webhook

        retry_in, asked_for, problem = None, 0.0, None
        try:
            webhook.post(url, webhook.message(claimed, self._log.database), RECEIVER_TIMEOUT)
        except webhook.NotDelivered as error:
            asked_for = min(error.retry_after, _LONGEST_RETRY_AFTER)
            retry_in = backoff(claimed.attempts, first=_POLL, longest=_LONGEST_BACKOFF)
            # This holds back the notifications that are recorded later, which `postpone_all` cannot.
            self._quiet_until = time.monotonic() + asked_for
            problem = str(error)
            self._problems.report(_RECEIVER, _POSTPONED, problem)
        else:
            self._problems.clear(_RECEIVER)
            self._log.event("notified", operation=claimed.operation_id or None, about=claimed.event)
        with self._connections.borrow() as connection, connection.transaction():
            notifications.settle(connection, claimed, retry_in=retry_in, problem=problem)
            if asked_for:
                notifications.postpone_all(connection, asked_for)
        return retry_in is None
