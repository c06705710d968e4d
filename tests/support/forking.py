"""Starts commands by forking an interpreter that has already imported bgops, which saves most of their cost.

A forked command is a real child of the test's process. It runs the installed script with its own arguments,
environment, folder and streams, and takes signals. Before it exits it waits for its threads and runs `atexit`.
"""

import ctypes
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_PR_SET_CHILD_SUBREAPER = 36

# An interpreter or the C library reads these as it starts, so a fork would ignore a change to them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "PSYCOPG_")


class ForkedChild:
    """The part of `subprocess.Popen` that `Process` uses."""

    def __init__(self, args: Sequence[str], pid: int) -> None:
        self.args, self.pid = args, pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            with os.fdopen(os.pidfd_open(self.pid), "rb", buffering=0) as exit_notice:
                if not select.select([exit_notice], [], [], timeout)[0]:
                    raise subprocess.TimeoutExpired(self.args, timeout)
        return self._reap(0)

    def send_signal(self, number: signal.Signals) -> None:
        # Once the process has been reaped, its id may belong to another.
        if self.poll() is None:
            os.kill(self.pid, number)

    def _reap(self, flags: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, flags)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


class ForkServer:
    """Owns the warm interpreter. Only Linux lets a process adopt another's child, so it works only there."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start_settings = _start_settings(os.environ)
        self._channel, far_end = socket.socketpair()
        self._channel.settimeout(60)
        self._replies = self._channel.makefile("rb")
        script = Path(__file__).with_name("warm_interpreter.py")
        with far_end:
            self._interpreter = subprocess.Popen(
                [sys.executable, "-P", script, str(far_end.fileno())],
                env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
            )

    def can_start(self, env: Mapping[str, str]) -> bool:
        return _start_settings(env) == self._start_settings

    def start(
        self, argv: list[str], folder: Path, env: Mapping[str, str], streams: Sequence[IO[bytes]]
    ) -> ForkedChild:
        with tempfile.TemporaryFile() as request, self._lock, _adopting_orphans():
            pickle.dump((argv, str(folder), dict(env)), request)
            request.seek(0)
            socket.send_fds(self._channel, [b"+"], [file.fileno() for file in (request, *streams)])
            pid, confirmation = self._replies.readline(), self._replies.readline()
        assert confirmation == b"adopted\n", (
            "the warm interpreter has ended; is there an import error in bgops?"
        )
        return ForkedChild(argv, int(pid))

    def close(self) -> None:
        self._replies.close()
        self._channel.close()
        self._interpreter.kill()
        self._interpreter.wait()


def _start_settings(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in env if name.startswith(_READ_AT_START) and name != "PYTHONPATH"}


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """This is kept brief, or the process would also adopt the servers that pg_ctl starts."""
    _set_subreaper(True)
    try:
        yield
    finally:
        _set_subreaper(False)


def _set_subreaper(is_on: bool) -> None:
    arguments = map(ctypes.c_ulong, (is_on, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments) != 0:
        raise OSError(ctypes.get_errno(), "cannot adopt forked commands; set BGOPS_TEST_FRESH=1")
