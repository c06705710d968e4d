"""Reads from the command line what the work is."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bgops import options
from bgops.cli import streams
from bgops.cli.arguments import Target, all_of, declared, pacing_options
from bgops.cli.help import GroupedOption
from bgops.config import Database
from bgops.errors import InvalidOption, InvalidStatement
from bgops.options import Options
from bgops.text import decode

if TYPE_CHECKING:
    from bgops.planning.requests import Request, Script

# UTF-32 takes four bytes for each of the million characters that a statement may have.
_LARGEST_FILE = 4 * 1024 * 1024 + 4

_work_option = functools.partial(click.option, cls=GroupedOption, heading=options.WORK)
work_options = all_of(
    click.argument("sql", required=False),
    _work_option(
        "-f",
        "--file",
        "files",
        metavar="FILE",
        multiple=True,
        help="Read the statements from a file. Use - for standard input, and repeat it for several files.",
    ),
    _work_option(
        "--handler", metavar="NAME", help="Run this imported Python handler instead of a statement."
    ),
    _work_option(
        "--arg",
        "arguments",
        metavar="NAME=VALUE",
        multiple=True,
        help="An argument for the handler. The value is read as JSON if it can be, and otherwise as text.",
    ),
    declared(options.WHAT),
    pacing_options,
)


def read_work(target: Target, given: dict[str, Any]) -> tuple["Request | Script", Options, list[Database]]:
    """What the work is, its options, and where it goes: one database for each of `target.each()`."""
    from bgops.planning.requests import Call, Script, Statement

    sql, files, name, arguments = (given.pop(key) for key in ("sql", "files", "handler", "arguments"))
    if [sql, files or None, name].count(None) != 2:
        raise click.UsageError("Give the work once: a statement in quotes, or -f FILE, or --handler NAME.")
    if name is not None:
        handler = target.imported().handler(name)
        return Call(handler, _arguments(arguments)), Options.read(given), _databases(target, handler.database)
    if arguments:
        raise click.UsageError("--arg is only for a --handler.")
    if sql and sql.lower().endswith(".sql") and len(sql.split()) == 1:
        raise click.UsageError(f"To read the statement from a file, write -f {sql}.")
    if len(set(files)) < len(files):
        raise click.UsageError(
            "The same file was given more than once with -f, so its statements would run twice."
        )
    texts = {file: _read(file) for file in files}
    request = Script(texts) if len(texts) > 1 else Statement(texts[files[0]] if files else sql)
    return request, Options.read(given), _databases(target, None)


def _databases(target: Target, home: str | None) -> list[Database]:
    found = [each.single(home) for each in target.each()]
    for place, database in enumerate(found):
        if twin := next((each for each in found[:place] if each.url == database.url), None):
            raise InvalidOption(
                f"{twin.name} and {database.name} have the same URL; name only one with --database"
            )
    return found


def _arguments(texts: tuple[str, ...]) -> dict[str, object]:
    values: dict[str, object] = {}
    for name, value in map(_argument, texts):
        # Python holds 1, 1.0 and true to be equal, but a handler can tell them apart.
        if repr(values.setdefault(name, value)) != repr(value):
            raise InvalidOption(f"--arg {name} was given more than once, with different values; give it once")
    return values


def _argument(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise InvalidOption(f"--arg cannot be {text!r}: write NAME=VALUE")
    try:
        return name, json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        return name, value


def _read(file: str) -> str:
    source = "standard input" if file == "-" else file
    try:
        if file == "-":
            data = streams.read_input(_LARGEST_FILE + 1)
        else:
            with Path(file).open("rb") as stream:
                data = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidOption(f"cannot read {source}: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise InvalidStatement(f"{source} is over 1 MB; load its long list into a table and join to that")
    text = decode(data, source)
    if "\r" in text:
        from bgops.statement import scripts

        scripts.require_no_bare_return(text, source)
    return text
