"""`bgops pause`, `resume`, `cancel`, `retry` and `tune`."""

from typing import Any

import click

from bgops import options
from bgops.cli import output
from bgops.cli.arguments import (
    Target,
    connect,
    connecting,
    connecting_to_several,
    in_each,
    json_flag,
    operation_argument,
    pacing_options,
)
from bgops.cli.help import GroupedCommand
from bgops.config import Database
from bgops.errors import Error


def _steer(target: Target, reference: str, command: str, as_json: bool) -> int:
    from bgops.api import control
    from bgops.store.reports import report

    target.require_name(reference)
    results, code = [], 0
    for one in target.each():
        try:
            with one.operation(reference) as (connection, database, operation):
                report(connection, operation, database.name)
                control.steer(connection, operation, command)
                results.append(report(connection, operation, database.name))
        except Error as error:
            # A database that is down, or where it has ended, must not keep it from being stopped in the others.
            if not target.several:
                raise
            output.complain(f"{one.name}: {error}")
            code = max(code, output.exit_code(error))
    if as_json:
        output.say_json(results if target.several else results[0])
    for result in () if as_json else results:
        output.say(
            f"{output.title(result, qualified=bool(target.several))} is {result.status}: {output.counts(result)}"
        )
    return code


def _steer_one_or_all(
    target: Target, reference: str | None, everything: bool, command: str, as_json: bool
) -> int:
    from bgops.api import control

    if (reference is None) != everything:
        raise click.UsageError("Give either an operation or --all.")
    if reference is not None:
        return _steer(target, reference, command, as_json)

    def switch(database: Database) -> None:
        with connect(database) as connection:
            control.switch(connection, paused=command == "pause")

    switched, code = in_each([database for each in target.each() for database in each.every()], switch)
    if as_json:
        output.say_json([{"database": name, "paused": command == "pause"} for name in switched])
    else:
        for name in switched:
            output.say(f"{name}: all work is {command}d")
    return code


@click.command()
@click.argument("reference", metavar="[OP]", required=False)
@click.option(
    "--all", "everything", is_flag=True, help="Stop all work in the database, future work included."
)
@json_flag
@connecting_to_several
def pause(target: Target, reference: str | None, everything: bool, as_json: bool) -> int:
    """Stop an operation after its current batch, until it is resumed."""
    return _steer_one_or_all(target, reference, everything, "pause", as_json)


@click.command()
@click.argument("reference", metavar="[OP]", required=False)
@click.option("--all", "everything", is_flag=True, help="Undo pause --all. Paused operations stay paused.")
@json_flag
@connecting_to_several
def resume(target: Target, reference: str | None, everything: bool, as_json: bool) -> int:
    """Continue a paused operation."""
    return _steer_one_or_all(target, reference, everything, "resume", as_json)


@click.command()
@operation_argument
@json_flag
@connecting_to_several
def cancel(target: Target, reference: str, as_json: bool) -> int:
    """End an operation permanently. Its changes so far stay, and operations waiting for it are paused."""
    return _steer(target, reference, "cancel", as_json)


@click.command()
@operation_argument
@json_flag
@connecting_to_several
def retry(target: Target, reference: str, as_json: bool) -> int:
    """Queue the rest of a failed operation again."""
    return _steer(target, reference, "retry", as_json)


@click.command(cls=GroupedCommand)
@operation_argument
@pacing_options
@json_flag
@connecting
def tune(target: Target, reference: str, as_json: bool, **given: Any) -> None:
    """Change the pacing of an unfinished operation. Give a limit as "off" to remove it."""
    from bgops.api import control
    from bgops.planning import tuning
    from bgops.store.reports import report

    if not (texts := options.pacing_texts(given)):
        raise click.UsageError("Give at least one pacing option, such as --rate 1000.")
    with target.operation(reference) as (connection, database, operation):
        with connection.transaction(control.COMMAND_SETTINGS):
            warnings = tuning.tune(connection, operation, texts, database)
        result = report(connection, operation, database.name)
    output.warn(warnings)
    if as_json:
        output.say_json(result)
    else:
        output.say(
            f"{output.title(result)}: " + ", ".join(f"{n} = {text}" for n, text in result.options.items())
        )


COMMANDS = [pause, resume, cancel, retry, tune]
