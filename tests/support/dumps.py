"""Copies a database with pg_dump and psql."""

import subprocess

from tests.support.cluster import LocalCluster
from tests.support.database import Database
from tests.support.servers import local_binaries


def restore(source: Database, target: Database, *options: str) -> None:
    """Any error in the restore fails the test."""
    programs = source.cluster.server.bin if isinstance(source.cluster, LocalCluster) else local_binaries()
    dump = [programs / "pg_dump", "--no-comments", *options, source.url]
    script = subprocess.run(dump, capture_output=True, check=True).stdout
    # A container's server may be older than these programs, and lack this setting.
    script = script.replace(b"SET transaction_timeout = 0;", b"")
    load = [programs / "psql", "--no-psqlrc", "--quiet", "--set", "ON_ERROR_STOP=1", target.url]
    done = subprocess.run(load, input=script, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


def recreate(db: Database, options: str) -> Database:
    """Replaces the database by an empty one that is created with these options."""
    db.cluster.execute(f"DROP DATABASE {db.name} WITH (FORCE)")
    db.cluster.execute(f"CREATE DATABASE {db.name} OWNER app TEMPLATE template0 {options}")
    db.cluster.execute(f"ALTER DATABASE {db.name} SET client_encoding = UTF8")
    return db
