"""`bgops install`."""

import click

from bgops.cli.arguments import Target, connect, connecting
from bgops.cli.output import complain, exit_code, say
from bgops.errors import Error


@click.command()
@click.option("--sql", "only_print", is_flag=True, help="Print the SQL of a first install, and run nothing.")
@click.option("--grant", "grants", metavar="ROLE", multiple=True, help="Let this role enqueue and run too.")
@connecting
def install(target: Target, only_print: bool, grants: tuple[str, ...]) -> int:
    """Create or upgrade the bgops schema in every configured database."""
    from bgops.store import control
    from bgops.store import install as installer

    if only_print:
        say(f"BEGIN;\n\n{installer.statements(grants)}\n\nCOMMIT;")
        return 0
    code = 0
    # One after the other, as Alembic keeps the migration that it is running in a global.
    for database in target.every():
        try:
            with connect(database, installed=False) as connection:
                changed = installer.install(connection, grants)
                with connection.transaction():
                    control.configure(connection, database.stored)
        except Error as error:
            complain(f"{database.name}: {error}")
            code = max(code, exit_code(error))
        else:
            granted = f", granted to {', '.join(grants)}" if grants else ""
            say(f"{database.name}: {'installed' if changed else 'up to date'}{granted}")
    return code


COMMANDS = [install]
