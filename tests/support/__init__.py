"""Real servers, databases and processes for tests and benchmarks. Only `fixtures` needs pytest."""

from tests.support.cluster import Cluster, LocalCluster
from tests.support.commands import Process
from tests.support.database import Database
from tests.support.proxy import Proxy
from tests.support.servers import chosen_cluster, local_cluster
from tests.support.waiting import wait_until

__all__ = [
    "Cluster",
    "Database",
    "LocalCluster",
    "Process",
    "Proxy",
    "chosen_cluster",
    "local_cluster",
    "wait_until",
]
