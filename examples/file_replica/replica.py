"""Keeps the folder `copies` equal to the folder `originals`, and checks each copy by its SHA-256.

`python replica.py` marks every file, and `bgops schedule --import replica` copies and verifies them.
"""

import hashlib
import os
import shutil
from pathlib import Path

import psycopg

import bgops

ORIGINALS, COPIES = Path("originals"), Path("copies")

files = bgops.Registry("file_registry", key_type="text", capacity=8, verify_every="7d")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@files.sync
def copy(name: str) -> None:
    # A reader never sees half a copy, even if the runner is killed.
    partial = COPIES / f"{name}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(ORIGINALS / name, partial)
    partial.replace(COPIES / name)


@files.verify
def matches(name: str) -> bool:
    return (COPIES / name).exists() and checksum(COPIES / name) == checksum(ORIGINALS / name)


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"]) as conn:
        files.create(conn)
        files.mark(
            conn, [str(path.relative_to(ORIGINALS)) for path in ORIGINALS.rglob("*") if path.is_file()]
        )
