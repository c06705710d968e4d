"""The keys that an operation has not done, as conditions that can be added to its statement."""

from dataclasses import replace

from bgops.db.errors import is_permanent
from bgops.db.session import BOOKKEEPING, Connection
from bgops.errors import DatabaseError
from bgops.planning.kinds import UnknownKind, load_step
from bgops.store import jobs, operations
from bgops.walkers.key_ranges import KeyWalker


def keys_left(connection: Connection, operation: int) -> list[str]:
    """The conditions keep the order in which the keys were walked, even if the table now sorts differently."""
    record = operations.load(connection, operation)
    try:
        walker = load_step(record).walker
        if not isinstance(walker, KeyWalker):
            return []
        with connection.transaction({**record.settings, **BOOKKEEPING}, read_only=True):
            was = connection.rows("operations.recorded_key", table=walker.table, **record.where)
            columns = [
                replace(column, name=row["name"], collation=row["collation"], own_collation=False)
                if row["collation"]
                else replace(column, name=row["name"])
                for column, row in zip(walker.columns, was, strict=False)
            ]
            walker = replace(walker, columns=columns or walker.columns)
            spans = jobs.ranges_left(connection, record)
            return [condition for span in spans for condition in walker.conditions(connection, span)]
    except UnknownKind:
        return []
    except DatabaseError as error:
        if not is_permanent(error):
            raise
        return []
