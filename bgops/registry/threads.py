"""Runs items' functions on threads, outside any transaction."""

import inspect
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bgops.registry.items import ItemOutcome, ItemResult


@dataclass(eq=False)
class Run:
    key: str
    slot: str
    is_sync: bool
    call: Callable[[], object]
    ends_at: float
    result: ItemResult | None = None  # set by its thread

    def ended(self, outcome: ItemOutcome, error: str = "") -> ItemResult:
        storable = error.replace("\0", " ").encode(errors="replace").decode()[:1000]
        return ItemResult(self.key, self.slot, outcome, storable)

    def failed(self, error: str) -> ItemResult:
        return self.ended(ItemOutcome.SYNC_FAILED if self.is_sync else ItemOutcome.VERIFICATION_FAILED, error)

    def result_of(self, value: Any) -> ItemResult:
        if inspect.iscoroutine(value):
            value.close()
            return self.failed("the function returned a coroutine, which nothing awaits; make it synchronous")
        if self.is_sync:
            return (
                self.failed("the sync function returned False")
                if value is False
                else self.ended(ItemOutcome.SYNCED)
            )
        if not isinstance(value, bool):
            return self.failed(f"the verify function returned {type(value).__name__}, not True or False")
        return (
            self.ended(ItemOutcome.VERIFIED)
            if value
            else self.ended(ItemOutcome.MISMATCH, "the copy did not match")
        )


class Threads:
    """An unbounded pool of daemon threads. A thread that hangs is abandoned instead of joined."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._runs: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, run: Run) -> None:
        if not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name="bgops item", daemon=True).start()
            except RuntimeError as error:  # the system's limit on threads
                run.result = run.failed(_describe(error))
                return
        self._runs.put(run)

    def close(self) -> None:
        while self._idle.acquire(blocking=False):
            self._runs.put(None)

    def _work(self) -> None:
        while run := self._runs.get():
            try:
                result = run.result_of(run.call())
            except BaseException as error:
                result = run.failed(_describe(error))
            self._idle.release()
            run.result = result
            self._on_end()


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
