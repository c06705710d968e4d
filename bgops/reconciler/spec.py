"""What a user has said about a reconciler, checked, as the rest of bgops reads it."""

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
        """What its marks and its sweeps are filed under."""
        return marks.reconciler_target(self.name)
