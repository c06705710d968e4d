"""What an Alembic revision and a Django migration both do on their own connection."""

from collections.abc import Callable

from bgops.adapters.callers import Caller
from bgops.api import gate
from bgops.config import Database
from bgops.db.quoting import set_local
from bgops.db.session import Session
from bgops.errors import InvalidOption, Refused, UnknownOperation
from bgops.planning.imported import Imported
from bgops.schema.version import installed_revision, require_schema
from bgops.statuses import Status
from bgops.store import identities


def forget(session: Caller, name: str) -> None:
    with session.joined(), session.atomic():
        if installed_revision(session) is not None:
            require_schema(session)
            session.run(identities.forgetting(name))


def check_inline_rows(inline_rows: int) -> None:
    if type(inline_rows) is not int or inline_rows < 0:
        raise InvalidOption(
            f"inline_rows cannot be {inline_rows!r}: give a whole number, or 0 to do no work here"
        )


def ensure_finished(
    session: Caller,
    name: str,
    *,
    verify: bool,
    inline_rows: int,
    commit: Callable[[], None] | None,
    handlers: Callable[[], Imported],
) -> None:
    """`commit` commits the migration so far. It is None inside a savepoint."""
    with session.joined():
        require_schema(session)
        found = identities.find(session, identities.of(name))
        if found is None:
            raise UnknownOperation(
                f"no operation is named {name}; check the spelling against the revision that queues it"
            )
        if found.status is Status.FINISHED and not found.undone_by and (found.verified or not verify):
            return
        database = Database(session.database_name, session.conninfo())
        settings = _settings(session)
    if commit is None:
        raise Refused(
            f"{name} has work left, which needs a commit; call ensure_finished outside any savepoint"
        )
    # The migration's locks must not be held through the work, and the work must survive an error below.
    commit()
    gate.finish(database, found.id, name, inline_rows, handlers)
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
