"""Postpones garbage collection during imports, where it would take a quarter of a short run and find little."""

import atexit
import gc

_usual: list[tuple[int, int, int]] = []


def postpone_gc() -> None:
    """Only for a process that is bgops's own."""
    atexit.register(gc.freeze)
    _usual.append(gc.get_threshold())
    gc.set_threshold(100_000)


def resume_gc() -> None:
    """Called before work that may take long, or that runs the user's code."""
    if _usual:
        gc.freeze()
        gc.set_threshold(*_usual.pop())
