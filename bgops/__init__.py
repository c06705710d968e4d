"""Runs a big UPDATE or DELETE on a live PostgreSQL database as small, paced, resumable batches."""

from importlib import import_module
from typing import TYPE_CHECKING

from bgops.errors import (
    Conflict,
    DatabaseError,
    Error,
    InvalidOption,
    InvalidStatement,
    NotFinished,
    NotInstalled,
    Refused,
    UnknownOperation,
)

# The command line imports this package, and `--help` should not wait for a database driver.
if TYPE_CHECKING:
    from bgops.api.enqueue import enqueue
    from bgops.api.running import run, wait
    from bgops.api.steering import cancel, get, pause, resume, retry
    from bgops.handlers.batch import Batch
    from bgops.handlers.definition import handler
    from bgops.reconciler.definition import Reconciler
    from bgops.registry.definition import Registry
    from bgops.store.reports import Operation
else:
    _HOMES = {
        "Batch": "handlers.batch",
        "Operation": "store.reports",
        "Reconciler": "reconciler.definition",
        "Registry": "registry.definition",
        "enqueue": "api.enqueue",
        "handler": "handlers.definition",
        **dict.fromkeys(("run", "wait"), "api.running"),
        **dict.fromkeys(("cancel", "get", "pause", "resume", "retry"), "api.steering"),
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bgops' has no attribute {name!r}")
        return getattr(import_module(f"bgops.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Batch",
    "Conflict",
    "DatabaseError",
    "Error",
    "InvalidOption",
    "InvalidStatement",
    "NotFinished",
    "NotInstalled",
    "Operation",
    "Reconciler",
    "Refused",
    "Registry",
    "UnknownOperation",
    "cancel",
    "enqueue",
    "get",
    "handler",
    "pause",
    "resume",
    "retry",
    "run",
    "wait",
]
