"""Creates and upgrades the schema, with Alembic. Its version table is inside the schema."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa
from alembic import command, op
from alembic.config import Config
from alembic.script import ScriptDirectory

from bgops.db.alchemy import Loan
from bgops.db.failures import is_mistake, translate, with_hint
from bgops.db.queries import query, shipped
from bgops.db.quoting import Sql, identifier
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, Refused
from bgops.store import schema

# Objects must not land in, or be shadowed from, a schema of the user's.
_SETTINGS = {
    "search_path": "pg_catalog",
    "standard_conforming_strings": "on",
    "statement_timeout": 0,
    "lock_timeout": 0,
}


def _config(output: io.StringIO | None = None) -> Config:
    config = Config(output_buffer=output)
    config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
    return config


def _grant(role: str) -> str:
    if role.lower() == "public":
        raise Refused(
            "whoever can write to the schema can run SQL as the runner; grant to a role, not to PUBLIC"
        )
    return query("control.grant", role=Sql(identifier(role)))


def statements(grants: Sequence[str] = ()) -> str:
    """The SQL that installs bgops where it is not installed. It belongs in one transaction."""
    output = io.StringIO()
    command.upgrade(_config(output), "head", sql=True)
    return "\n\n".join(
        [f"{query('control.create_schema')};", output.getvalue().strip(), *(f"{_grant(r)};" for r in grants)]
    )


def install(connection: Connection, grants: Sequence[str] = ()) -> bool:
    """Returns whether the schema had to be changed. Installs that race take turns."""
    with _refusing(), connection.transaction(_SETTINGS):
        connection.rows("control.lock_install")
        outdated = schema.installed_revision(connection) != schema.REVISION
        if outdated:
            connection.rows("control.create_schema")
            with Loan(connection.driver).engine.connect() as bind:
                config = _config()
                config.attributes["connection"] = bind
                command.upgrade(config, "head")
        _grant_all(connection, grants)
    return outdated


def upgrade_within_revision(session: Session | None, grants: Sequence[str]) -> None:
    """With no session, offline, it writes a first install.

    Alembic cannot run one migration inside another, so the revisions are called under the user's own.
    """
    with _refusing():
        current = None
        if session:
            session.rows("control.lock_install")
            current = schema.installed_revision(session)
        if current != schema.REVISION:
            emit(query("control.create_schema"))
            for script in reversed(
                list(ScriptDirectory.from_config(_config()).iterate_revisions("head", current))
            ):
                script.module.upgrade()
            emit(query("control.stamp", revision=schema.REVISION))
        if session:
            _grant_all(session, grants)
        else:
            for role in grants:
                emit(_grant(role))


def emit(text: str) -> None:
    """Runs SQL in the Alembic migration that is under way, or writes it to its offline script."""
    op.execute(sa.DDL(text.replace("%", "%%")))  # type: ignore[no-untyped-call]


def _grant_all(session: Session, roles: Sequence[str]) -> None:
    for role in roles:
        # A GRANT by anyone else does nothing, and says so only in a warning.
        if not (owner := session.one("control.owner"))["is_me"]:
            raise Refused(f"only {owner['name']}, who owns the bgops schema, can grant its use")
        session.run(_grant(role))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (DatabaseError, sa.exc.DBAPIError) as raised:
        error = raised if isinstance(raised, DatabaseError) else translate(raised.orig or raised)
        if not is_mistake(error):
            raise error from None
        way_out = "; use a role that may create a schema here, or hand its owner the output of --sql"
        raise Refused(
            f"cannot install: {with_hint(error)}{way_out if error.sqlstate == '42501' else ''}"
        ) from None
