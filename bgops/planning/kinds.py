"""The one table from a stored kind and version to its class."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from bgops.errors import Conflict
from bgops.planning.steps import Step
from bgops.reconciler.sweep import SweepWork
from bgops.store.operations import Record
from bgops.stored import Versioned
from bgops.walkers.cascade import CascadeWalker
from bgops.walkers.key_ranges import KeyWalker
from bgops.walkers.protocol import Walker
from bgops.walkers.saved import SavedWalker
from bgops.walkers.staged import StagedWalker
from bgops.walkers.whole_table import WholeTableWalker
from bgops.work.cascade.work import CascadeWork
from bgops.work.handlers.work import HandlerWork
from bgops.work.protocol import Work
from bgops.work.restore.work import RestoreWork
from bgops.work.staged import StagedWork
from bgops.work.statement import StatementWork

T = TypeVar("T", bound=Versioned)

WALKERS: list[type[Walker]] = [KeyWalker, StagedWalker, CascadeWalker, SavedWalker, WholeTableWalker]
WORKS: list[type[Work]] = [StatementWork, StagedWork, CascadeWork, RestoreWork, HandlerWork, SweepWork]


class UnknownKind(Conflict):
    """A newer version of bgops stored the operation."""


def load_step(record: Record) -> Step:
    walker, work = load_walker(record.walker), _load(WORKS, record.work, "work")
    walker.open(record)
    return Step(walker, work, record.relation, record.family, method=record.method)


def load_walker(stored: Mapping[str, Any]) -> Walker:
    return _load(WALKERS, stored, "walker")


def _load(classes: Sequence[type[T]], stored: Mapping[str, Any], what: str) -> T:
    kind, version = stored["kind"], stored["version"]
    for cls in classes:
        if (cls.kind, cls.version) == (kind, version):
            return cls.from_json(stored)
    raise UnknownKind(f"this bgops is too old for the {what} {kind!r}, version {version}; upgrade bgops")
