"""Creates and upgrades the schema by running bgops's Alembic revisions.

They run under whatever migration context is current. That lets a user's own migration include them, as Alembic
cannot run one migration inside another.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from alembic import op
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import Script, ScriptDirectory

from bgops.adapters.alchemy import BorrowedConnection
from bgops.db.errors import is_permanent, translate, with_hint
from bgops.db.queries import query, shipped
from bgops.db.quoting import Sql, identifier
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, InvalidOption, Refused
from bgops.schema.version import OLDEST_PROGRAM, REVISION, installed_revision

# Objects must not land in one of the user's schemas, or be shadowed by something in one.
_SETTINGS = {
    "search_path": "pg_catalog",
    "standard_conforming_strings": "on",
    "statement_timeout": 0,
    "lock_timeout": 0,
}


@dataclass(frozen=True)
class Installed:
    earlier: str | None  # the revision that the database had
    warnings: Sequence[str] = ()

    @property
    def summary(self) -> str:
        if self.earlier is None:
            return "installed"
        return f"upgraded from {self.earlier} to {REVISION}" if self.earlier < REVISION else "up to date"


def statements(grants: Sequence[str] = (), *, since: str | None = None) -> str:
    """The SQL of a first install, or of an upgrade from the revision `since`. It belongs in one transaction."""
    known = [script.revision for script in _revisions(None)]
    if since is not None and since not in known:
        raise InvalidOption(f"--from cannot be {since!r}; the revisions are {', '.join(known)}")
    output = io.StringIO()
    context = MigrationContext.configure(
        dialect_name="postgresql",
        dialect_opts={"paramstyle": "named"},
        opts={"as_sql": True, "output_buffer": output},
    )
    with Operations.context(context):
        write_offline(grants, since=since)
    return output.getvalue().strip()


def install(connection: Connection, grants: Sequence[str] = ()) -> Installed:
    with (
        connection.transaction(_SETTINGS),
        BorrowedConnection(connection.driver).engine.connect() as bind,
        Operations.context(MigrationContext.configure(bind)),
    ):
        return run_online(connection, grants)


def run_online(session: Session, grants: Sequence[str]) -> Installed:
    """Brings the schema up to date in the current migration context. Installs that race take turns."""
    with _as_refusal():
        session.rows("schema.lock_install")
        earlier = installed_revision(session)
        is_changed = _upgrade(earlier)
        for role in grants:
            # A GRANT by anyone else does nothing, and says so only in a warning.
            if not (owner := session.one("schema.owner"))["is_me"]:
                raise Refused(f"only {owner['name']}, who owns the bgops schema, can grant its use")
            session.run(_grant(role))
        publications = session.rows("schema.publications") if is_changed else []
    warnings = [
        f"the publication {row['name']} includes the bgops tables, so its subscribers stop until they have the "
        "same tables; run bgops install on each subscriber too"
        for row in publications
    ]
    return Installed(earlier, warnings)


def write_offline(grants: Sequence[str], *, since: str | None = None) -> None:
    """Writes the SQL to the current migration context's script."""
    if since is not None:
        emit(query("schema.require_revision", revision=since))
    _upgrade(since)
    for role in grants:
        emit(_grant(role))


def emit(text: str) -> None:
    """Runs SQL in the Alembic migration that is under way, or writes it to its offline script."""
    op.execute(sa.DDL(text.replace("%", "%%")))  # type: ignore[no-untyped-call]


def _revisions(since: str | None) -> list[Script]:
    scripts = reversed(list(ScriptDirectory(str(shipped("migrations"))).walk_revisions()))
    return [script for script in scripts if since is None or script.revision > since]


def _upgrade(since: str | None) -> bool:
    """Returns whether there was anything to do."""
    if since is None:
        emit(query("schema.create"))
    scripts = _revisions(since)
    for script in scripts:
        script.module.upgrade()
    if scripts:
        emit(query("schema.stamp", revision=OLDEST_PROGRAM))
    return bool(scripts)


def _grant(role: str) -> str:
    if role.lower() == "public":
        raise Refused(
            "whoever can write to the schema can run SQL as the runner; grant to a role, not to PUBLIC"
        )
    return query("schema.grant", role=Sql(identifier(role)))


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (DatabaseError, sa.exc.DBAPIError) as raised:
        error = raised if isinstance(raised, DatabaseError) else translate(raised.orig or raised)
        if not is_permanent(error):
            raise error from None
        way_out = "; use a role that may create a schema here, or that owns it, or give its owner the output of --sql"
        raise Refused(
            f"cannot install: {with_hint(error)}{way_out if error.sqlstate == '42501' else ''}"
        ) from None
