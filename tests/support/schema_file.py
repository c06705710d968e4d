"""Writes docs/internals/schema.sql, the current schema as one file. `make schema` runs this."""

import re
import subprocess
from pathlib import Path

from bgops.embedded import bundled_binaries
from tests.support.database import Database
from tests.support.servers import local_cluster

PATH = Path(__file__).parents[2] / "docs" / "internals" / "schema.sql"
_HEADING = (
    "-- The bgops schema, without its partitions. `make schema` generates this file from the migrations.\n\n"
)


def dump(db: Database, *options: str) -> str:
    """The schema as pg_dump prints it, less its own comments and settings."""
    command = [
        bundled_binaries() / "pg_dump",
        "--schema-only",
        "--schema=bgops",
        "--exclude-table=bgops.*_[0-9]+",
    ]
    text = subprocess.run([*command, *options, db.url], capture_output=True, text=True, check=True).stdout
    kept = re.sub(r"(?m)^(--.*|\\.*|SET .*;|SELECT pg_catalog\.set_config.*)\n", "", text)
    return re.sub(r"\n{3,}", "\n\n", kept).strip() + "\n"


def generate() -> str:
    """The bundled server is used whatever the tests run on, because each version prints a view differently."""
    with local_cluster(binaries=bundled_binaries()) as cluster, cluster.database() as db:
        return _HEADING + dump(db, "--no-owner", "--no-privileges")


if __name__ == "__main__":
    PATH.write_text(generate())
