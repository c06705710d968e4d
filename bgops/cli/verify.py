"""`bgops verify`."""

import logging
from typing import Any

import click

from bgops import options
from bgops.cli import output
from bgops.cli.arguments import Target, connecting, declared, json_flag, operation_argument
from bgops.options import with_batch_time
from bgops.text import plural


@click.command()
@operation_argument
@click.option("--where", metavar="SQL", help="A condition that wrong rows match. [the statement's filter]")
@declared(with_batch_time("200ms", ("batch_size", "batch_time", "sleep", "hold_while")))
@json_flag
@connecting
def verify(target: Target, reference: str, where: str | None, as_json: bool, **given: Any) -> int:
    """Count the rows that still match an operation's filter. Exits 0 only if none do."""
    from bgops.verify import steps as verifier

    pacing = options.pacing_texts(given)
    with (
        target.operation(reference) as (connection, database, operation),
        output.logging_as("bare", logging.WARNING),
    ):
        verdict = verifier.verify(connection, database, operation, where, pacing=pacing)
    output.warn(verdict.warnings)
    if as_json:
        counts = {"rows_examined": verdict.examined, "rows_matching": verdict.matching}
        output.say_json({"id": operation, "database": database.name, **counts})
    else:
        found = plural(verdict.matching, "row") if verdict.matching else "no rows"
        output.say(f"operation {operation}: {found} still matching, of {verdict.examined:,} examined")
    return output.NOT_DONE if verdict.matching else 0


COMMANDS = [verify]
