"""Waiting on a condition, never for a fixed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str, timeout: float = 30) -> T:
    """Return the condition's first true value, or fail naming `what` was awaited."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up after {timeout:g}s waiting for: {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value
