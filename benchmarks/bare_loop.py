"""The least that batching can cost: `python bare_loop.py URL SQL ROWS` commits ranges of ids of 50 ms each.

It has no cursor, no limits and no checks, and works only for ids from 1 to ROWS.
"""

import sys
import time

import psycopg

BATCH_TIME = 0.05


def main(url: str, statement: str, rows: int) -> None:
    done, size = 0, 1000
    with psycopg.connect(url, autocommit=True) as connection:
        while done < rows:
            began = time.monotonic()
            connection.execute(f"{statement} AND id > {done} AND id <= {done + size}".encode())
            done += size
            size = max(round(size * min(BATCH_TIME / (time.monotonic() - began), 4)), 1)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
