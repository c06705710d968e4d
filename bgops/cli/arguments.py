"""The options that several commands share, and what they resolve to."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bgops import config, options, units
from bgops.cli import streams
from bgops.cli.help import GroupedOption
from bgops.config import Config, Database
from bgops.errors import DatabaseError, Error, InvalidOption, InvalidStatement, Refused, UnknownOperation
from bgops.options import Options
from bgops.text import decode

if TYPE_CHECKING:
    from bgops.db.session import Connection
    from bgops.planning.requests import Request
    from bgops.runner.imported import Imported

Command = Callable[..., int | None]
Decorator = Callable[[Any], Any]

# UTF-32 takes four bytes for each of the million characters that a statement may have.
_LARGEST_FILE = 4 * 1024 * 1024 + 4

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
operation_argument = click.argument("reference", metavar="OP")


@dataclass(frozen=True)
class Target:
    """Which databases a command is about."""

    config: Config
    name: str | None
    url: str | None
    imports: tuple[str, ...]

    def every(self) -> list[Database]:
        return self.config.select(self.name, self.url)

    def imported(self) -> "Imported":
        from bgops.runner import imported

        return imported.load(self.imports)

    def single(self, home: str | None = None) -> Database:
        """`home` is the database that the work itself names, if it does."""
        if home and self.name not in (None, home):
            raise InvalidOption(f"this work is declared for the database {home}, not {self.name}")
        if home and self.url is None and any(database.is_named for database in self.config.databases):
            return self.config.select(home)[0]
        if self.name is None and self.url is None and len(self.config.databases) > 1:
            names = ", ".join(database.name for database in self.config.databases)
            raise InvalidOption(f"several databases are configured; say which with --database: {names}")
        return self.every()[0]

    @contextmanager
    def operation(self, reference: str) -> Iterator[tuple["Connection", Database, int]]:
        """Connects to the database that has the operation `12`, `ci:12` or `name`."""
        from bgops.store import identities

        home, _, local = reference.rpartition(":")
        if home and self.name not in (None, home):
            raise InvalidOption(f"{reference} is not in --database {self.name}; give only one of the two")
        databases = self.config.select(home or self.name, self.url)
        if len(databases) > 1:
            databases = [database for database in databases if _has(database, local)]
            if not databases:
                raise UnknownOperation(
                    f"no database has an operation {local}; bgops list shows all operations"
                )
            if len(databases) > 1:
                spellings = " or ".join(f"{database.name}:{local}" for database in databases)
                raise InvalidOption(f"several databases have an operation {local}; write {spellings}")
        with connect(databases[0]) as connection:
            yield connection, databases[0], identities.resolve(connection, local)


def _has(database: Database, reference: str) -> bool:
    from bgops.store import identities, operations

    try:
        with connect(database) as connection:
            operations.load(connection, identities.resolve(connection, reference))
    except UnknownOperation:
        return False
    except (DatabaseError, Refused) as error:
        raise type(error)(
            f"{database.name}: {error}. To ask another database alone, write NAME:{reference}"
        ) from None
    return True


@contextmanager
def connect(database: Database, *, installed: bool = True) -> Iterator["Connection"]:
    from bgops.db.session import Connection
    from bgops.schema.version import require_schema

    with Connection(database.url or "") as connection:
        if installed:
            require_schema(connection)
        yield connection


def in_each(databases: list[Database], action: Callable[[Database], Any]) -> tuple[dict[str, Any], int]:
    """Acts on them side by side, and reports those that fail. Returns the results and an exit code."""
    from concurrent.futures import ThreadPoolExecutor

    from bgops.cli.output import complain, exit_code

    if len(databases) == 1:
        return {databases[0].name: action(databases[0])}, 0
    results, code = {}, 0
    with ThreadPoolExecutor(len(databases)) as pool:
        for database, future in [(database, pool.submit(action, database)) for database in databases]:
            try:
                results[database.name] = future.result()
            except Error as error:
                complain(f"{database.name}: {error}")
                code = max(code, exit_code(error))
    return results, code


def _all_of(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda done, add: add(done), reversed(decorators), command)


def connecting(command: Command) -> Command:
    """Adds the connection options, and passes them to the command as `target`."""

    @functools.wraps(command)
    def with_target(
        url: str | None, path: str | None, database: str | None, imports: Any, **rest: Any
    ) -> int | None:
        loaded = config.load(path)
        return command(target=Target(loaded, database, url, (*loaded.imports, *imports)), **rest)

    option = functools.partial(click.option, cls=GroupedOption, heading=options.CONNECTION)
    decorated: Command = _all_of(
        option("--url", metavar="URL", help="Connection string. [BGOPS_DATABASE_URL, DATABASE_URL, PG*]"),
        option("--config", "path", metavar="FILE", help="Config file. [bgops.toml, pyproject.toml]"),
        option("--database", metavar="NAME", help="Use this one of the databases in the config file."),
        option(
            "--import",
            "imports",
            metavar="MODULE",
            multiple=True,
            help="A Python module with handlers, registries or reconcilers.",
        ),
    )(with_target)
    return decorated


def declared(among: Mapping[str, Mapping[str, Any]], *, but: tuple[str, ...] = ()) -> Decorator:
    repeatable = ("allow", "after", "set", "key")
    return _all_of(
        *(
            click.option(
                options.flag(name),
                name,
                is_flag=about["metavar"] is None,
                multiple=name in repeatable,
                metavar=about["metavar"],
                help=about["help"],
                cls=GroupedOption,
                heading=about["heading"],
            )
            for name, about in among.items()
            if name not in but
        )
    )


pacing_options = declared(options.PACING)

_work_option = functools.partial(click.option, cls=GroupedOption, heading=options.WORK)
work_options = _all_of(
    click.argument("sql", required=False),
    _work_option(
        "-f", "--file", metavar="FILE", help="Read the statement from a file. Use - for standard input."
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


def read_work(target: Target, given: dict[str, Any]) -> tuple["Request", Options, Database]:
    """What the work is, its options, and where it goes."""
    from bgops.planning.requests import Call, Statement

    sql, file, name, arguments = (given.pop(key) for key in ("sql", "file", "handler", "arguments"))
    if [sql, file, name].count(None) != 2:
        raise click.UsageError("Give the work once: a statement in quotes, or -f FILE, or --handler NAME.")
    if name is None:
        if arguments:
            raise click.UsageError("--arg is only for a --handler.")
        if sql and sql.lower().endswith(".sql") and len(sql.split()) == 1:
            raise click.UsageError(f"To read the statement from a file, write -f {sql}.")
        return Statement(sql if file is None else _read(file)), Options.read(given), target.single()
    handler = target.imported().handler(name)
    return (
        Call(handler, _arguments(arguments)),
        Options.read(given),
        target.single(handler.database),
    )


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
    return decode(data, source)


def duration(_: click.Context, parameter: click.Parameter, text: str | None) -> float:
    if text is None or text.strip().lower() == "off":
        return float("inf")
    try:
        return units.parse_duration(text)
    except ValueError as error:
        raise InvalidOption(f"{parameter.opts[0]} cannot be {text!r}: {error}") from None
