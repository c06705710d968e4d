"""The deploy gate: checks that an operation is finished and verified, and runs a small remainder inline."""

import time
from collections.abc import Callable
from contextlib import suppress

from bgops.api import control
from bgops.config import Database
from bgops.db.session import Connection
from bgops.db.settings import for_reading
from bgops.errors import InvalidStatement, NotFinished, Refused
from bgops.log import logger
from bgops.planning import starting
from bgops.planning.imported import Imported
from bgops.runner.modes import OneOperation
from bgops.runner.process import Runner
from bgops.statuses import Status
from bgops.store import jobs, operations, reports
from bgops.text import plural
from bgops.verify.steps import Verdict, verify

# A deploy waits at most this many seconds for an operation that is held or has no slot.
_STALL = 20.0
# The first compilation loads the parser while its transaction is open.
_COMPILING = {"idle_in_transaction_session_timeout": "30s"}
# The command to run before `bgops finalize`, which does not override a failure or a pause.
_FIRST = {str(Status.FAILED): "retry", str(Status.PAUSED): "resume"}


def finish(
    database: Database, operation: int, name: str, most_rows: int, imported: Callable[[], Imported]
) -> None:
    with Connection(database.url or "") as connection:
        line = operations.line(connection, operation)
        if operations.can_go_on(line):
            if sum(_rows_left(connection, each, most_rows + 1) for each in line) > most_rows:
                raise NotFinished(
                    f"{name} has more than {plural(most_rows, 'row')} left, too many to do during a deploy; "
                    f"run `bgops finalize {name}`, or let a runner finish it, and then upgrade again"
                )
            records = [operations.load(connection, each) for each in line]
            needed = {record.requires for record in records if record.requires}
            loaded = imported() if needed else Imported()
            if missing := needed - loaded.code.keys():
                raise NotFinished(
                    f"{name} needs the handler {missing.pop()}, which this migration has not imported; "
                    f"run `bgops finalize {name} --import MODULE`, and then upgrade again"
                )
            _work(database, operation, loaded)
        now = reports.report(connection, operation, database.name)
        if now.undone_by or now.status == str(Status.CANCELLED):
            raise NotFinished(
                f"{name} was {'undone' if now.undone_by else 'cancelled'}; queue its work with `bgops run --name "
                f"{name} --again`"
            )
        if now.status != str(Status.FINISHED):
            why = control.obstacle_ahead(connection, operation) or now.error or now.waiting_for
            first = f"`bgops {_FIRST[now.status]} {name}` and " if now.status in _FIRST else ""
            raise NotFinished(
                f"{name} is {now.status} ({why}); fix that, then run {first}`bgops finalize {name}`"
            )


def _rows_left(connection: Connection, operation: int, enough: int) -> int:
    now, rows = operations.load(connection, operation), 0
    for number in range(now.step, now.step_count + 1):
        if rows >= enough:
            break
        record = operations.load(connection, operation, number)
        # A step that cannot start is left to the runner, which fails the operation with the reason.
        with suppress(Refused):
            with connection.transaction(for_reading(record.settings), _COMPILING, read_only=True):
                step = starting.as_it_would_start(connection, record)
            rows += step.rows_left(connection, enough - rows) if step else 0
    return rows


def _work(database: Database, operation: int, imported: Imported) -> None:
    progress, moved_at = -1, time.monotonic()

    def watch(connection: Connection) -> None:
        nonlocal progress, moved_at
        records = [operations.load(connection, each) for each in operations.line(connection, operation)]
        done = sum(jobs.totals(connection, record)[0] + record.step for record in records)
        if done != progress:
            progress, moved_at = done, time.monotonic()
        elif time.monotonic() - moved_at > _STALL:
            runner.stop()

    runner = Runner([OneOperation(database, imported, operation, watch)])
    for error in runner.run_embedded().values():
        raise error


def confirm(database: Database, operation: int, name: str, most_rows: int) -> None:
    with Connection(database.url or "") as connection:
        try:
            verdict = verify(connection, database, operation, most_rows=most_rows, longest_wait=_STALL)
        except InvalidStatement as error:
            # An empty table, as in CI, passes verification whatever the --where would be.
            if verify(connection, database, operation, "true", most_rows=0, longest_wait=_STALL) == Verdict(
                examined=0, matching=0
            ):
                return
            raise NotFinished(
                f"{name} is not verified, and needs `bgops verify {name} --where SQL`: {error}"
            ) from None
    for warning in verdict.warnings:
        logger.warning("bgops operation %s: %s", operation, warning)
    if verdict.matching:
        raise NotFinished(
            f"{name} has finished, but its filter still matches {'' if verdict.is_complete else 'at least '}"
            f"{plural(verdict.matching, 'row')}; stop whatever writes such rows, "
            f"run its work again with `bgops run --name {name} --again`, then `bgops verify {name}`"
        )
    if not verdict.is_complete:
        raise NotFinished(
            f"{name} has more than {plural(most_rows, 'row')} to verify, too many for a deploy; "
            f"run `bgops verify {name}`, and then upgrade again"
        )
