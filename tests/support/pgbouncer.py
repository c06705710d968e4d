"""A real PgBouncer in transaction mode."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bgops.embedded import host
from tests.support.waiting import wait_until

_START_ATTEMPTS = 5

_CONFIG = """\
[databases]
* = host={loopback} port={target_port}

[pgbouncer]
listen_addr = {loopback}
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 200
"""


def find_pgbouncer() -> str | None:
    # Debian puts it in /usr/sbin, which is not on an ordinary user's PATH.
    return shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


@contextmanager
def running_pgbouncer(target_port: int, pool_size: int) -> Iterator[int]:
    """Pool the ordinary roles' connections to the server at `target_port`. Yields the port to connect to."""
    with ExitStack() as cleanup:
        folder = host.make_folder()
        cleanup.callback(shutil.rmtree, folder)
        _write(folder / "users.txt", '"app" ""\n"other" ""\n')
        log = folder / "pgbouncer.log"
        for _ in range(_START_ATTEMPTS):
            port = host.free_port()
            config = _CONFIG.format(
                loopback=host.LOOPBACK, target_port=target_port, port=port, pool_size=pool_size
            )
            _write(folder / "pgbouncer.ini", config)
            if _start(log, cleanup):
                yield port
                return
        raise RuntimeError(f"PgBouncer did not start:\n{log.read_text()}")


def _write(path: Path, text: str) -> None:
    path.write_text(text)
    host.hand_over(path)


def _start(log: Path, cleanup: ExitStack) -> bool:
    with log.open("wb") as output:
        process = subprocess.Popen(
            [find_pgbouncer() or "pgbouncer", "pgbouncer.ini"],
            cwd=log.parent,
            stdout=output,
            stderr=output,
            **host.child_options(),
        )
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    wait_until(lambda: process.poll() is not None or "process up" in log.read_text(), "PgBouncer to start")
    return process.poll() is None
