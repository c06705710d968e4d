"""Creates and upgrades the schema, with Alembic. Its version table is inside the schema."""

import io
from collections.abc import Sequence

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from bgops.db.failures import describe, is_mistake, translate
from bgops.db.queries import query, shipped
from bgops.db.quoting import Sql, identifier, set_local
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, Refused
from bgops.store import schema

# Objects must not land in, or be shadowed from, a schema of the user's.
_SETTINGS = {"search_path": "pg_catalog", "standard_conforming_strings": "on", "statement_timeout": 0}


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
    engine = sa.create_engine(
        "postgresql+psycopg://", creator=lambda: connection.driver, poolclass=sa.StaticPool
    )
    try:
        with engine.connect().execution_options(isolation_level="READ COMMITTED") as bind, bind.begin():
            return upgrade(connection, bind, grants)
    finally:
        connection.driver.autocommit = True


def upgrade(session: Session, bind: sa.Connection, grants: Sequence[str] = ()) -> bool:
    """`session` and `bind` are the same connection, inside a transaction."""
    try:
        session.run(set_local(_SETTINGS))
        session.rows("control.lock_install")
        outdated = schema.installed_revision(session) != schema.REVISION
        if outdated:
            session.rows("control.create_schema")
            config = _config()
            config.attributes["connection"] = bind
            try:
                command.upgrade(config, "head")
            except sa.exc.DBAPIError as error:
                raise translate(error.orig or error) from None
        for role in grants:
            # A GRANT by anyone else does nothing, and says so only in a warning.
            if not (owner := session.one("control.owner"))["is_me"]:
                raise Refused(f"only {owner['name']}, who owns the bgops schema, can grant its use")
            session.run(_grant(role))
    except DatabaseError as error:
        if not is_mistake(error):
            raise
        way_out = "; use a role that may create a schema here, or hand its owner the output of --sql"
        raise Refused(
            f"cannot install: {describe(error)}{way_out if error.sqlstate == '42501' else ''}"
        ) from None
    return outdated
