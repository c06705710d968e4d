"""`bgops install` and `uninstall`."""

from typing import TYPE_CHECKING

import click

from bgops.cli.arguments import Target, connect, connecting
from bgops.cli.output import complain, exit_code, say, warn
from bgops.errors import Error

if TYPE_CHECKING:
    from psycopg.errors import Diagnostic


@click.command()
@click.option("--sql", "only_print", is_flag=True, help="Print the SQL instead of running it.")
@click.option(
    "--from",
    "since",
    metavar="REVISION",
    help="With --sql, print an upgrade from this revision, such as 0001.",
)
@click.option(
    "--grant", "grants", metavar="ROLE", multiple=True, help="Let this role queue and run work too."
)
@connecting
def install(target: Target, only_print: bool, since: str | None, grants: tuple[str, ...]) -> int:
    """Create or upgrade the bgops schema in every configured database."""
    from bgops.schema import install as installer
    from bgops.store import control

    if only_print:
        say(f"BEGIN;\n\n{installer.statements(grants, since=since)}\n\nCOMMIT;")
        return 0
    if since is not None:
        raise click.UsageError("--from is only for --sql. Without --sql, bgops reads the revision itself.")
    code = 0
    # One database at a time, because Alembic keeps the current migration in a global.
    for database in target.every():
        try:
            with connect(database, installed=False) as connection:
                connection.driver.add_notice_handler(_show_warning)
                installed = installer.install(connection, grants)
                with connection.transaction():
                    control.configure(connection, database.stored)
        except Error as error:
            complain(f"{database.name}: {error}")
            code = max(code, exit_code(error))
        else:
            warn(f"{database.name}: {warning}" for warning in installed.warnings)
            granted = f", granted to {', '.join(grants)}" if grants else ""
            say(f"{database.name}: {installed.summary}{granted}")
    return code


@click.command()
@click.option("--force", is_flag=True, help="Drop it even though an operation is unfinished.")
@connecting
def uninstall(target: Target, force: bool) -> None:
    """Drop the bgops schema from one database, with its history and its saved rows."""
    from bgops.schema.uninstall import drop_schema
    from bgops.store import leftovers

    database = target.single()
    with connect(database, installed=False) as connection:
        was_installed = drop_schema(connection, force=force, clean_up=leftovers.remove_all)
    say(f"{database.name}: {'uninstalled' if was_installed else 'not installed'}")


def _show_warning(notice: "Diagnostic") -> None:
    if notice.severity_nonlocalized == "WARNING":
        warn([notice.message_primary or ""])


COMMANDS = [install, uninstall]
