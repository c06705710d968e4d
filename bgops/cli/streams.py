"""Makes the standard streams safe to use when they are closed, full or non-blocking.

A write never raises, so a full disk under the log cannot stop a runner or fail a handler that prints, and
Python has nothing to complain of as it exits. Code that prints a result calls `require_output` afterwards.
"""

import io
import os
import select
import sys
import threading
from typing import Any, TextIO

from bgops.errors import Error

# Each thread sees only its own lost output, so what a handler prints does not decide the exit code.
_lost = threading.local()


class OutputLost(Error):
    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write to standard output: {cause.strerror}")
        self.reader_has_left = isinstance(cause, BrokenPipeError)


class _Dropping(io.RawIOBase):
    """Drops what cannot be written. Each write tries again, so a log resumes once its disk has room."""

    def __init__(self, raw: Any, name: str) -> None:
        self._raw, self.name = raw, name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def write(self, data: Any) -> int:
        rest = whole = bytes(data)
        try:
            while rest:
                if (written := self._raw.write(rest)) is None:
                    select.select([], [self._raw], [])
                rest = rest[written or 0 :]
        except OSError as error:
            if self.name == "<stdout>":
                _lost.error = error
        return len(whole)


def protect() -> None:
    """Only for a process that is bgops's own."""
    sys.stdin = sys.stdin or _stand_in(os.O_WRONLY, "r")
    sys.stdout = _dropping(sys.stdout or _stand_in(os.O_RDONLY, "w"), "<stdout>")
    sys.stderr = _dropping(sys.stderr or _stand_in(os.O_RDONLY, "w"), "<stderr>")


def _stand_in(flags: int, mode: str) -> Any:
    """Takes a closed stream's descriptor, which a database connection would otherwise get.

    It is opened the wrong way round, so that using it fails as using a closed descriptor does.
    """
    return os.fdopen(os.open(os.devnull, flags), mode, encoding="utf-8", errors="backslashreplace")


def _dropping(stream: Any, name: str) -> TextIO:
    replacement = io.TextIOWrapper(
        _Dropping(_unbuffered(stream), name),
        encoding=stream.encoding,
        errors=stream.errors,
        line_buffering=stream.line_buffering,
        write_through=stream.write_through,
    )
    # The original closes its descriptor if it is collected.
    vars(replacement).update(original=stream, mode="w")
    return replacement


def _unbuffered(stream: Any) -> Any:
    return getattr(stream.buffer, "raw", stream.buffer)


def require_output() -> None:
    """Raises if something that this thread has flushed to standard output was dropped."""
    if error := vars(_lost).pop("error", None):
        raise OutputLost(error)


def read_input(most: int) -> bytes:
    """Reads standard input to its end. A plain read of a non-blocking pipe could return half a statement."""
    raw, data = _unbuffered(sys.stdin), bytearray()
    while len(data) < most and (part := raw.read(most - len(data))) != b"":
        if part is None:
            select.select([raw], [], [])
        data += part or b""
    return bytes(data)
