"""`bgops verify`."""

import click

from bgops.cli import output
from bgops.cli.arguments import Target, connecting, json_flag, operation_argument
from bgops.text import plural


@click.command()
@operation_argument
@click.option("--where", metavar="SQL", help="What a wrong row looks like. [the statement's filter]")
@json_flag
@connecting
def verify(target: Target, reference: str, where: str | None, as_json: bool) -> int:
    """Count the rows that still match an operation's filter. Exits 0 only if none do."""
    from bgops.engine import verify as verifier

    with target.operation(reference) as (connection, database, operation):
        verdict = verifier.verify(connection, operation, where)
    if as_json:
        counts = {"rows_examined": verdict.examined, "rows_matching": verdict.matching}
        output.say_json({"id": operation, "database": database.name, **counts})
    else:
        found = plural(verdict.matching, "row") if verdict.matching else "no rows"
        output.say(f"operation {operation}: {found} still matching, of {verdict.examined:,} examined")
    return output.NOT_DONE if verdict.matching else 0


COMMANDS = [verify]
