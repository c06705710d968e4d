"""A registry's validated definition, in the form that the rest of bgops uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bgops.db.quoting import identifier
from bgops.errors import InvalidOption
from bgops.registry.table import KeyType
from bgops.store import marks


@dataclass(frozen=True)
class Followed:
    table: str
    key: str
    id: str


@dataclass(frozen=True)
class RegistrySpec:
    """Periods are in seconds, and infinite where there is none."""

    name: str
    parts: tuple[str, ...]  # of its table's name
    key_type: KeyType
    source: tuple[str, ...] | None
    capacity: int
    timeout: float
    sync_every: float
    verify_every: float
    sync: Callable[[Any], object] | None = None
    verify: Callable[[Any], object] | None = None
    followed: tuple[Followed, ...] = ()

    @property
    def table(self) -> str:
        return identifier(*self.parts)

    @property
    def target(self) -> str:
        """The name of its pool, which is also the target of its marks."""
        return marks.registry_target(self.name)

    def require_sync(self) -> None:
        if self.sync is None:
            raise InvalidOption(f"the registry {self.name} has no sync function; decorate one with its .sync")
