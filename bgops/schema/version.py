"""Whether a database has the one revision of the schema that this program can use."""

from bgops.db.session import Session
from bgops.errors import NoAccess, NotInstalled, OtherVersion

REVISION = "0003"


def installed_revision(session: Session) -> str | None:
    found = session.one("schema.installed")
    if found["server_version"] < 140000:
        raise NotInstalled("bgops needs PostgreSQL 14 or later; upgrade the server")
    if found["usable"] is None:
        return None
    if not found["usable"]:
        raise NoAccess(
            f"the role {found['role']} may not use the bgops schema; "
            f"have its owner run: bgops install --grant {found['role']}"
        )
    # The first revision has no view that says so.
    revision: str = session.value("schema.revision") if found["has_version_view"] else "0001"
    if revision > REVISION:
        raise OtherVersion(
            f"the bgops schema is at revision {revision}, and this program needs {REVISION}; upgrade bgops"
        )
    return revision


def has_rows(session: Session) -> bool:
    """False in a copy that was made with `pg_dump --schema-only`."""
    return bool(session.value("schema.has_rows"))


def require_schema(session: Session) -> None:
    revision = installed_revision(session)
    if revision is None or not has_rows(session):
        database = session.one("schema.installed")["database"]
        raise NotInstalled(f"bgops is not installed in the database {database}; run: bgops install")
    if revision < REVISION:
        raise OtherVersion(
            f"the bgops schema is at revision {revision}, and this program needs {REVISION}; run: bgops install"
        )
