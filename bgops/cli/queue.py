"""`bgops run`, `enqueue`, `reconcile` and `finalize`."""

import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from bgops.cli import arguments, output, startup
from bgops.cli.arguments import Target, connect, connecting, connecting_to_several, json_flag
from bgops.cli.dry_run import dry_run
from bgops.cli.help import GroupedCommand, GroupedOption
from bgops.cli.locks import retry_while_locked
from bgops.cli.work import read_work, work_options
from bgops.config import Database
from bgops.options import SAFETY, Options, with_batch_time

if TYPE_CHECKING:
    from bgops.db.session import Connection
    from bgops.planning.imported import Imported
    from bgops.planning.queueing import Queued


_RUN_EXAMPLES = """\b
Examples:
  Fill a new column:
    bgops run "UPDATE orders SET cents = total * 100 WHERE cents IS NULL"
  Change about 1,000 rows, then pause so that you can check them:
    bgops run -f backfill.sql --name backfill --canary 1000
  Delete a tenant with all that belongs to it:
    bgops run "DELETE FROM tenants WHERE id = 7" --cascade
  Delete slowly, and only at night:
    bgops run "DELETE FROM events WHERE created_at < '2020-01-01'" --rate 5000 --window "22:00-06:00 UTC"
"""


def queue_in_each(
    target: Target, databases: Sequence[Database], enqueue: Callable[["Connection", Database], "Queued"]
) -> list["Queued"]:
    """No transaction commits until the work has passed its checks in every database."""
    targets = target.each()

    def from_place(place: int) -> list["Queued"]:
        if place == len(databases):
            return []
        with ExitStack() as stack:
            with target.naming(targets[place]):
                connection = stack.enter_context(connect(databases[place]))

            def this_and_later() -> list["Queued"]:
                with target.naming(targets[place]):
                    queued = enqueue(connection, databases[place])
                return [queued, *from_place(place + 1)]

            return retry_while_locked(connection, this_and_later)

    found = from_place(0)
    warnings = list(dict.fromkeys(warning for queued in found for warning in queued.warnings))
    output.warn(output.first_warnings(warnings, "bgops plan --explain"))
    return found


def queue(
    target: Target,
    databases: Sequence[Database],
    enqueue: Callable[["Connection", Database], "Queued"],
    *,
    as_json: bool,
) -> None:
    from bgops.store.reports import report

    reports = []
    for database, queued in zip(databases, queue_in_each(target, databases, enqueue), strict=True):
        if as_json or not queued.is_new:
            with connect(database) as connection:
                reports.append(report(connection, queued.id, database.name))
        if not queued.is_new:
            title = output.title(reports[-1], qualified=bool(target.several))
            output.remark(f"this work is already {title}, which is {reports[-1].status}")
        if not as_json:
            output.say(f"{database.name}:{queued.id}" if target.several else str(queued.id))
    if as_json:
        output.say_json(reports if target.several else reports[0])


@click.command("enqueue", cls=GroupedCommand)
@work_options
@json_flag
@connecting_to_several
def enqueue_command(target: Target, as_json: bool, **given: Any) -> None:
    """Queue a statement for bgops schedule to run, and print its id."""
    from bgops.planning.queueing import enqueue

    request, options, databases = read_work(target, given)
    queue(
        target,
        databases,
        lambda connection, database: enqueue(connection, request, options, database),
        as_json=as_json,
    )


@click.command(cls=GroupedCommand)
@click.argument("name")
@arguments.declared(with_batch_time("250ms"))
@json_flag
@connecting
def reconcile(target: Target, name: str, as_json: bool, **given: Any) -> None:
    """Queue a sweep that checks a reconciler's whole table, and print its id."""
    from bgops.planning import sweeps

    reconciler, options = target.imported().reconciler(name), Options.read(given)
    default = next(database.name for database in target.config.databases if database.is_default)
    database = target.single(reconciler.database or target.name or default)
    queue(
        target,
        [database],
        lambda connection, database: sweeps.enqueue(connection, reconciler, options, database),
        as_json=as_json,
    )


@click.command(cls=GroupedCommand, epilog=_RUN_EXAMPLES)
@work_options
@click.option(
    "--dry-run",
    "is_dry_run",
    is_flag=True,
    cls=GroupedOption,
    heading=SAFETY,
    help="Try a few batches and roll them back. Show some rows before and after, and estimate the whole.",
)
@click.option(
    "--sample",
    metavar="N",
    type=click.IntRange(0, 500),
    cls=GroupedOption,
    heading=SAFETY,
    help="The rows that --dry-run shows. [10]",
)
@json_flag
@connecting_to_several
def run(target: Target, is_dry_run: bool, sample: int | None, as_json: bool, **given: Any) -> int:
    """Run a statement or a migration file online, and wait for it to finish.

    Ctrl-C pauses it, and the same command continues it. A TIME needs a unit, as in 100ms or 2m. Give a limit as
    "off" to remove it.
    """
    from bgops.api import control
    from bgops.planning.queueing import enqueue

    (request, options, databases), imported = read_work(target, given), target.imported()
    if is_dry_run:
        size, several = 10 if sample is None else sample, bool(target.several)
        return dry_run(
            request, options, databases, imported.code, sample=size, as_json=as_json, several=several
        )
    if sample is not None:
        raise click.UsageError("--sample is only for --dry-run.")

    def begin(connection: "Connection", database: Database) -> "Queued":
        queued = enqueue(connection, request, options, database)
        control.resume_for_run(connection, queued.id)
        return queued

    found = queue_in_each(target, databases, begin)
    for database, queued in zip(databases, found, strict=True):
        if not queued.is_new:
            number = f"{database.name}:{queued.id}" if target.several else queued.id
            output.remark(
                f"this work is already operation {number}, so its finished batches are not repeated"
            )
    operations = [(database, queued.id) for database, queued in zip(databases, found, strict=True)]
    return work_here(target, operations, imported, as_json=as_json, pause_on_interrupt=True)


@click.command()
@arguments.operation_argument
@json_flag
@connecting
def finalize(target: Target, reference: str, as_json: bool) -> int:
    """Run the rest of an operation in this process. Exits 0 only if it finished."""
    return work_here(
        target, target.operations(reference), target.imported(), as_json=as_json, pause_on_interrupt=False
    )


def work_here(
    target: Target,
    operations: Sequence[tuple[Database, int]],
    imported: "Imported",
    *,
    as_json: bool,
    pause_on_interrupt: bool,
) -> int:
    from bgops.api import control
    from bgops.cli.progress import conclude, watching
    from bgops.runner.modes import OneOperation
    from bgops.runner.process import Runner

    startup.resume_gc()
    try:
        with watching(operations) as watches:
            runner = Runner(
                [
                    OneOperation(database, imported, operation, watch)
                    for (database, operation), watch in zip(operations, watches, strict=True)
                ]
            )
            errors = runner.run()
        interrupted = runner.signal == signal.SIGINT
    except KeyboardInterrupt:
        errors, interrupted = {}, True
    if errors and not interrupted and not target.several:
        raise next(iter(errors.values()))
    for name, error in errors.items() if target.several else ():
        output.complain(f"{name}: {error}")
    reachable = [each for each in operations if not target.several or each[0].name not in errors]
    for database, operation in reachable if interrupted and pause_on_interrupt else ():
        with connect(database) as connection:
            control.interrupt(connection, operation)
    code = conclude(reachable, as_json=as_json, several=bool(target.several))
    code = max(code, output.NOT_DONE if len(reachable) < len(operations) else 0)
    return output.INTERRUPTED if interrupted and code else code


COMMANDS = [run, enqueue_command, reconcile, finalize]
