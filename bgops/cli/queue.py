"""`bgops run`, `enqueue` and `finalize`."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from bgops.cli import arguments, output, startup
from bgops.cli.arguments import Target, connect, connecting, json_flag, read_work, work_options
from bgops.cli.help import GroupedCommand
from bgops.config import Database
from bgops.db.errors import is_lock_conflict
from bgops.errors import DatabaseError
from bgops.options import Options, with_batch_time

if TYPE_CHECKING:
    from bgops.db.session import Connection
    from bgops.planning.queueing import Queued
    from bgops.runner.imported import Imported

T = TypeVar("T")

_QUEUEING = {"lock_timeout": "2s", "statement_timeout": 0, "idle_in_transaction_session_timeout": "60s"}

_RUN_EXAMPLES = """\b
Examples:
  Fill a new column:
    bgops run "UPDATE orders SET cents = total * 100 WHERE cents IS NULL"
  Change about 1,000 rows, then pause so that you can check them:
    bgops run -f backfill.sql --name backfill --canary 1000
  Delete slowly, and only at night:
    bgops run "DELETE FROM events WHERE created_at < '2020-01-01'" --rate 5000 --window "22:00-06:00 UTC"
"""


def retry_while_locked(connection: "Connection", action: Callable[[], T], *, read_only: bool = False) -> T:
    """Runs the action in a transaction. Like psql it waits for a locked table, but it says so."""
    told = False
    while True:
        try:
            with connection.transaction(_QUEUEING, read_only=read_only):
                return action()
        except DatabaseError as error:
            if not is_lock_conflict(error):
                raise
            if not told:
                output.remark("waiting for a lock that another transaction holds; nothing is queued yet")
            told = True


def queue(database: Database, enqueue: Callable[["Connection"], "Queued"], *, as_json: bool) -> None:
    from bgops.store.reports import report

    with connect(database) as connection:
        queued = retry_while_locked(connection, lambda: enqueue(connection))
        operation = None if queued.is_new and not as_json else report(connection, queued.id, database.name)
    output.warn(queued.warnings)
    if operation and not queued.is_new:
        output.remark(f"this work is already {output.title(operation)}, which is {operation.status}")
    if as_json:
        output.say_json(operation)
    else:
        output.say(str(queued.id))


@click.command("enqueue", cls=GroupedCommand)
@work_options
@json_flag
@connecting
def enqueue_command(target: Target, as_json: bool, **given: Any) -> None:
    """Queue a statement for bgops schedule to run, and print its id."""
    from bgops.planning.queueing import enqueue

    request, options, database = read_work(target, given)
    queue(database, lambda connection: enqueue(connection, request, options, database), as_json=as_json)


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
        database,
        lambda connection: sweeps.enqueue(connection, reconciler, options, database),
        as_json=as_json,
    )


@click.command(cls=GroupedCommand, epilog=_RUN_EXAMPLES)
@work_options
@json_flag
@connecting
def run(target: Target, as_json: bool, **given: Any) -> int:
    """Run an UPDATE or DELETE in small batches, and wait for it to finish.

    Ctrl-C pauses it, and the same command continues it. A TIME needs a unit, as in 100ms or 2m. Give a limit as
    "off" to remove it.
    """
    from bgops.api import control
    from bgops.planning.queueing import enqueue

    (request, options, database), imported = read_work(target, given), target.imported()
    with connect(database) as connection:

        def begin() -> "Queued":
            queued = enqueue(connection, request, options, database)
            control.resume_for_run(connection, queued.id)
            return queued

        queued = retry_while_locked(connection, begin)
    output.warn(queued.warnings)
    if not queued.is_new:
        output.remark(f"this work is already operation {queued.id}, so its finished batches are not repeated")
    return _work_here(database, imported, queued.id, as_json=as_json, pause_on_interrupt=True)


@click.command()
@arguments.operation_argument
@json_flag
@connecting
def finalize(target: Target, reference: str, as_json: bool) -> int:
    """Run the rest of an operation in this process. Exits 0 only if it finished."""
    with target.operation(reference) as (_, database, operation):
        pass
    return _work_here(database, target.imported(), operation, as_json=as_json, pause_on_interrupt=False)


def _work_here(
    database: Database, imported: "Imported", operation: int, *, as_json: bool, pause_on_interrupt: bool
) -> int:
    from bgops.api import control
    from bgops.cli.progress import watching
    from bgops.runner.modes import OneOperation
    from bgops.runner.process import Runner
    from bgops.store.reports import report

    startup.resume_gc()
    try:
        with watching(database, operation) as watch:
            runner = Runner([OneOperation(database, imported, operation, watch)])
            errors = runner.run()
        interrupted = runner.signal == signal.SIGINT
    except KeyboardInterrupt:
        errors, interrupted = {}, True
    if errors and not interrupted:
        raise errors[database.name]
    with connect(database) as connection:
        if interrupted and pause_on_interrupt:
            control.interrupt(connection, operation)
        result, obstacle = (
            report(connection, operation, database.name),
            control.obstacle_ahead(connection, operation),
        )
    code = output.conclude(result, as_json=as_json, obstacle=obstacle)
    return output.INTERRUPTED if interrupted and code else code


COMMANDS = [run, enqueue_command, reconcile, finalize]
