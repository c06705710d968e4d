"""Shows progress on standard error, as a bar on a terminal and otherwise as a line now and then, and the outcome."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from bgops.api import control
from bgops.cli import output
from bgops.cli.arguments import connect
from bgops.config import Database
from bgops.db.session import Connection
from bgops.store.reports import Operation, report
from bgops.text import one_line
from bgops.units import format_duration

# Shows an operation, its pace, and what it waits for.
Show: TypeAlias = Callable[[Operation, str, str], None]

_LINE_EVERY = 10.0
_RATE_OVER = 10.0
_IN_THE_RESULT = ("bad row", "failed")


class Meter:
    """The rate and the time left over the last few seconds, whichever runners do the work."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque()

    def describe(self, operation: Operation) -> str:
        now = time.monotonic()
        self._seen.append((now, operation.rows_examined))
        while len(self._seen) > 2 and now - self._seen[1][0] > _RATE_OVER:
            self._seen.popleft()
        then, examined = self._seen[0]
        rate = (operation.rows_examined - examined) / (now - then) if now > then else 0
        parts = [f"{operation.rows_written:,} changed"]
        if operation.steps:
            done = sum(step["status"] == "finished" for step in operation.steps)
            parts.insert(0, f"step {min(done + 1, len(operation.steps)):,} of {len(operation.steps):,}")
        if rate > 0:
            parts.append(f"{rate:,.0f} rows/s")
            if operation.progress and operation.progress < 0.99:
                rest = operation.rows_examined * (1 / operation.progress - 1)
                parts.append(f"{format_duration(max(round(rest / rate), 1))} left")
        return ", ".join(parts)


@contextmanager
def watching(operations: Sequence[tuple[Database, int]]) -> Iterator[list[Callable[[Connection], None]]]:
    """Yields for each operation what to call, as often as is convenient, to bring the display up to date."""
    has_bar = sys.stderr.isatty() and len(operations) == 1
    with output.logging_as("bare", logging.WARNING, without=_IN_THE_RESULT), ExitStack() as stack:
        yield [
            _watch(
                database,
                operation,
                stack.enter_context(_bar()) if has_bar else _lines(qualified=len(operations) > 1),
                every=0.2 if has_bar else 0.7,
            )
            for database, operation in operations
        ]


def conclude(operations: Sequence[tuple[Database, int]], *, as_json: bool, several: bool) -> int:
    """Reports how operations that were run or waited for stand, and returns the exit code."""
    found = []
    for database, operation in operations:
        with connect(database) as connection:
            found.append(
                (report(connection, operation, database.name), control.obstacle_ahead(connection, operation))
            )
    if as_json:
        output.say_json([operation for operation, _ in found] if several else found[0][0])
    for result, obstacle in found:
        if not as_json:
            output.say(output.outcome(result, qualified=several))
        where = f"{result.database}: " if several else ""
        if result.status == "failed":
            output.complain(f"{where}{result.error}")
        elif result.undone_by:
            output.remark(f"{where}it no longer counts, as operation {result.undone_by} is its undo")
        elif result.status != "finished" and (obstacle or result.waiting_for):
            output.remark(f"{where}{obstacle or result.waiting_for}")
    return (
        0
        if all(result.status == "finished" and not result.undone_by for result, _ in found)
        else output.NOT_DONE
    )


def _watch(database: Database, operation: int, show: Show, every: float) -> Callable[[Connection], None]:
    meter, last_kind, due_at = Meter(), None, time.monotonic() + (every if every > 0.5 else 0)

    def watch(connection: Connection) -> None:
        nonlocal due_at, last_kind
        if (began := time.monotonic()) > due_at:
            now = report(connection, operation, database.name)
            # The report of a thousand steps takes a while, and must not take much of the time.
            due_at = began + max(every, 30 * (time.monotonic() - began) if now.steps or now.bad_rows else 0)
            # A wait that is seen only once, such as that for the first slot, is too short to mention.
            is_lasting = now.waiting_kind == last_kind and now.status not in ("failed", "paused")
            last_kind = now.waiting_kind
            show(now, meter.describe(now), one_line(now.waiting_for or "") if is_lasting else "")

    return watch


def _lines(*, qualified: bool) -> Show:
    said_at, said_wait = time.monotonic(), ""

    def show(operation: Operation, pace: str, wait: str) -> None:
        nonlocal said_at, said_wait
        # The figures of its pacing change all the time, and are no news.
        news = operation.waiting_kind if wait and operation.waiting_kind == "pacing" else wait
        if time.monotonic() - said_at > _LINE_EVERY or news not in ("", said_wait):
            said_at, said_wait = time.monotonic(), news
            title = output.title(operation, qualified=qualified)
            progress = ", ".join(filter(None, [title, output.percent(operation), pace]))
            output.remark(f"{progress}. {wait}" if wait else progress)

    return show


@contextmanager
def _bar() -> Iterator[Show]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def show(operation: Operation, pace: str, wait: str) -> None:
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(None if operation.progress is None else 1, operation.progress or 0, width=20)
        line.add_row(Text(f"operation {operation.id}"), bar, Text(output.percent(operation)), Text(pace))
        live.update(Group(line, Text(wait, style="yellow")) if wait else line, refresh=True)

    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield show
