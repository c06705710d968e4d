"""Results go to standard output; progress, warnings and logs go to standard error."""

import dataclasses
import io
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from bgops.cli import streams
from bgops.errors import Refused
from bgops.log import JsonFormatter, logger
from bgops.text import one_line, plural, printable, redact
from bgops.units import format_duration

if TYPE_CHECKING:
    from rich.table import Table

    from bgops.store.reports import Operation

NOT_DONE, REFUSED, INTERRUPTED = 1, 2, 130
# With more, only `show` lists them.
_MOST_TABLES = 30
_MOST_WARNINGS = 5


def exit_code(error: BaseException) -> int:
    return REFUSED if isinstance(error, Refused) else NOT_DONE


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say(text: str = "") -> None:
    _write(sys.stdout, text)
    streams.require_output()


def remark(text: str) -> None:
    _write(sys.stderr, redact(text))


def complain(text: str) -> None:
    # The text may repeat a name that has a line break in it.
    remark("error: " + redact(text).strip().replace("\n", "\\n"))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        remark(f"warning: {warning}")


def first_warnings(warnings: Sequence[str], command: str) -> list[str]:
    """The last line counts the rest, and names the command that lists them."""
    if len(warnings) <= _MOST_WARNINGS:
        return list(warnings)
    shown = _MOST_WARNINGS - 1
    return [*warnings[:shown], f"there are {len(warnings) - shown:,} more, which {command} lists"]


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2, default=dataclasses.asdict))


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], *, right: Sequence[int] = ()) -> str:
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for n, name in enumerate(heading):
        grid.add_column(name, justify="right" if n in right else "left")
    for row in rows:
        grid.add_row(*(Text(one_line(cell)) for cell in row))
    return _render(grid)


def facts(pairs: Iterable[tuple[str, object]]) -> str:
    """Labelled lines. Those with no value are left out."""
    lines = (
        f"{label:<13}{str(value).replace(chr(10), chr(10) + ' ' * 13)}" for label, value in pairs if value
    )
    return "\n".join(lines)


def _render(grid: "Table") -> str:
    """As plain text with no wrapping, so that each row stays one line for tools such as grep."""
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=sys.maxsize, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def title(operation: "Operation", *, qualified: bool = False) -> str:
    number = f"{operation.database}:{operation.id}" if qualified else operation.id
    return f"operation {number}" + (f" ({operation.name})" if operation.name else "")


def refused_entry(entry: Mapping[str, Any], database: str) -> str:
    return (
        f"the recurring entry {entry['name']} in {database} was refused, and does not run until you correct it: "
        f"{one_line(entry['error'])}"
    )


def percent(operation: "Operation") -> str:
    return "" if operation.progress is None else f"{int(operation.progress * 100)}%"


def timestamp(text: str | None) -> str:
    """An ISO 8601 time, to the second."""
    return (text or "")[:19].replace("T", " ")


def time_left(operation: "Operation") -> str:
    return "" if operation.seconds_left is None else format_duration(max(round(operation.seconds_left), 1))


def counts(operation: "Operation") -> str:
    if operation.rows_written > operation.rows_changed:
        written = f"{plural(operation.rows_written, 'row')} changed in {plural(len(_with_rows(operation)), 'table')}"
        # A cascade deletes the rows that matched last.
        matched = f", for {operation.rows_changed:,} that matched" if operation.rows_changed else ""
        return f"{written}{matched}, in {plural(operation.batches, 'batch')}"
    changed = plural(operation.rows_changed, "row") if operation.rows_changed else "no rows"
    return f"{changed} changed, {operation.rows_examined:,} examined, in {plural(operation.batches, 'batch')}"


def _with_rows(operation: "Operation") -> list[Mapping[str, Any]]:
    return [each for each in operation.tables if each["inserted"] or each["updated"] or each["deleted"]]


def tables_written(operation: "Operation") -> str:
    counts = ("inserted", "updated", "deleted")
    rows = ([each["table"], *(f"{each[name]:,}" for name in counts)] for each in _with_rows(operation))
    return table(["TABLE", *map(str.upper, counts)], rows, right=(1, 2, 3))


def outcome(operation: "Operation", *, qualified: bool) -> str:
    has_ended = operation.finished_at or operation.error
    line = (
        f"{title(operation, qualified=qualified)} {'' if has_ended else 'is '}{operation.status}: "
        f"{counts(operation)}"
    )
    has_table = 1 < len(_with_rows(operation)) <= _MOST_TABLES
    return f"{line}\n{tables_written(operation)}" if has_table else line


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, as a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        _write(sys.stderr, self.format(record))


@contextmanager
def logging_as(style: str, level: int, *, without: Sequence[str] = ()) -> Iterator[None]:
    handler = _ToStandardError()
    handler.addFilter(lambda record: getattr(record, "fields", {}).get("event") not in without)
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    handler.setFormatter({"json": JsonFormatter(), "text": plain, "bare": logging.Formatter()}[style])
    earlier = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier[0])
        logger.propagate = earlier[1]
