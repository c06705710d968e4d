"""Makes a batch's statement save the rows that it writes, for `--keep-undo`, or show them, for a dry run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bgops.db.quoting import identifier
from bgops.statement import returning, shape, tree
from bgops.statement.tree import Node
from bgops.steps import capture
from bgops.steps.capture import Write
from bgops.steps.saved_tables import SavedTable


@dataclass(frozen=True)
class Capture:
    """Both mappings are by the name of a write's WITH query."""

    tables: Mapping[str, SavedTable]
    returned: Mapping[str, Sequence[str]]  # the columns of the user's own RETURNING
    only_shows: bool

    def write(self, text: str) -> Write:
        saves: list[SavedTable] = []

        def outputs(name: str, write: Node) -> str:
            saves.append(self.tables[name])
            return capture.outputs(self.tables[name], identifier(tree.visible_name(write.relation)))

        def reading(queries: Sequence[str]) -> tuple[str, str]:
            return capture.collecting(list(zip(queries, saves, strict=True)), only_shows=self.only_shows)

        sql = shape.template(returning.extended(text, outputs, reading, self.returned))
        return Write(sql, returns_count=True, saves=saves)
