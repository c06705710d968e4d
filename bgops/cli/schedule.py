"""`bgops schedule`."""

import logging
import signal
from typing import TYPE_CHECKING

import click

from bgops.cli import output, startup
from bgops.cli.arguments import Target, connect, connecting, duration, in_each, json_flag
from bgops.config import Database
from bgops.errors import Error
from bgops.text import one_line

if TYPE_CHECKING:
    from bgops.store.reports import Operation


@click.command()
@click.option(
    "--for", "seconds", metavar="TIME", callback=duration, help="Hand the work back after this long."
)
@click.option("--loop", is_flag=True, help="Stay up, and wait for work.")
@click.option("--dry-run", is_flag=True, help="Print what would be picked now, and start nothing.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="[text]")
@json_flag
@connecting
def schedule(
    target: Target, seconds: float, loop: bool, dry_run: bool, log_format: str, as_json: bool
) -> int:
    """Work what is due in every database, until nothing is or every slot is another runner's."""
    if dry_run:
        return _print_pick(target, as_json)
    from bgops.engine.runner import Runner
    from bgops.engine.scheduler import Goal

    runner = Runner(target.every(), Goal(loop=loop), target.imported())
    startup.settle()
    with output.logging_as("json" if as_json else log_format, logging.INFO):
        errors = runner.run(seconds)
    for error in errors.values():
        if not isinstance(error, Error):
            raise error
    if runner.signal == signal.SIGINT:
        return output.INTERRUPTED
    return max(map(output.exit_code, errors.values()), default=0)


def _print_pick(target: Target, as_json: bool) -> int:
    from bgops.store import slots
    from bgops.store.reports import report

    imported = target.imported()

    def pick(database: Database) -> list["Operation"]:
        handlers = imported.within(database).names
        with connect(database) as connection:
            survey = slots.survey(connection)
            free = int(database.stored.get("capacity", survey.capacity)) - survey.used_slots
            if survey.paused or free <= 0:
                output.remark(
                    f"{database.name}: {'paused by pause --all' if survey.paused else 'no slot is free'}"
                )
                return []
            return [
                report(connection, id_, database.name)
                for id_ in slots.pick(connection, survey.partitions, free, handlers)
            ]

    picks, code = in_each(target.every(), pick)
    picked = [operation for operations in picks.values() for operation in operations]
    if as_json:
        output.say_json(picked)
    elif not picked:
        output.say("nothing would be picked")
    else:
        rows = ([f"{o.database}:{o.id}", o.name or "", o.table, one_line(o.statement, 70)] for o in picked)
        output.say(output.table(["OP", "NAME", "TABLE", "WORK"], rows))
    return code


COMMANDS = [schedule]
