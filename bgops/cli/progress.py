"""Shows one operation's progress on standard error: a bar on a terminal, and now and then a line otherwise."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bgops.cli import output
from bgops.config import Database
from bgops.db.session import Connection
from bgops.store.reports import Operation, report
from bgops.text import one_line
from bgops.units import format_duration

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
        parts = [f"{operation.rows_changed:,} changed"]
        if rate > 0:
            parts.append(f"{rate:,.0f} rows/s")
            if operation.progress and operation.progress < 0.99:
                rest = operation.rows_examined * (1 / operation.progress - 1)
                parts.append(f"{format_duration(max(round(rest / rate), 1))} left")
        return ", ".join(parts)


@contextmanager
def watching(database: Database, operation: int) -> Iterator[Callable[[Connection], None]]:
    """Yields what to call, as often as is convenient, to bring the display up to date."""
    is_terminal = sys.stderr.isatty()
    looked_at = time.monotonic() - (1 if is_terminal else 0)

    with (
        output.logging_as("bare", logging.WARNING, without=_IN_THE_RESULT),
        _bar() if is_terminal else _lines() as show,
    ):
        meter, last_kind = Meter(), None

        def watch(connection: Connection) -> None:
            nonlocal looked_at, last_kind
            if time.monotonic() - looked_at > (0.2 if is_terminal else 0.7):
                looked_at = time.monotonic()
                now = report(connection, operation, database.name)
                # A wait that is seen only once, such as that for the first slot, is too short to mention.
                is_lasting = now.waiting_kind == last_kind and now.status not in ("failed", "paused")
                last_kind = now.waiting_kind
                show(now, meter.describe(now), one_line(now.waiting_for or "") if is_lasting else "")

        yield watch


@contextmanager
def _lines() -> Iterator[Callable[[Operation, str, str], None]]:
    said_at, said_wait = time.monotonic(), ""

    def show(operation: Operation, pace: str, wait: str) -> None:
        nonlocal said_at, said_wait
        if time.monotonic() - said_at > _LINE_EVERY or wait not in ("", said_wait):
            said_at, said_wait = time.monotonic(), wait
            progress = ", ".join(filter(None, [output.title(operation), output.percent(operation), pace]))
            output.remark(f"{progress}. {wait}" if wait else progress)

    yield show


@contextmanager
def _bar() -> Iterator[Callable[[Operation, str, str], None]]:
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
