"""An application's own transaction, which may stay open long after it has queued something."""

from collections.abc import Iterator
from contextlib import contextmanager

from bgops import config
from bgops.db.session import Connection
from bgops.engine.enqueue import enqueue
from bgops.engine.requests import Statement
from bgops.options import Options
from tests.support.database import Database


@contextmanager
def uncommitted_enqueue(db: Database, statement: str, **options: object) -> Iterator[int]:
    """Yields the operation's id, and commits at the end."""
    with Connection(db.url) as connection, connection.transaction({"lock_timeout": "20s"}):
        yield enqueue(connection, Statement(statement), Options.read(options), config.Database(url=db.url)).id
