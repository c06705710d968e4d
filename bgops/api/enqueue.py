"""`bgops.enqueue`."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

from bgops.adapters import callers
from bgops.adapters.callers import Connectable
from bgops.api.steering import is_here
from bgops.config import Database
from bgops.db.session import Session
from bgops.errors import Conflict, InvalidOption
from bgops.handlers.definition import Handler
from bgops.log import logger
from bgops.options import PACING, Options
from bgops.planning import queueing
from bgops.planning.requests import Call, Request, Statement
from bgops.store.reports import Operation, report

if TYPE_CHECKING:
    import sqlalchemy as sa

Enqueueable: TypeAlias = "str | sa.Update | sa.Delete | sa.TextClause | Handler[...]"
Duration: TypeAlias = str | float | timedelta


class EnqueueOptions(TypedDict, total=False):
    """The types of the options that `bgops.options` declares. A number for a duration is seconds."""

    name: str | None
    again: bool
    allow: str | Iterable[str]
    key: str | Sequence[str]
    table: str
    method: str
    schemas: str
    cascade: bool
    keep_undo: Duration
    follow: str | Sequence[str]
    after: int | str | Operation | Sequence[int | str | Operation]
    unordered: bool
    set: Mapping[str, object]
    batch_size: int | str
    batch_time: Duration
    batch_timeout: Duration
    lock_timeout: Duration
    yielding: bool | str
    max_slot_lag: str
    parallel: int | str
    sleep: Duration
    rate: float | str
    max_lag: Duration
    max_wal_rate: str
    max_archive_backlog: str
    hold_while: str
    window: str
    vacuum_every: str
    skip_errors: int | str
    canary: int | str


def enqueue(
    conn: Connectable,
    work: Enqueueable,
    *,
    args: Mapping[str, Any] | None = None,
    **options: Unpack[EnqueueOptions],
) -> Operation:
    """Queues work as part of the caller's transaction: a runner sees it once that commits.

    `work` is SQL text, a SQLAlchemy `update()` or `delete()`, or a handler with its `args`. With a `name`,
    repeating the call returns the same operation; without one, every call queues another.
    """
    chosen = read_options(work, args, options)
    is_handler = isinstance(work, Handler)
    session = callers.adapt(conn, None if is_handler or isinstance(work, str) else work)
    database = Database(getattr(work, "database", None) or session.database_name)
    with session.joined(), session.atomic():
        require_predecessors_here(session, options)
        request = request_for(conn, work, args or {})
        queued = queueing.enqueue(session, request, chosen, database, remember=chosen.name is not None)
        operation = report(session, queued.id, database.name)
    for warning in queued.warnings:
        logger.warning("bgops operation %s: %s", operation.id, warning)
    return operation


def read_options(work: Enqueueable, args: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Options:
    if args is not None and not isinstance(work, Handler):
        raise InvalidOption("args= is for a handler; write values into the SQL, or bind them in an update()")
    given = dict(options)
    for name, value in options.items():
        if name in PACING and PACING[name]["metavar"] == "TIME" and type(value) in (int, float):
            given[name] = f"{value:f}s"
    given["after"] = [each.id if isinstance(each, Operation) else each for each in _predecessors(options)]
    return Options.read(given)


def _predecessors(options: Mapping[str, Any]) -> Sequence[object]:
    after = options.get("after")
    return () if after is None else after if isinstance(after, list | tuple) else [after]


def require_predecessors_here(session: Session, options: Mapping[str, Any]) -> None:
    for given in _predecessors(options):
        if isinstance(given, Operation) and not is_here(session, given):
            raise Conflict(
                f"after= names operation {given.id} of another database; wait for it to finish first instead"
            )


def request_for(conn: Connectable, work: Enqueueable, arguments: Mapping[str, Any]) -> Request:
    if isinstance(work, str):
        return Statement(work)
    if isinstance(work, Handler):
        return Call(work, arguments)
    from bgops.adapters.alchemy import render

    rendered = render(conn, work)
    return Statement(rendered.text, rendered.lasting)
