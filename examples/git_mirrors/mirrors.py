"""Keeps a bare mirror of each git repository in the table `repositories`.

`python mirrors.py URL ...` adds repositories, and `bgops schedule --import mirrors` mirrors them.
"""

import os
import subprocess
import sys
from pathlib import Path

import psycopg

import bgops

DATABASE = os.environ["DATABASE_URL"]
MIRRORS = Path(os.environ.get("MIRRORS", "mirrored"))

mirrors = bgops.Registry("mirror_registry", source="repositories.id", timeout="15m", sync_every="30m")


def git(key: int, *arguments: str) -> None:
    # bgops cannot end a thread, so the command has a timeout of its own, below the registry's.
    command = ["git", f"--git-dir={MIRRORS / f'{key}.git'}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())


@mirrors.sync
def fetch(key: int) -> None:
    with psycopg.connect(DATABASE) as conn:
        (url,) = conn.execute("SELECT url FROM repositories WHERE id = %s", [key]).fetchone()
    MIRRORS.mkdir(parents=True, exist_ok=True)
    git(key, "init", "--bare")
    git(key, "fetch", "--prune", "--", url, "+refs/*:refs/*")


def add(urls: list[str]) -> None:
    """Adding one again has it fetched now, as a webhook would."""
    with psycopg.connect(DATABASE) as conn:
        conn.execute("CREATE TABLE IF NOT EXISTS repositories (id bigserial PRIMARY KEY, url text UNIQUE)")
        mirrors.create(conn)
        conn.execute(
            "INSERT INTO repositories (url) SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING", [urls]
        )
        rows = conn.execute("SELECT id FROM repositories WHERE url = ANY (%s)", [urls])
        mirrors.mark(conn, [key for (key,) in rows])


if __name__ == "__main__":
    add(sys.argv[1:])
