"""Creates and upgrades the schema by running bgops's Alembic revisions.

They run under whatever migration context is current. That lets a user's own migration include them, as Alembic
cannot run one migration inside another.
"""

import io
import re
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
from bgops.db.quoting import Sql, identifier, literal
from bgops.db.session import Connection, Session
from bgops.errors import DatabaseError, InvalidOption, Refused
from bgops.schema.version import REVISION, has_rows, installed_revision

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
        if since is not None:
            emit(query("schema.require_revision", revision=since))
        _apply(_revisions(since))
        for role in grants:
            emit(_grant(role))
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
        if is_empty := earlier is not None and not has_rows(session):
            _restore_rows(session, str(earlier))
        _apply(missing := _revisions(earlier))
        for role in grants:
            # A GRANT by anyone else does nothing, and says so only in a warning.
            if not (owner := session.one("schema.owner"))["is_me"]:
                raise Refused(f"only {owner['name']}, who owns the bgops schema, can grant its use")
            session.run(_grant(role))
        publications = session.rows("schema.publications") if missing else []
    warnings = [
        f"the publication {row['name']} includes the bgops tables, so its subscribers stop until they have the "
        "same tables; run bgops install on each subscriber that has not had it"
        for row in publications
    ]
    return Installed(None if is_empty else earlier, warnings)


def write_offline(grants: Sequence[str]) -> None:
    """Writes SQL to the current migration context's script. Each revision runs only where it is missing."""
    impl = op.get_context().impl
    script_buffer = impl.output_buffer
    emit(query("schema.lift_statement_timeout"))
    for script in _revisions(None):
        impl.output_buffer = part = io.StringIO()
        try:
            _apply([script])
        finally:
            impl.output_buffer = script_buffer
        emit(f"DO {literal(query('schema.apply_if_missing', revision=script.revision, sql=part.getvalue()))}")
    emit(query("schema.restore_statement_timeout"))
    for role in grants:
        emit(_grant(role))


def emit(text: str) -> None:
    """Runs SQL in the Alembic migration that is under way, or writes it to its offline script."""
    op.execute(sa.DDL(text.replace("%", "%%")))  # type: ignore[no-untyped-call]


def _revisions(since: str | None) -> list[Script]:
    scripts = reversed(list(ScriptDirectory(str(shipped("migrations"))).walk_revisions()))
    return [script for script in scripts if since is None or script.revision > since]


def _apply(scripts: Sequence[Script]) -> None:
    for script in scripts:
        if script.down_revision is None:
            emit(query("schema.create"))
        script.module.upgrade()
    if scripts:
        emit(query("schema.stamp", revision=scripts[-1].revision))


def _restore_rows(session: Session, revision: str) -> None:
    """A copy that was made with `pg_dump --schema-only` lacks the rows that the first revision inserts."""
    first = (shipped("migrations") / "versions" / "0001_tables.sql").read_text(encoding="utf-8")
    for insert in re.findall(r"(?ms)^(INSERT INTO .*?);$", first):
        session.run(f"{insert} ON CONFLICT DO NOTHING")
    session.rows("schema.restore_partitions")
    session.rows("schema.restore_stamp", revision=revision)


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
