"""Re-encrypts stored secrets under a new key. The database never sees a key."""

import os
import sys

import psycopg
from cryptography.fernet import Fernet

import bgops


def cipher(version: int) -> Fernet:
    return Fernet(os.environ[f"KEY_{version}"])


@bgops.handler(table="credentials", where="key_version = 1")
def rotate_keys(batch: bgops.Batch, *, version: int) -> int:
    old, new = cipher(1), cipher(version)
    changes = [(new.encrypt(old.decrypt(row["secret"])), version, row["id"]) for row in batch.rows()]
    batch.connection.cursor().executemany(
        "UPDATE credentials SET secret = %s, key_version = %s WHERE id = %s", changes
    )
    return len(changes)


def create_sample(count: int) -> None:
    with psycopg.connect(os.environ["DATABASE_URL"]) as conn:
        conn.execute("CREATE TABLE credentials (id bigint PRIMARY KEY, secret bytea, key_version int)")
        rows = ((n, cipher(1).encrypt(f"secret {n}".encode())) for n in range(1, count + 1))
        conn.cursor().executemany("INSERT INTO credentials VALUES (%s, %s, 1)", rows)


if __name__ == "__main__":
    create_sample(int(sys.argv[1]))
