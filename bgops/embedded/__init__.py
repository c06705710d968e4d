"""A throwaway PostgreSQL server, for the demo, tests and benchmarks."""

from bgops.embedded.binaries import bundled_binaries
from bgops.embedded.server import SUPERUSER, Server

__all__ = ["SUPERUSER", "Server", "bundled_binaries"]
