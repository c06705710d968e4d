"""Stages an operation's rows: one statement that locks none of them, and that commits whole or not at all."""

from bgops.db.errors import ErrorKind, classify
from bgops.db.quoting import set_local
from bgops.db.session import BOOKKEEPING, Connection
from bgops.db.settings import EXACT_TEXT
from bgops.errors import DatabaseError
from bgops.executor import batch
from bgops.executor.stops import Failure, Stop
from bgops.options import Pacing
from bgops.store import jobs, staged
from bgops.store.operations import Record
from bgops.store.slots import Slot
from bgops.walkers.staged import StagedWalker

_FIXED_WIDTH = (
    "int8",
    "bigint",
    "integer",
    "smallint",
    "boolean",
    "uuid",
    "date",
    "tid",
    "xid",
    "double precision",
)


def is_needed(connection: Connection, record: Record) -> bool:
    """At the start, and again for rows that changed before their batch, once every job is done."""
    if not record.bounded:
        return True
    remaining = jobs.remaining(connection, record)
    return not remaining.pending and not remaining.waiting and staged.changed(connection, record).due > 0


def run(connection: Connection, slot: Slot, record: Record, walker: StagedWalker, pacing: Pacing) -> None:
    if record.bounded and walker.is_keyless and record.method == "snapshot":
        raise Stop(
            Failure(
                f"rows of {record.table_name} changed after the snapshot, and with no key they cannot be found again; "
                "cancel the operation, and run it with --again if the statement is safe to repeat"
            )
        )
    settings = {
        **batch.settings(record, slot, pacing.lock_timeout),
        **walker.planner_settings,
        "statement_timeout": 0,
    }
    with connection.transaction(settings):
        if "work_mem" not in record.settings:
            connection.rows("staged.raise_work_mem")
        if not staged.begin_round(connection, record):
            raise jobs.Lost
        with connection.interruptible():
            listing, *unfiltered = walker.listings(connection, record, pacing.largest_batch)
        try:
            with connection.atomic():
                rows = _stage(connection, record, walker, listing)
        except DatabaseError as error:
            # A row can make the filter itself fail. Batches narrow that down to its key, so list every row for them.
            if classify(error) is not ErrorKind.BAD_ROW or not unfiltered:
                raise
            rows = _stage(connection, record, walker, unfiltered[0])
        weight = walker.weight(connection, record.staged_rows + 1, record.staged_rows + rows)
        same = connection.run(f"SELECT {walker.unchanged(record.relation)} AS same").rows[0]["same"]
        batch.require_same_table(same, record)
        # So much work must not be thrown away because another session has the operation's row for a moment.
        connection.run(set_local({**BOOKKEEPING, "lock_timeout": "8s"}))
        key_names = [column.name for column in walker.columns if not walker.is_keyless]
        if not staged.finish_round(connection, record, slot.id, rows, weight, key_names):
            raise jobs.Lost


def _stage(connection: Connection, record: Record, walker: StagedWalker, listing: str) -> int:
    settings = record.settings
    prints_exactly = (
        settings["datestyle"].upper().startswith("ISO") and int(settings["extra_float_digits"]) > 0
    )
    with connection.interruptible():
        return staged.stage(
            connection,
            record,
            listing,
            [column.name for column in walker.staged],
            wide=[column.name for column in walker.staged if column.type not in _FIXED_WIDTH],
            sources=walker.sources,
            exact_text=None if prints_exactly else set_local(EXACT_TEXT),
        )
