"""`bgops run`, `enqueue` and `finalize`."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from bgops.cli import arguments, output, startup
from bgops.cli.arguments import Target, connect, connecting, json_flag, read_work, work_options
from bgops.config import Database
from bgops.db.failures import is_busy
from bgops.errors import DatabaseError
from bgops.options import Options

if TYPE_CHECKING:
    from bgops.db.session import Connection
    from bgops.engine.enqueue import Queued
    from bgops.engine.imported import Imported

T = TypeVar("T")

_QUEUEING = {"lock_timeout": "2s", "statement_timeout": 0, "idle_in_transaction_session_timeout": "60s"}


def patiently(connection: "Connection", action: Callable[[], T], *, read_only: bool = False) -> T:
    """Runs the action in a transaction. Like psql it waits for a locked table, but it says so."""
    told = False
    while True:
        try:
            with connection.transaction(_QUEUEING, read_only=read_only):
                return action()
        except DatabaseError as error:
            if not is_busy(error):
                raise
            if not told:
                output.remark("waiting for a lock that another transaction holds; nothing is queued yet")
            told = True


def queue(database: Database, enqueue: Callable[["Connection"], "Queued"], *, as_json: bool) -> None:
    from bgops.store.reports import report

    with connect(database) as connection:
        queued = patiently(connection, lambda: enqueue(connection))
        operation = None if queued.is_new and not as_json else report(connection, queued.id, database.name)
    output.warn(queued.warnings)
    if operation and not queued.is_new:
        output.remark(f"this work is already {output.title(operation)}, which is {operation.status}")
    if as_json:
        output.say_json(operation)
    else:
        output.say(str(queued.id))


@click.command("enqueue")
@work_options
@json_flag
@connecting
def enqueue_command(target: Target, as_json: bool, **given: Any) -> None:
    """Queue a statement for `bgops schedule`, and print its id."""
    from bgops.engine.enqueue import enqueue

    request, options, database = read_work(target, given)
    queue(database, lambda connection: enqueue(connection, request, options, database), as_json=as_json)


@click.command()
@click.argument("name")
@arguments.pacing_options
@json_flag
@connecting
def reconcile(target: Target, name: str, as_json: bool, **given: Any) -> None:
    """Queue a sweep of an imported reconciler, and print its id."""
    from bgops.engine import sweeps

    reconciler, options = target.imported().reconciler(name), Options.read(given)
    default = next(database.name for database in target.config.databases if database.is_default)
    database = target.single(reconciler.database or target.name or default)
    queue(
        database,
        lambda connection: sweeps.enqueue(connection, reconciler, options, database),
        as_json=as_json,
    )


@click.command()
@work_options
@json_flag
@connecting
def run(target: Target, as_json: bool, **given: Any) -> int:
    """Queue a statement and work it here until it ends. Ctrl-C pauses it; the same command continues it."""
    from bgops.engine import steering
    from bgops.engine.enqueue import enqueue

    (request, options, database), imported = read_work(target, given), target.imported()
    with connect(database) as connection:

        def begin() -> "Queued":
            queued = enqueue(connection, request, options, database)
            steering.take_up(connection, queued.id)
            return queued

        queued = patiently(connection, begin)
    output.warn(queued.warnings)
    if not queued.is_new:
        output.remark(f"this work is already operation {queued.id}; nothing that it has done is repeated")
    return _work_here(database, imported, queued.id, as_json=as_json, pause_on_interrupt=True)


@click.command()
@arguments.operation_argument
@json_flag
@connecting
def finalize(target: Target, reference: str, as_json: bool) -> int:
    """Do an operation's remaining work here. Exits 0 only if it finished."""
    with target.operation(reference) as (_, database, operation):
        pass
    return _work_here(database, target.imported(), operation, as_json=as_json, pause_on_interrupt=False)


def _work_here(
    database: Database, imported: "Imported", operation: int, *, as_json: bool, pause_on_interrupt: bool
) -> int:
    from bgops.cli.progress import watching
    from bgops.engine import steering
    from bgops.engine.runner import Runner
    from bgops.engine.scheduler import Goal
    from bgops.store.reports import report

    startup.settle()
    try:
        with watching(database, operation) as watch:
            runner = Runner([database], Goal(operation=operation, watch=watch), imported)
            errors = runner.run()
        interrupted = runner.signal == signal.SIGINT
    except KeyboardInterrupt:
        errors, interrupted = {}, True
    if errors and not interrupted:
        raise errors[database.name]
    with connect(database) as connection:
        if interrupted and pause_on_interrupt:
            steering.interrupt(connection, operation)
        result, obstacle = (
            report(connection, operation, database.name),
            steering.obstacle_ahead(connection, operation),
        )
    code = output.conclude(result, as_json=as_json, obstacle=obstacle)
    return output.INTERRUPTED if interrupted and code else code


COMMANDS = [run, enqueue_command, reconcile, finalize]
