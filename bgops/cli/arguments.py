"""The options that several commands share, and what they resolve to."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from bgops import config, options, units
from bgops.cli.help import GroupedOption
from bgops.config import Config, Database
from bgops.errors import DatabaseError, Error, InvalidOption, Refused, UnknownOperation

if TYPE_CHECKING:
    from bgops.db.session import Connection
    from bgops.planning.imported import Imported

Command = Callable[..., int | None]
Decorator = Callable[[Any], Any]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
operation_argument = click.argument("reference", metavar="OP")


@dataclass(frozen=True)
class Target:
    """Which databases a command is about."""

    config: Config
    name: str | None
    url: str | None
    imports: tuple[str, ...]
    several: tuple[str, ...] = ()  # with --all-databases, or --database more than once

    def each(self) -> list["Target"]:
        return [replace(self, name=name, several=()) for name in self.several] or [self]

    def operations(self, reference: str) -> list[tuple[Database, int]]:
        """The operation in each of the databases."""
        self.require_name(reference)
        found = []
        for target in self.each():
            with self.naming(target), target.operation(reference) as (_, database, operation):
                found.append((database, operation))
        return found

    def require_name(self, reference: str) -> None:
        if self.several and (reference.strip().isdigit() or ":" in reference):
            raise InvalidOption(
                f"each database has its own ids, so give the operation's name instead of {reference}"
            )

    @contextmanager
    def naming(self, one: "Target") -> Iterator[None]:
        """Says in an error which database it is about, if there are several."""
        try:
            yield
        except Error as error:
            if self.several:
                error.args = (f"{one.name}: {error}",)
            raise

    def every(self) -> list[Database]:
        return self.config.select(self.name, self.url)

    def imported(self) -> "Imported":
        from bgops.planning import imported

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


def all_of(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda done, add: add(done), reversed(decorators), command)


def _target(
    url: str | None,
    path: str | None,
    database: str | tuple[str, ...] | None,
    imports: Any,
    all_databases: bool = False,
) -> Target:
    # `manage.py bgops` gives a loader of its own.
    loaded: Config = (click.get_current_context().obj or config.load)(path)
    names = tuple(dict.fromkeys([database] if isinstance(database, str) else database or ()))
    if all_databases and names:
        raise click.UsageError("Give either --database or --all-databases.")
    if all_databases or len(names) > 1:
        if url is not None:
            raise click.UsageError("--url is one database; name several in the config file instead.")
        several = names or tuple(each.name for each in loaded.databases)
        return Target(loaded, None, None, (*loaded.imports, *imports), several)
    return Target(loaded, next(iter(names), None), url, (*loaded.imports, *imports))


def _with_target(command: Command, *, takes_several: bool) -> Command:
    @functools.wraps(command)
    def with_target(**given: Any) -> int | None:
        own = {
            name: given.pop(name)
            for name in ("url", "path", "database", "imports", "all_databases")
            if name in given
        }
        return command(target=_target(**own), **given)

    option = functools.partial(click.option, cls=GroupedOption, heading=options.CONNECTION)
    everywhere = option("--all-databases", is_flag=True, help="Use every database in the config file.")
    decorated: Command = all_of(
        option("--url", metavar="URL", help="Connection string. [BGOPS_DATABASE_URL, DATABASE_URL, PG*]"),
        option("--config", "path", metavar="FILE", help="Config file. [bgops.toml, pyproject.toml]"),
        option(
            "--database",
            metavar="NAME",
            multiple=takes_several,
            help="Use this one of the databases in the config file."
            + (" Repeat it for several." if takes_several else ""),
        ),
        *([everywhere] if takes_several else []),
        option(
            "--import",
            "imports",
            metavar="MODULE",
            multiple=True,
            help="A Python module with handlers, registries or reconcilers.",
        ),
    )(with_target)
    return decorated


def connecting(command: Command) -> Command:
    """Adds the connection options, and passes them to the command as `target`."""
    return _with_target(command, takes_several=False)


def connecting_to_several(command: Command) -> Command:
    return _with_target(command, takes_several=True)


def declared(among: Mapping[str, Mapping[str, Any]], *, but: tuple[str, ...] = ()) -> Decorator:
    repeatable = ("allow", "after", "set", "key", "follow")
    return all_of(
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


def duration(_: click.Context, parameter: click.Parameter, text: str | None) -> float:
    if text is None or text.strip().lower() == "off":
        return float("inf")
    try:
        return units.parse_duration(text)
    except ValueError as error:
        raise InvalidOption(f"{parameter.opts[0]} cannot be {text!r}: {error}") from None
