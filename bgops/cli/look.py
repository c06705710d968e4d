"""`bgops list` and `wait`."""

import sys
import time
from typing import TYPE_CHECKING

import click

from bgops.cli import output
from bgops.cli.arguments import (
    Target,
    connect,
    connecting,
    connecting_to_several,
    duration,
    in_each,
    json_flag,
    operation_argument,
)
from bgops.config import Database
from bgops.errors import DatabaseError
from bgops.statuses import Status
from bgops.text import one_line, with_database

if TYPE_CHECKING:
    from bgops.db.session import Row
    from bgops.store.reports import Operation

_LATEST_ENDED = 20
# In the order in which --help lists them.
_STATUSES = ("queued", "active", "held", "paused", "failed", "finished", "cancelled")


@click.command("list")
@click.option(
    "--all", "everything", is_flag=True, help=f"Show all that have ended, not only the last {_LATEST_ENDED}."
)
@click.option(
    "--status",
    "statuses",
    type=click.Choice(_STATUSES, case_sensitive=False),
    metavar="STATUS",
    multiple=True,
    help=f"Show only those with this status: {', '.join(_STATUSES)}. Repeatable.",
)
@click.option(
    "--search",
    metavar="TEXT",
    help="Show only those with this id, or this text in their name, tables or statement.",
)
@click.option("--watch", is_flag=True, help="Keep the list up to date until Ctrl-C.")
@json_flag
@connecting
def list_command(
    target: Target,
    everything: bool,
    statuses: tuple[str, ...],
    search: str | None,
    watch: bool,
    as_json: bool,
) -> int:
    """List operations, with their progress and what they wait for."""
    from bgops.api.status import refused_entries
    from bgops.store import control, reports

    wanted = [Status[status.upper()] for status in statuses]

    def read(database: Database) -> tuple[list["Operation"], str | None, list["Row"]]:
        with connect(database) as connection:
            ended = None if everything or as_json else _LATEST_ENDED
            listed = reports.reports(connection, database.name, ended=ended, statuses=wanted, search=search)
            refused = (
                []
                if search or (statuses and Status.FAILED not in wanted)
                else refused_entries(connection, database)
            )
            return listed, control.paused_by(connection), refused

    databases = target.every()
    while True:
        try:
            found, code = in_each(databases, read)
        except DatabaseError as error:
            if not watch:
                raise
            output.complain(str(error))
            found, code = {}, output.NOT_DONE
        if watch and not code and sys.stdout.isatty():
            click.clear()
        operations = [operation for listed, *_ in found.values() for operation in listed]
        if as_json:
            output.say_json(operations)
        elif found and not operations:
            output.say("no operations match" if statuses or search else "no operations")
        elif found:
            output.say(_listing(operations, qualified=len(databases) > 1))
        for name, (_, paused_by, refused) in found.items():
            for entry in refused:
                tell = output.remark if as_json else output.say
                tell(output.refused_entry(entry, name))
            if paused_by:
                output.remark(
                    f"all of {name} was paused by {paused_by}; to continue, run: bgops resume --all --database {name}"
                )
        if not watch:
            return code
        time.sleep(1)


def _listing(operations: list["Operation"], *, qualified: bool) -> str:
    def why(operation: "Operation") -> str:
        text = (operation.error if operation.status == "failed" else operation.waiting_for) or ""
        return with_database(text, operation.database) if qualified else text

    rows = (
        [
            f"{o.database}:{o.id}" if qualified else str(o.id),
            one_line(o.name or "", 30),
            one_line(o.table or "", 30) + (f" ({len(o.steps):,} steps)" if len(o.steps) > 1 else ""),
            o.status,
            output.percent(o),
            f"{o.rows_written:,}",
            output.time_left(o),
            one_line(why(o), 100),
        ]
        for o in operations
    )
    heading = ["OP", "NAME", "TABLE", "STATUS", "DONE", "CHANGED", "LEFT", "WHY"]
    return output.table(heading, rows, right=(4, 5))


@click.command()
@operation_argument
@click.option("--for", "seconds", metavar="TIME", callback=duration, help="Give up after this long.")
@json_flag
@connecting_to_several
def wait(target: Target, reference: str, seconds: float, as_json: bool) -> int:
    """Wait until an operation ends, fails or is paused. Exits 0 only if it finished."""
    from bgops.api import control
    from bgops.cli.progress import conclude, watching

    operations, ends_at = target.operations(reference), time.monotonic() + seconds
    with watching(operations) as watches:
        for (database, operation), watch in zip(operations, watches, strict=True):
            control.wait(database, operation, ends_at - time.monotonic(), watch)
    return conclude(operations, as_json=as_json, several=bool(target.several))


COMMANDS = [list_command, wait]
