"""Plans and queues work in a transaction that waits for locked tables."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from bgops.cli import output
from bgops.db.errors import is_lock_conflict
from bgops.errors import DatabaseError

if TYPE_CHECKING:
    from bgops.db.session import Connection

T = TypeVar("T")

_QUEUEING = {"lock_timeout": "2s", "statement_timeout": 0, "idle_in_transaction_session_timeout": "10min"}
_SIGN_OF_LIFE = 5.0


def retry_while_locked(connection: "Connection", action: Callable[[], T], *, only_looks: bool = False) -> T:
    """Runs the action in a transaction. Like psql it waits for a locked table, but it says so."""
    told = False
    while True:
        try:
            with (
                _showing_life(),
                connection.transaction(_QUEUEING),
                connection.rolled_back() if only_looks else nullcontext(),
            ):
                return action()
        except DatabaseError as error:
            if not is_lock_conflict(error):
                raise
            if not told:
                output.remark("waiting for a lock that another transaction holds; nothing is queued yet")
            told = True


@contextmanager
def _showing_life() -> Iterator[None]:
    """Checking a thousand schemas takes a while."""
    is_done, began = threading.Event(), time.monotonic()

    def remark() -> None:
        while not is_done.wait(_SIGN_OF_LIFE):
            output.remark(f"still checking after {time.monotonic() - began:.0f} s; nothing is queued yet")

    threading.Thread(target=remark, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
