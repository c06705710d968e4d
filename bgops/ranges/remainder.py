"""The keys that an operation has not done, as conditions that can be added to its statement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bgops.db.errors import is_permanent
from bgops.db.keys import KeyColumn
from bgops.db.quoting import literal
from bgops.db.session import BOOKKEEPING, Connection, Row
from bgops.errors import DatabaseError
from bgops.steps.key_walk import KeyWalker
from bgops.store import jobs
from bgops.store.operations import Record


@dataclass(frozen=True)
class _ReorderedEnum(KeyColumn):
    """Compares each label's place in the earlier order. A label that was not in that order matches nothing."""

    labels: Sequence[str]

    def reference(self, qualifier: str) -> str:
        return self._place(super().reference(qualifier))

    def constant(self, value: str) -> str:
        return self._place(literal(value))

    def _place(self, label: str) -> str:
        return f"array_position({literal(list(self.labels))}::text[], {label}::text)"


def keys_left(connection: Connection, record: Record, walker: KeyWalker) -> list[str]:
    """The conditions keep the order in which the keys were walked, even if the table now sorts differently."""
    try:
        with connection.transaction({**record.settings, **BOOKKEEPING}, read_only=True):
            was = connection.rows("operations.recorded_key", table=walker.table, **record.where)
            columns = [_as_walked(column, row) for column, row in zip(walker.columns, was, strict=False)]
            walker = replace(walker, columns=columns or walker.columns)
            spans = jobs.ranges_left(connection, record)
            return [condition for span in spans for condition in walker.conditions(connection, span)]
    except DatabaseError as error:
        if not is_permanent(error):
            raise
        return []


def _as_walked(column: KeyColumn, recorded: Row) -> KeyColumn:
    column = replace(column, name=recorded["name"])
    if recorded["collation"]:
        return replace(column, collation=recorded["collation"], own_collation=False)
    earlier, present = recorded["earlier_labels"], recorded["labels"] or ()
    if earlier and earlier != [label for label in present if label in earlier]:
        return _ReorderedEnum(**vars(replace(column, is_domain=False)), labels=earlier)
    return column
