"""The one place that decides where a server comes from.

BGOPS_TEST_SERVER is `container`, `embedded`, or a folder of PostgreSQL binaries. Unset, it is a container
if Docker answers, and embedded if not.
"""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

from bgops.embedded import Server, bundled_binaries
from tests.support.cluster import Cluster, LocalCluster
from tests.support.container import container_cluster, docker_answers
from tests.support.environment import forget_real_databases

SETTINGS = {
    # A crashed server loses nothing without it; only a crashed machine would.
    "fsync": "off",
    "max_connections": "200",
    "timezone": "UTC",
}

# Standbys have no replication slot, and one that a test holds back must be able to catch up.
_LOCAL_SETTINGS = {"wal_keep_size": "512MB"}

_originals: list[Callable[[], Server]] = []


def chosen_cluster(settings: Mapping[str, str] | None = None) -> AbstractContextManager[Cluster]:
    """The server that BGOPS_TEST_SERVER asks for."""
    forget_real_databases()
    choice = os.environ.get("BGOPS_TEST_SERVER")
    if choice == "container" or (not choice and docker_answers()):
        return container_cluster({**SETTINGS, **(settings or {})})
    return local_cluster(settings)


@contextmanager
def local_cluster(
    settings: Mapping[str, str] | None = None, binaries: Path | None = None
) -> Iterator[LocalCluster]:
    """A server on this machine, which can be crashed and replicated."""
    forget_real_databases()
    if _originals and binaries is None:
        with _originals[-1]().copy(settings) as server, closing(LocalCluster(server)) as cluster:
            yield cluster
        return
    server = Server(binaries or local_binaries(), {**SETTINGS, **_LOCAL_SETTINGS, **(settings or {})})
    with server, closing(LocalCluster(server)) as cluster:
        cluster.prepare()
        yield cluster


@contextmanager
def copying_servers() -> Iterator[None]:
    """Within this, initdb and `bgops install` run once, and each local cluster starts from a copy of the result."""
    with ExitStack() as cleanup:

        @cache
        def original() -> Server:
            cluster = cleanup.enter_context(local_cluster(binaries=local_binaries()))
            # Asking for a database makes the template that has bgops installed.
            cluster.database().close()
            cluster.stop()
            return cluster.server

        _originals.append(original)
        cleanup.callback(_originals.remove, original)
        yield


def local_binaries() -> Path:
    choice = os.environ.get("BGOPS_TEST_SERVER")
    if not choice or choice in {"container", "embedded"}:
        return bundled_binaries()
    if not Path(choice).is_dir():
        raise ValueError(f"BGOPS_TEST_SERVER is {choice!r}; use container, embedded or a folder of binaries")
    return Path(choice)


def system_binaries() -> Path | None:
    """The server that pg_config names, if it is installed and not just its client."""
    if shutil.which("pg_config") is None:
        return None
    answer = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True, check=False)
    folder = Path(answer.stdout.strip())
    return folder if answer.returncode == 0 and (folder / "initdb").exists() else None
