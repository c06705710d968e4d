"""Starting and ending make many objects and hardly any garbage. Searching them would be a quarter of a short run."""

import atexit
import gc

_usual: list[tuple[int, int, int]] = []


def hurry() -> None:
    """Puts off collecting garbage. Only for a process that is bgops's own."""
    atexit.register(gc.freeze)
    _usual.append(gc.get_threshold())
    gc.set_threshold(100_000)


def settle() -> None:
    """Before work that may go on for long, or is the user's code."""
    if _usual:
        gc.freeze()
        gc.set_threshold(*_usual.pop())
