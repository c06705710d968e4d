"""Whether a database has the schema that this program needs."""

from bgops.db.session import Session
from bgops.errors import NotInstalled

REVISION = "0001"


def installed_revision(session: Session) -> str | None:
    found = session.one("control.installed")
    if found["server_version"] < 140000:
        raise NotInstalled("bgops needs PostgreSQL 14 or later; upgrade the server")
    if found["usable"] is None:
        return None
    if not found["usable"]:
        raise NotInstalled(
            f"the role {found['role']} may not use the bgops schema; "
            f"have its owner run: bgops install --grant {found['role']}"
        )
    revision: str | None = session.value("control.revision")
    if revision is not None and revision > REVISION:
        raise NotInstalled(
            f"the bgops schema is at revision {revision}, newer than this program's {REVISION}; upgrade bgops"
        )
    return revision


def require(session: Session) -> None:
    revision = installed_revision(session)
    if revision is None:
        database = session.one("control.installed")["database"]
        raise NotInstalled(f"bgops is not installed in the database {database}; run: bgops install")
    if revision != REVISION:
        raise NotInstalled(f"the bgops schema is at revision {revision}, not {REVISION}; run: bgops install")
