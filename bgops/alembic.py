"""bgops in an Alembic revision: queue a backfill in one, and refuse a later one until it is complete."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from alembic import op

from bgops import config
from bgops.adapters import callers
from bgops.api import enqueue as enqueue_api
from bgops.api import gate
from bgops.api.enqueue import Enqueueable, EnqueueOptions
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.errors import InvalidOption, Refused, UnknownOperation
from bgops.log import logger
from bgops.runner import imported
from bgops.schema import install as installer
from bgops.schema.version import installed_revision, require_schema
from bgops.store import identities
from bgops.store.operations import Status
from bgops.store.reports import Operation
from bgops.work.handlers.definition import Handler

__all__ = ["enqueue", "ensure_finished", "forget", "install"]

# The handlers that this process has queued, so that a later revision of the same upgrade can run them.
_queued_handlers: dict[str, Handler[...]] = {}


def install(*, grant: str | Sequence[str] = ()) -> None:
    """Does `bgops install`, as part of the migration. It does nothing where bgops is up to date."""
    context, roles = op.get_context(), [grant] if isinstance(grant, str) else grant
    if not context.as_sql:
        session = callers.adapt(op.get_bind())
        with session.joined(), session.atomic():
            for warning in installer.run_online(session, roles).warnings:
                logger.warning("bgops: %s", warning)
    elif context.dialect.paramstyle in ("format", "pyformat"):
        raise Refused(
            "the offline SQL would have every % doubled; in env.py, give context.configure "
            'dialect_opts={"paramstyle": "named"}'
        )
    else:
        installer.write_offline(roles)


def enqueue(
    work: Enqueueable, *, args: Mapping[str, Any] | None = None, **options: Unpack[EnqueueOptions]
) -> Operation:
    """`bgops.enqueue` in the migration's transaction. Give it a `name` for the gate to refer to."""
    if op.get_context().as_sql:
        raise Refused(
            "enqueue cannot be written as offline SQL, because it checks the statement against the database; "
            "run this revision online"
        )
    if isinstance(work, Handler):
        _queued_handlers[work.name] = work
    return enqueue_api.enqueue(op.get_bind(), work, args=args, **options)


def forget(name: str) -> None:
    """For a downgrade: cancels the operation if it has not ended, and frees its name."""
    if op.get_context().as_sql:
        installer.emit(identities.forgetting(name))
        return
    session = callers.adapt(op.get_bind())
    with session.joined(), session.atomic():
        if installed_revision(session) is not None:
            session.run(identities.forgetting(name))


def ensure_finished(name: str, *, verify: bool = False, inline_rows: int = 100_000) -> None:
    """Raises unless the named operation has finished and, with `verify`, no row still matches its filter.

    If anything is left, it first commits the migration so far, so call it before the revision's other
    changes. It then does the rest itself, provided that this is no more than `inline_rows` rows.
    """
    if type(inline_rows) is not int or inline_rows < 0:
        raise InvalidOption(
            f"inline_rows cannot be {inline_rows!r}: give a whole number, or 0 to do no work here"
        )
    if op.get_context().as_sql:
        installer.emit(identities.assertion(name, verified=verify))
        return
    bind = op.get_bind()
    session = callers.adapt(bind)
    with session.joined():
        require_schema(session)
        found = identities.find(session, identities.of(name))
        if found is None:
            raise UnknownOperation(
                f"no operation is named {name}; check the spelling against the revision that queues it"
            )
        if found.status is Status.FINISHED and (found.verified or not verify):
            return
        database = config.Database(url=session.conninfo())
        settings = _settings(session)
    if bind.in_nested_transaction():
        raise Refused(
            f"{name} has work left, which needs a commit; call ensure_finished outside any savepoint"
        )
    # The migration's locks must not be held through the work, and the work must survive an error below.
    # Committing underneath SQLAlchemy leaves Alembic a transaction to go on with.
    bind.connection.commit()
    gate.finish(database, found.id, name, inline_rows, _handlers)
    if verify:
        gate.confirm(database, found.id, name, inline_rows)
    # The rest of the migration may rely on a SET LOCAL, such as of search_path, so restore what the commit
    # reset.
    now = _settings(session)
    if lost := {setting: value for setting, value in settings.items() if now.get(setting) != value}:
        session.run(set_local(lost))


def _settings(session: Session) -> dict[str, str]:
    """Returns the session's settings. The role is last, because it may lack the right to set the others."""
    rows = session.run(
        "SELECT name, setting FROM pg_settings WHERE source = 'session' "
        "AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable') "
        "UNION ALL SELECT 'role', current_setting('role')"
    ).rows
    return {row["name"]: row["setting"] for row in rows}


def _handlers() -> imported.Imported:
    """Returns the handlers in the config's `imports`, in the revisions, and queued by this process."""
    scripts = op.get_context().script
    objects = imported.attributes(config.load().imports)
    objects += [
        each
        for script in (scripts.walk_revisions() if scripts else ())
        for each in vars(script.module).values()
    ]
    # `isinstance` would evaluate a module's lazy proxies, such as Flask's `current_app`.
    found = {vars(each)["name"]: each for each in objects if type(each) is Handler}
    return imported.Imported(found | _queued_handlers)
