"""Drops the bgops schema, and nothing outside it."""

from collections.abc import Callable

from bgops.db.session import Connection
from bgops.errors import Conflict, Refused
from bgops.schema.version import installed_revision

# While it waits for a lock, every enqueue waits behind it.
_SETTINGS = {"search_path": "pg_catalog", "lock_timeout": "8s", "statement_timeout": 0}


def drop_schema(connection: Connection, *, force: bool, clean_up: Callable[[Connection], None]) -> bool:
    """Returns False if bgops was not installed. `clean_up` is called just before the drop."""
    with connection.transaction(_SETTINGS):
        connection.rows("schema.lock_install")
        if installed_revision(connection) is None:
            return False
        if not (owner := connection.one("schema.owner"))["is_me"]:
            raise Refused(
                f"only {owner['name']}, who owns the bgops schema, can drop it; connect as that role"
            )
        if (unfinished := connection.row("schema.lock_unfinished")) and not force:
            raise Conflict(
                f"operation {unfinished['id']} is {unfinished['status']}; let it finish or cancel it, or give "
                "--force to leave its work partly done"
            )
        if dependent := connection.value("schema.dependents"):
            raise Conflict(
                f"{dependent} depends on the bgops schema and would be lost; drop or change it first"
            )
        clean_up(connection)
        connection.rows("schema.drop")
    return True
