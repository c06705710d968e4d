"""A reconciler's validated definition, in the form that the rest of bgops uses."""

from dataclasses import dataclass

from bgops.store import marks


@dataclass(frozen=True)
class ReconcilerSpec:
    name: str
    table: str  # as SQL
    key: tuple[str, ...]
    expected: str
    swept: str  # the key column along which a sweep goes
    owner: tuple[str, ...] | None  # the parts of the name of the column that owns its values

    @property
    def target(self) -> str:
        """The name under which its marks and sweeps are stored."""
        return marks.reconciler_target(self.name)
