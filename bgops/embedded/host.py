"""What a throwaway server needs from the machine: an account, a folder, a port and a clean environment."""

import os
import socket
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from bgops.errors import Refused

LOOPBACK = "127.0.0.1"
NOBODY = 65534


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def free_port() -> int:
    """A port that was free a moment ago. Another process can still take it first, so callers retry."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def make_folder() -> Path:
    """A new temporary folder that the server's account can enter, but only this one can change."""
    if not is_root():
        return Path(tempfile.mkdtemp(prefix="bgops-"))
    # Root's TMPDIR is often private, and opening it up is not ours to do.
    parent = Path(tempfile.gettempdir())
    folder = Path(tempfile.mkdtemp(prefix="bgops-", dir=parent if _open_to_all(parent) else "/tmp"))
    folder.chmod(0o711)
    return folder


def hand_over(path: Path) -> None:
    """Make the server's account the owner of a file or folder."""
    if is_root():
        os.chown(path, NOBODY, NOBODY)


def child_options() -> dict[str, Any]:
    """Arguments for `subprocess` that run a server's program. PostgreSQL and PgBouncer refuse to be root."""
    # PGPORT, PGDATA and the like describe the user's real server, which these programs must never reach.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    # A lost race for a port is recognised by its English message.
    options: dict[str, Any] = {"env": environment | {"LC_ALL": "C"}, "stdin": subprocess.DEVNULL}
    if is_root():
        options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    return options


def run(program: Path, *arguments: str | Path, cwd: Path) -> subprocess.CompletedProcess[str]:
    """Run one of the server's programs to its end, with all of its output in `stdout`."""
    try:
        return subprocess.run(
            [program, *arguments],
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
            **child_options(),
        )
    except OSError as error:
        account = f"uid {NOBODY}" if is_root() else "this user"
        raise Refused(
            f"cannot run {program}: {error.strerror}; it must be in a folder where {account} may run programs"
        ) from error


def _open_to_all(folder: Path) -> bool:
    folder = folder.resolve()
    return all(step.stat().st_mode & stat.S_IXOTH for step in (folder, *folder.parents))
