"""A server in a container. Its libraries are slow to import, so they load only when they are used."""

import gc
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from bgops.embedded import SUPERUSER
from bgops.embedded.host import LOOPBACK
from tests.support.cluster import Cluster

DEFAULT_IMAGE = "postgres:18.1"


def docker_answers() -> bool:
    from docker.errors import DockerException
    from testcontainers.core.docker_client import DockerClient

    # The client leaks its socket when nothing answers. Collected later, that would fail an unrelated test.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        with suppress(DockerException, OSError), closing(DockerClient(timeout=5).client) as client:
            return client.ping()
        gc.collect()
    return False


@contextmanager
def container_cluster(settings: Mapping[str, str]) -> Iterator[Cluster]:
    from testcontainers.community.postgres import PostgresContainer
    from testcontainers.core.config import testcontainers_config

    # The reaper publishes its port on every interface. Leaving this block removes the container anyway.
    testcontainers_config.ryuk_disabled = True

    image = os.environ.get("BGOPS_POSTGRES_IMAGE") or DEFAULT_IMAGE
    container = PostgresContainer(image, username=SUPERUSER, dbname="test", driver=None)
    container.with_env("POSTGRES_HOST_AUTH_METHOD", "trust")
    container.with_command(["postgres", *(f"--{name}={value}" for name, value in settings.items())])
    # with_bind_ports cannot name an interface.
    container.ports = {f"{container.port}/tcp": (LOOPBACK, None)}
    with container:
        port = container.get_docker_client().port(container.get_wrapped_container().id, container.port)
        with closing(Cluster(f"postgresql://{SUPERUSER}@{LOOPBACK}:{port}/postgres")) as cluster:
            cluster.prepare()
            yield cluster
