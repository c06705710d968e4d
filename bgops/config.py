"""Reads `bgops.toml`, or `[tool.bgops]` in `pyproject.toml`, and says which databases a command means."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from bgops import options, units
from bgops.errors import InvalidOption
from bgops.options import Options, above_zero, reject_unknown
from bgops.text import decode

DEFAULT_DATABASE = "main"

_LARGEST_FILE = 16 * 1024 * 1024

# These settings are stored in the database, so that a runner with no config cannot undo them.
STORED: dict[str, Callable[[str], float]] = {
    "capacity": above_zero(units.parse_count),
    "time_slice": above_zero(units.parse_duration),
    "partition_age": above_zero(units.parse_duration),
    "partition_size": above_zero(units.parse_size),
    "retention": above_zero(units.parse_duration),
}
_WORK = ("sql", "handler", "reconcile", "resync", "reverify")
_DEFAULT_EVENTS = ("failed", "paused", "stalled")
_CRON_NAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Recurring:
    name: str
    cron: str
    zone: ZoneInfo
    kind: str
    subject: str
    arguments: Mapping[str, Any]
    options: Options


@dataclass(frozen=True)
class Notify:
    url: str = field(repr=False)
    events: tuple[str, ...] = _DEFAULT_EVENTS

    def address(self) -> str:
        """The URL with its variables filled in. It is a secret, so the error does not repeat it."""
        url = expand(self.url, "notify.url").strip()
        with suppress(ValueError):
            parts = urlsplit(url)
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            if is_http and re.fullmatch("[!-~]+", url):
                return url
        raise InvalidOption(
            "notify.url is malformed; write https://host/path, and percent-encode spaces and accents"
        )


@dataclass(frozen=True)
class Database:
    name: str = DEFAULT_DATABASE
    url: str | None = field(default=None, repr=False)
    replica_url: str | None = field(default=None, repr=False)
    stored: Mapping[str, float] = field(default_factory=dict)
    pacing: Mapping[str, str] = field(default_factory=dict)
    ignore_replicas: tuple[str, ...] = ()
    recurring: tuple[Recurring, ...] = ()
    notify: Notify | None = None
    is_named: bool = False  # whether the user named it
    is_default: bool = True  # `main`, or else the first: used by whatever names no database

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that apply to an operation that does not set its own."""
        return {**self.pacing, **({"ignore_replicas": self.ignore_replicas} if self.ignore_replicas else {})}


@dataclass(frozen=True)
class Config:
    databases: tuple[Database, ...] = (Database(),)
    imports: tuple[str, ...] = ()
    notify: Notify | None = None

    def select(self, name: str | None = None, url: str | None = None) -> list[Database]:
        """Returns the databases that `--database` and `--url` select, each with its URL filled in."""
        chosen = [database for database in self.databases if name in (None, database.name)]
        if url is not None:
            if not url.strip():
                raise InvalidOption("--url is empty; give a connection string, or leave the option out")
            # A configured database's settings and recurring work must not be applied to an unrelated --url.
            if not chosen or (name is None and (len(chosen) > 1 or chosen[0].url not in (None, url))):
                return [Database(name or DEFAULT_DATABASE, url, notify=self.notify, is_named=bool(name))]
            return [replace(chosen[0], url=url, notify=self.notify)]
        if not chosen:
            names = ", ".join(database.name for database in self.databases)
            raise InvalidOption(f"no database is configured as {name!r}; use one of {names}, or give --url")
        return [replace(database, url=_url(database), notify=self.notify) for database in chosen]


def _url(database: Database) -> str:
    if database.url is None:
        return os.environ.get("BGOPS_DATABASE_URL") or os.environ.get("DATABASE_URL") or ""
    # Expanding would turn a `Renewable` into plain text.
    return expand(database.url, f"databases.{database.name}.url") if "${" in database.url else database.url


def expand(text: str, where: str) -> str:
    def variable(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1])):
            raise InvalidOption(f"{where} needs the environment variable {match[1]}, which is not set")
        return value

    return re.sub(r"\$\{(\w+)\}", variable, text)


def load(path: str | None = None) -> Config:
    found = path or next((name for name in ("bgops.toml", "pyproject.toml") if Path(name).is_file()), None)
    if found is None:
        return Config()
    document = _parse(_read(found), found)
    with _inside(found):
        if Path(found).name == "pyproject.toml" or "tool" in document:
            document = _table(_table(document, "tool"), "bgops")
        return _config(document)


def _read(path: str) -> str:
    try:
        with Path(path).open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidOption(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise InvalidOption(f"{path} is over 16 MB; check that it is the config file")
    return re.sub(r"\r+\n?", "\n", decode(data, path))


def _parse(text: str, path: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
        # The parser accepts some values that Python cannot print or store, such as a huge hexadecimal number.
        repr(document)
    except tomllib.TOMLDecodeError as error:
        raise InvalidOption(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise InvalidOption(f"{path} is nested too deeply; use fewer levels of lists and tables") from None
    except ValueError:
        raise InvalidOption(f"{path} has a number with too many digits; shorten it") from None
    return document


@contextmanager
def _inside(place: str) -> Iterator[None]:
    try:
        yield
    except (InvalidOption, ValueError) as error:
        raise InvalidOption(f"{place}: {error}") from None


def _table(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := parent.get(key, {}), dict):
        raise InvalidOption(f"{key} must be a table, with a heading in square brackets")
    return table


def _text(table: Mapping[str, Any], key: str) -> str | None:
    value = table.get(key)
    if value is not None and (not isinstance(value, str) or not value.strip()):
        raise InvalidOption(f"{key} must be text in quotes, and not empty")
    return value


def _names(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InvalidOption(f'{key} must be a list of names, such as ["one", "two"]')
    return tuple(names)


def _config(document: Mapping[str, Any]) -> Config:
    reject_unknown(document, ("imports", "databases", "recurring", "notify"), "key")
    databases = {}
    tables = _table(document, "databases") or {DEFAULT_DATABASE: {}}
    for name in tables:
        with _inside(f"[databases.{name}]"):
            databases[name] = _database(name, _table(tables, name))
            if len(tables) > 1 and databases[name].url is None:
                raise InvalidOption("url is missing; with several databases, each needs its own")
    default = DEFAULT_DATABASE if DEFAULT_DATABASE in databases else next(iter(databases))
    databases = {name: replace(database, is_default=name == default) for name, database in databases.items()}
    entries = _table(document, "recurring")
    for name in entries:
        with _inside(f"[recurring.{name}]"):
            entry = _table(entries, name)
            home = _text(entry, "database")
            if home is None and len(databases) > 1:
                raise InvalidOption(f"database is missing; name one of {', '.join(databases)}")
            home = home or next(iter(databases))
            reject_unknown([home], databases, "database")
            recurring = (*databases[home].recurring, _recurring(name, entry))
            databases[home] = replace(databases[home], recurring=recurring)
    return Config(tuple(databases.values()), _names(document, "imports"), _notify(document))


def _notify(document: Mapping[str, Any]) -> Notify | None:
    if "notify" not in document:
        return None
    table = _table(document, "notify")
    with _inside("[notify]"):
        reject_unknown(table, ("url", "on"), "key")
        if (url := _text(table, "url")) is None:
            raise InvalidOption('url is missing; add a line such as url = "${SLACK_WEBHOOK}"')
        notify = Notify(url, _names(table, "on") if "on" in table else _DEFAULT_EVENTS)
        reject_unknown(notify.events, (*_DEFAULT_EVENTS, "finished"), "event")
        # A variable need only be set where a runner runs.
        if "${" not in url:
            notify.address()
    return notify


def _database(name: str, table: Mapping[str, Any]) -> Database:
    if not re.fullmatch(r"[\w.-]+", name):
        raise InvalidOption("a database's name has only letters, digits, dots, dashes and underscores")
    reject_unknown(table, ["url", "replica_url", "ignore_replicas", *STORED, *options.PACING], "key")
    stored = {}
    for key in STORED.keys() & table.keys():
        with _inside(f"{key} cannot be {table[key]!r}"):
            stored[key] = STORED[key](options.as_text(table[key]))
    if stored.get("capacity", 0) > 10_000:
        raise InvalidOption("capacity is a number of connections; give at most 10,000")
    return Database(
        name=name,
        is_named=bool(table),
        url=_text(table, "url"),
        replica_url=_text(table, "replica_url"),
        stored=stored,
        pacing=options.pacing_texts(table),
        ignore_replicas=_names(table, "ignore_replicas"),
    )


def _recurring(name: str, table: Mapping[str, Any]) -> Recurring:
    from cronsim import CronSim, CronSimError

    own = ("database", "cron", "timezone", "args", *_WORK)
    reject_unknown(table, [*own, *options.WHAT, *options.PACING], "key")
    kinds = [kind for kind in _WORK if kind in table]
    if len(kinds) != 1:
        raise InvalidOption(f"give exactly one of {', '.join(_WORK)}")
    if "args" in table and "handler" not in table:
        raise InvalidOption("args is only for a handler")
    if not (cron := (_text(table, "cron") or "").strip()):
        raise InvalidOption('cron is missing; add a line such as cron = "*/10 * * * *"')
    cron = _CRON_NAMES.get(cron.lower(), cron)
    try:
        next(CronSim(cron, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        why = str(error).lower() or "it never fires"
        raise InvalidOption(
            f'cron cannot be {cron!r} ({why}); write five fields, as in "*/10 * * * *"'
        ) from None
    return Recurring(
        name=name,
        cron=cron,
        zone=options.time_zone(_text(table, "timezone") or "UTC"),
        kind=kinds[0],
        subject=_text(table, kinds[0]) or "",
        arguments=_table(table, "args"),
        options=Options.read({key: value for key, value in table.items() if key not in own}),
    )
