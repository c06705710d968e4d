"""An application's own transaction, which may stay open long after it has queued something."""

from collections.abc import Iterator
from contextlib import contextmanager

import bgops
from tests.support.database import Database


@contextmanager
def uncommitted_enqueue(db: Database, statement: str, **options: object) -> Iterator[int]:
    """Yields the operation's id, and commits at the end."""
    with db.connect(autocommit=False) as connection:
        yield bgops.enqueue(connection, statement, **options).id
