"""Checks a database itself: that it takes writes, its bgops schema, its replica and its health."""

import re

from bgops.check.findings import Report
from bgops.config import Database, expand
from bgops.db.queries import query
from bgops.db.session import Connection
from bgops.errors import Refused
from bgops.pacing import health, pacer
from bgops.pacing.protocol import Review
from bgops.schema.version import require_schema
from bgops.store import notifications
from bgops.text import plural, some


def check_primary(report: Report, connection: Connection) -> None:
    with report.about("primary") as warnings:
        server = connection.one("check.server")
        if expiry := server["password_expires"]:
            warnings.append(
                f"the role's password expires on {expiry}; renew it, or runners will not be able to connect"
            )
        if server["is_standby"]:
            raise Refused("the server is a standby, so it is read-only; point the URL at the primary")
        if server["is_read_only"]:
            raise Refused(
                "the connection is read-only; turn default_transaction_read_only off for the role "
                f"{server['role']} in the database {server['database']}"
            )


def check_schema(report: Report, connection: Connection) -> bool:
    """Returns whether the schema can be read."""
    is_installed = False
    with report.about("schema"), connection.transaction(read_only=True):
        require_schema(connection)
        is_installed = True

    if is_installed:
        _check_grants(report, connection)
        _check_publications(report, connection)
    return is_installed


def _check_grants(report: Report, connection: Connection) -> None:
    # The only tables that `install --grant` names one by one are those that a runner writes.
    written = re.findall(r"bgops\.(\w+)", query("schema.grant", role=""))
    with report.about("grants"), connection.transaction(read_only=True):
        if missing := [row["missing"] for row in connection.rows("check.missing_grants", written=written)]:
            role = connection.one("check.server")["role"]
            raise Refused(
                f"the role {role} lacks {some(missing)}; "
                f"have the schema's owner run: bgops install --grant {role}"
            )


def _check_publications(report: Report, connection: Connection) -> None:
    with report.about("publications") as warnings, connection.transaction(read_only=True):
        try:
            warnings += [
                f"the publication {row['name']} includes the bgops tables, so bgops opens no new partitions, and "
                "each subscriber needs bgops install at every upgrade; to avoid that, publish only your own tables"
                for row in health.rows(connection, "schema.publications")
            ]
        except health.Unreadable as cause:
            warnings.append(f"publications cannot be read ({cause}); see that none includes the bgops tables")


def check_notifications(report: Report, connection: Connection) -> None:
    """It sends nothing, so it goes by what runners have met."""
    with report.about("notifications"), connection.transaction(read_only=True):
        if undelivered := notifications.undelivered(connection):
            count, problems = plural(sum(undelivered.values()), "notification"), ", and ".join(undelivered)
            raise Refused(f"{count} could not be sent, as {problems}; check notify.url and its receiver")


def check_replica(report: Report, database: Database) -> None:
    if database.replica_url:
        with report.about("replica_url"):
            Connection(expand(database.replica_url, f"databases.{database.name}.replica_url")).close()


def check_health(report: Report, connection: Connection, database: Database) -> None:
    with report.about("health") as warnings, connection.transaction(read_only=True):
        warnings.extend(
            pacer.review(Review(connection, pacer.effective({}, database.defaults, {}), database))
        )
