"""`bgops.run` and `bgops.wait`, which open their own connections."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from bgops import units
from bgops.adapters import callers
from bgops.api import control, enqueue, steering
from bgops.api.enqueue import Duration, Enqueueable, EnqueueOptions
from bgops.config import DEFAULT_DATABASE, Database
from bgops.db import settings
from bgops.db.errors import translate
from bgops.db.session import Connection
from bgops.errors import InvalidOption, NotFinished
from bgops.log import logger
from bgops.planning import queueing
from bgops.planning.imported import Imported
from bgops.runner.modes import OneOperation
from bgops.runner.process import Runner
from bgops.store.reports import Operation, report

if TYPE_CHECKING:
    import sqlalchemy as sa

Address: TypeAlias = "str | sa.Engine"

_QUEUEING = {"statement_timeout": 0, "idle_in_transaction_session_timeout": "10min"}


def run(
    url: Address,
    work: Enqueueable,
    *,
    args: Mapping[str, Any] | None = None,
    **options: Unpack[EnqueueOptions],
) -> Operation:
    """Queues the work and does it in this process. Returns the finished operation, or raises `NotFinished`.

    Like the command, a repeat continues the same operation, so a script that died can be started again.
    """
    chosen = enqueue.read_options(work, args, options)
    database = _database(url, getattr(work, "database", None))
    with Connection(database.url or "") as connection:
        with _engine_connection(url) as own:
            request = enqueue.request_for(own or connection.driver, work, args or {})
            inherited = _callers_settings(own or url)
        with connection.transaction(inherited | _QUEUEING):
            enqueue.require_predecessors_here(connection, options)
            queued = queueing.enqueue(connection, request, chosen, database)
            control.resume_for_run(connection, queued.id)
    for warning in queued.warnings:
        logger.warning("bgops operation %s: %s", queued.id, warning)
    for error in Runner([OneOperation(database, Imported.of([work]), queued.id)]).run_embedded().values():
        raise error
    return _finished(database, queued.id)


def wait(url: Address, operation: steering.Reference, *, timeout: Duration | None = None) -> Operation:
    """Returns the operation once a runner has finished it.

    Raises `NotFinished` when the time is up, or as soon as the operation needs a person.
    """
    seconds, database = _seconds(timeout), _database(url)
    with Connection(database.url or "") as connection:
        found = steering.resolve(connection, operation)
    control.wait(database, found, seconds, lambda _: None)
    return _finished(database, found)


def _callers_settings(conn: Any) -> dict[str, object]:
    """A `search_path` or time zone that was set after connecting is not in the connection string."""
    if isinstance(conn, str):
        return {}
    caller = callers.adapt(conn)
    with caller.joined(), caller.rolled_back():
        return dict(settings.record(caller, ()))


def _seconds(timeout: Duration | None) -> float:
    if timeout is None:
        return math.inf
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    try:
        seconds = units.parse_duration(seconds) if isinstance(seconds, str) else seconds
    except ValueError as error:
        raise InvalidOption(f"timeout cannot be {timeout!r}: {error}") from None
    if type(seconds) not in (int, float) or not seconds >= 0:
        raise InvalidOption(f"timeout cannot be {timeout!r}: give seconds, a timedelta or text such as '10m'")
    return seconds


def _database(url: Any, name: str | None = None) -> Database:
    if isinstance(url, str) and url.strip():
        return Database(name or DEFAULT_DATABASE, url)
    if not callers.is_engine(url) and not callers.is_django(url):
        raise InvalidOption(
            "the first argument must be a database URL, a synchronous SQLAlchemy Engine or Django's connection, "
            f"not {'empty text' if isinstance(url, str) else type(url).__name__}"
        )
    with _engine_connection(url) as own:
        caller = callers.adapt(own or url)
        return Database(name or caller.database_name, caller.conninfo())


@contextmanager
def _engine_connection(url: Any) -> Iterator["sa.Connection | None"]:
    """An engine's `connect_args`, role and schema translation are not in its URL."""
    if not callers.is_engine(url):
        yield None
        return
    from sqlalchemy.exc import DBAPIError

    try:
        connection = url.connect()
    except DBAPIError as error:
        raise translate(error.orig or error) from None
    with connection:
        yield connection


def _finished(database: Database, operation: int) -> Operation:
    with Connection(database.url or "") as connection:
        now = report(connection, operation, database.name)
        title = now.name or f"operation {now.id}"
        if now.undone_by:
            raise NotFinished(f"{title} was undone by operation {now.undone_by}; queue it with again=True")
        if now.status != "finished":
            why = control.obstacle_ahead(connection, operation) or now.error or now.waiting_for
            raise NotFinished(f"{title} is {now.status}{f' ({why})' if why else ''}; see bgops show {now.id}")
    return now
