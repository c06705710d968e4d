"""The application's Python that a runner has imported. A stored row names what is here, never a module."""

import importlib
import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bgops.config import Database
from bgops.errors import InvalidOption
from bgops.keys.walk import Walk
from bgops.options import reject_unknown
from bgops.work.batch import HandlerWork
from bgops.work.handler import Handler, misfit
from bgops.work.protocol import Work
from bgops.work.statement import StatementWork


@dataclass(frozen=True)
class Library:
    handlers: Mapping[str, Handler[...]] = field(default_factory=dict)

    @classmethod
    def of(cls, objects: Iterable[object]) -> "Library":
        found = list(objects)
        return cls(_by_name(found, Handler))

    def within(self, database: Database) -> "Library":
        """What is meant for that database. One that was reached by a bare URL may be any."""
        mine = (each for each in self.handlers.values() if each.database in (None, database.name))
        return Library.of(mine) if database.is_named else self

    @property
    def names(self) -> frozenset[str]:
        """What an operation's `handler` column may say, for this runner to pick it."""
        return frozenset(self.handlers)

    def handler(self, name: str) -> Handler[...]:
        if not self.handlers:
            raise InvalidOption(
                f"no handler {name!r} is loaded; name its module with --import, or in imports"
            )
        reject_unknown([name], self.handlers, "handler")
        return self.handlers[name]

    def misfit(self, definition: Mapping[str, Any]) -> str | None:
        """Why this code cannot do work that other code queued, if it cannot."""
        name = definition.get("handler", "")
        if name and name not in self.names:
            return f"this runner has not imported {name}; name its module with --import"
        return (
            misfit(self.handlers[name], json.loads(definition["arguments"]))
            if name in self.handlers
            else None
        )

    def work(self, definition: Mapping[str, Any], walk: Walk) -> Work:
        if definition["kind"] == "handler":
            return HandlerWork(self.handlers.get(definition["handler"]), definition, walk)
        return StatementWork(definition)


def _by_name(objects: Iterable[object], kind: type[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in objects:
        if issubclass(type(each), kind) and found.setdefault(vars(each)["name"], each) is not each:
            raise InvalidOption(
                f"two of the imported {kind.__name__}s are named {vars(each)['name']}; give one another name="
            )
    return found


def attributes(modules: Iterable[str]) -> list[object]:
    found: list[object] = []
    for name in modules:
        # A console script does not look in the working folder, where `python -m` would.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            found += vars(importlib.import_module(name)).values()
        except Exception as error:
            raise InvalidOption(
                f"cannot import {name}: {type(error).__name__}: {error}; "
                "give a dotted module name that is on PYTHONPATH or in this folder"
            ) from error
    return found


def load(modules: Iterable[str]) -> Library:
    return Library.of(attributes(modules))
