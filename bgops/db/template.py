"""SQL with holes, which a batch fills in."""

from collections.abc import Sequence
from dataclasses import dataclass

# The condition that selects a batch's rows, and the first and last key of its range.
CONDITION, LOW, HIGH = 1, 2, 3


@dataclass(frozen=True)
class Template:
    """Pieces of text, with the number of a hole between each two. `bgops.statement.shape.template` makes one."""

    pieces: Sequence[str | int] = ()

    def fill(self, condition: str = "true", low: str = "", high: str = "") -> str:
        values = {CONDITION: condition, LOW: low, HIGH: high}
        return "".join(piece if isinstance(piece, str) else f"({values[piece]})" for piece in self.pieces)
