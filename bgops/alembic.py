"""bgops in an Alembic revision: queue a backfill in one, and refuse a later one until it is complete."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from alembic import op

from bgops import config
from bgops.adapters import callers
from bgops.api import enqueue as enqueue_api
from bgops.api import migrating
from bgops.api.enqueue import Enqueueable, EnqueueOptions
from bgops.errors import Refused
from bgops.handlers.definition import Handler
from bgops.log import logger
from bgops.planning import imported
from bgops.schema import install as installer
from bgops.store import identities
from bgops.store.reports import Operation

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
    migrating.forget(callers.adapt(op.get_bind()), name)


def ensure_finished(name: str, *, verify: bool = False, inline_rows: int = 100_000) -> None:
    """Raises unless the named operation has finished and, with `verify`, no row still matches its filter.

    If anything is left, it first commits the migration so far, so call it before the revision's other
    changes. It then does the rest itself, provided that this is no more than `inline_rows` rows.
    """
    migrating.check_inline_rows(inline_rows)
    if op.get_context().as_sql:
        installer.emit(identities.assertion(name, verified=verify))
        return
    bind = op.get_bind()
    # Committing underneath SQLAlchemy leaves Alembic a transaction to go on with.
    commit = None if bind.in_nested_transaction() else bind.connection.commit
    migrating.ensure_finished(
        callers.adapt(bind), name, verify=verify, inline_rows=inline_rows, commit=commit, handlers=_handlers
    )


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
