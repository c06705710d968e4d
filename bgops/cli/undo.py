"""`bgops undo` and `changes`."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from bgops import options
from bgops.cli import output
from bgops.cli.arguments import Target, connecting, declared, json_flag, operation_argument, pacing_options
from bgops.cli.help import GroupedCommand
from bgops.cli.queue import queue_in_each, work_here
from bgops.config import Database

if TYPE_CHECKING:
    from bgops.db.session import Connection
    from bgops.dry_run.findings import RowChange
    from bgops.planning.queueing import Queued

_LINES_AT_ONCE = 200


@click.command(cls=GroupedCommand)
@operation_argument
@click.option("--force", is_flag=True, help="Also overwrite values that have been edited since.")
@click.option("--discard", is_flag=True, help="Undo nothing, and delete the saved rows.")
@declared({name: options.WHAT[name] for name in ("allow", "unordered")})
@pacing_options
@json_flag
@connecting
def undo(target: Target, reference: str, force: bool, discard: bool, as_json: bool, **given: Any) -> int:
    """Put back what an operation with --keep-undo has changed.

    A row that has changed since is a conflict, and is left alone. The same command continues an undo, or tries its
    conflicts again.
    """
    from bgops.api import control
    from bgops.api import undo as undoing
    from bgops.store.reports import report

    chosen = options.Options.read(given)
    if discard and (force or chosen.pacing):
        raise click.UsageError("--discard undoes nothing, so it takes no --force and no pacing option.")
    with target.operation(reference) as (connection, database, operation):
        if discard:
            undoing.discard(connection, operation)
            result = report(connection, operation, database.name)
            output.say_json(result) if as_json else output.say(
                f"{output.title(result)} has no saved rows any more"
            )
            return 0

    def begin(connection: "Connection", database: Database) -> "Queued":
        queued = undoing.begin(connection, operation, chosen, database, force=force)
        control.resume_for_run(connection, queued.id)
        return queued

    (queued,) = queue_in_each(target, [database], begin)
    if not queued.is_new:
        output.remark(
            f"its undo is already operation {queued.id}, so the rows that were put back are not touched again"
        )
    return work_here(
        target, [(database, queued.id)], target.imported(), as_json=as_json, pause_on_interrupt=True
    )


@click.command()
@operation_argument
@click.option(
    "--format",
    "style",
    type=click.Choice(["jsonl", "csv"]),
    default="jsonl",
    help="JSON Lines is exact. CSV has a line for each value, and is for reading. [jsonl]",
)
@click.option("--table", metavar="TABLE", help="Only this table's rows.")
@connecting
def changes(target: Target, reference: str, style: str, table: str | None) -> None:
    """Print the rows that an operation with --keep-undo has changed, before and after."""
    from bgops.api import undo as undoing

    with target.operation(reference) as (connection, _, operation):
        found = undoing.changes(connection, operation, table)
        lines = (json.dumps(vars(change)) for change in found) if style == "jsonl" else _csv_lines(found)
        while some := list(islice(lines, _LINES_AT_ONCE)):
            output.say("\n".join(some))


def _csv_lines(found: Iterable["RowChange"]) -> Iterator[str]:
    from bgops.db.keys import format_key

    yield "table,key,change,column,before,after"
    for change in found:
        kind = "inserted" if change.before is None else "deleted" if change.after is None else "updated"
        key = format_key([str(part) for part in change.key]) if change.key else ""
        for column in change.before or change.after or ():
            values = ((side or {}).get(column) for side in (change.before, change.after))
            line = io.StringIO()
            csv.writer(line).writerow(map(_inert, [change.table, key, kind, column, *values]))
            yield line.getvalue().removesuffix("\r\n")


def _inert(cell: str | None) -> str | None:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = cell and re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


COMMANDS = [undo, changes]
