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
    "--for",
    "seconds",
    metavar="TIME",
    callback=duration,
    help="Exit after this long. Unfinished work stays queued.",
)
@click.option("--loop", is_flag=True, help="Keep running, and wait for new work.")
@click.option("--dry-run", is_flag=True, help="Print the operations that would start now, and exit.")
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", help="How to write the log. [text]"
)
@json_flag
@connecting
def schedule(
    target: Target, seconds: float, loop: bool, dry_run: bool, log_format: str, as_json: bool
) -> int:
    """Run queued operations in every database, then exit."""
    if dry_run:
        return _print_pick(target, as_json)
    from bgops.runner.modes import CronPass, Loop
    from bgops.runner.process import Runner

    mode, databases, imported = Loop if loop else CronPass, target.every(), target.imported()
    runner = Runner([mode(database, imported) for database in databases])
    startup.resume_gc()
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
        code = imported.within(database).code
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
                for id_ in slots.pick(connection, survey.partitions, free, code)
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
