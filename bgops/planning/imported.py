"""The application code that a runner has imported. Stored rows refer to it by name, never by module."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from bgops.config import Database
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.handlers.definition import Handler
from bgops.log import Log
from bgops.options import Options, reject_unknown
from bgops.reconciler.definition import Reconciler, spec_of
from bgops.reconciler.refresher import Refresher
from bgops.registry import definition as registries
from bgops.registry.definition import Registry
from bgops.steps.protocol import Code
from bgops.steps.service import Service

T = TypeVar("T")
Wake: TypeAlias = Callable[[], None]


@dataclass(frozen=True)
class Imported:
    handlers: Mapping[str, Handler[...]] = field(default_factory=dict)
    registries: Mapping[str, Registry] = field(default_factory=dict)
    reconcilers: Mapping[str, Reconciler] = field(default_factory=dict)

    @classmethod
    def of(cls, objects: Iterable[object]) -> "Imported":
        found = list(objects)
        return cls(_by_name(found, Handler), _by_name(found, Registry), _by_name(found, Reconciler))

    def within(self, database: Database) -> "Imported":
        """Returns the code that applies to this database, or all of it if the database is just a URL.

        A handler that names no database applies to all of them. A registry or reconciler that names none
        belongs to the default database.
        """
        if not database.is_named:
            return self
        homes = (database.name, None) if database.is_default else (database.name,)
        return Imported(
            {name: each for name, each in self.handlers.items() if each.database in (database.name, None)},
            {name: each for name, each in self.registries.items() if each.database in homes},
            {name: each for name, each in self.reconcilers.items() if each.database in homes},
        )

    @property
    def code(self) -> Code:
        return {**self.handlers, **{spec_of(each).target: each for each in self.reconcilers.values()}}

    def services(
        self, database: Database, log: Log, wake_scheduler: Wake
    ) -> Iterator[tuple[dict[str, str], Callable[[Wake], Service]]]:
        """For each registry and reconciler, its label in the log, and a function that is given its thread's `wake`."""

        def enqueue_source(session: Session, text: str, options: Options) -> None:
            from bgops.planning import queueing, requests

            queued = queueing.enqueue(session, requests.Statement(text), options, database, remember=False)
            log.event("enqueued", operation=queued.id, reason="it registers a registry's existing items")

        def dispatcher(registry: Registry, wake: Wake) -> Service:
            from bgops.registry.dispatcher import Dispatcher

            return Dispatcher(registries.spec_of(registry), log, wake, enqueue_source)

        for name, registry in self.registries.items():
            yield {"registry": name}, partial(dispatcher, registry)
        for name, reconciler in self.reconcilers.items():
            yield (
                {"reconciler": name},
                partial(lambda each, _: Refresher(each, log, wake_scheduler), reconciler),
            )

    def handler(self, name: str) -> Handler[...]:
        return _named(self.handlers, name, "handler")

    def reconciler(self, name: str) -> Reconciler:
        return _named(self.reconcilers, name, "reconciler")


def _named(among: Mapping[str, T], name: str, what: str) -> T:
    if not among:
        raise InvalidOption(f"no {what} {name!r} is loaded; name its module with --import, or in imports")
    reject_unknown([name], among, what)
    return among[name]


def _by_name(objects: Iterable[object], kind: type[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in objects:
        if issubclass(type(each), kind) and found.setdefault(vars(each)["name"], each) is not each:
            raise InvalidOption(
                f"the name {vars(each)['name']} is on more than one imported {kind.__name__}; give one another name="
            )
    return found


def attributes(modules: Iterable[str]) -> list[object]:
    found: list[object] = []
    for name in modules:
        try:
            # A console script does not look in the working folder, where `python -m` would.
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            found += vars(importlib.import_module(name)).values()
        except Exception as error:
            raise InvalidOption(
                f"cannot import {name}: {type(error).__name__}: {error}; "
                "give a dotted module name that is on PYTHONPATH or in this folder"
            ) from error
    return found


def load(modules: Iterable[str]) -> Imported:
    return Imported.of(attributes(modules))
