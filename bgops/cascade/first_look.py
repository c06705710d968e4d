"""Before a cascade's first batch, deletes a few rows of each table that has triggers, and rolls that back.

A parent's triggers would otherwise first be seen when its children have long been deleted.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bgops.batches import body, transaction
from bgops.cascade.batch import CascadeBatches
from bgops.cascade.listing import Listing
from bgops.cascade.sampling import SampledRoots, as_staged
from bgops.cascade.writing import KeptRow
from bgops.db import routines
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import REFUSED, ErrorKind, classify
from bgops.db.keys import Range
from bgops.db.routines import Text
from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.staging.sampling import SampledRows
from bgops.steps.protocol import Worker
from bgops.steps.stops import Again, Failed
from bgops.steps.watch import UNDO_GUARD, undo_refusal

_ROWS_TRIED, _MOST_ROWS_UNDER_THEM = 3, 5000
_ATTEMPTS = 5


def try_triggers(worker: Worker, step: CascadeBatches, tables: Sequence[int]) -> None:
    graph, context = step.graph, step.context
    # A row is updated when its parent is deleted.
    wanted = {*tables, *(link.parent for link in graph.links if link.updates and link.child in tables)}
    step.sampled_roots, step.context = (
        SampledRoots(),
        replace(context, batch_size=lambda: _MOST_ROWS_UNDER_THEM),
    )
    try:
        for table in (each for group in reversed(graph.groups) for each in group if each in wanted):
            if not _try_table(worker, step, table):
                with worker.connection.transaction(step.record.settings):
                    _judge_by_source(worker.connection, step, table)
    except DatabaseError as error:
        raise Failed(error) from None
    finally:
        step.sampled_roots, step.sample, step.context = None, None, context


def _try_table(worker: Worker, step: CascadeBatches, table: int) -> bool:
    """Returns False if its rows could not be tried, as when too much lies under them."""
    connection = worker.connection
    select = Listing(step.graph, step.rows.listing.fill()).ids_of(table)
    for _ in range(_ATTEMPTS):
        allowance = worker.wait_for_allowance()
        settings = transaction.settings(step.record, worker.slot, allowance.lock_timeout)
        try:
            with suppress(Again), connection.transaction(settings), connection.rolled_back():
                ids = connection.run(f"SELECT ARRAY({select} LIMIT {_ROWS_TRIED}) AS ids").rows[0]["ids"]
                timed = DeadlineSession(connection, allowance.deadline)
                step.sample = sample = SampledRows(as_staged(timed, step, table, ids))
                if rows := len(sample.sample):
                    chunk = step.next_chunk(timed, Range(("0",), (str(rows),)), rows)
                    body.write(step, timed, chunk, step.select(timed, chunk.span))
                return True
        except KeptRow as kept:
            if worker.pacer.pacing.skip_errors:
                break
            raise DatabaseError(str(kept), REFUSED) from None
        except DatabaseError as error:
            if error.sqlstate == REFUSED or classify(error) in (ErrorKind.TRANSIENT, ErrorKind.LOCKED):
                raise
            break
    return False


def _judge_by_source(session: Session, step: CascadeBatches, table: int) -> None:
    if suspect := next((each for each in step.suspects if each.table == table), None):
        raise DatabaseError(suspect.refusal, REFUSED)
    if not (step.watch and step.watch.keeps_undo):
        return
    restored, guilty = routines.names_of(session, step.oids), []
    for trigger in routines.triggers(session, [step.oids[table]]):
        if set(trigger.verbs) != {"UPDATE"} and not trigger.is_waived(UNDO_GUARD, step.watch.allowed):
            text = Text.of_triggers(session, [trigger])
            guilty += [trigger] if text.may_change_rows or text.writes(restored) else []
    if guilty:
        raise undo_refusal(guilty, "may change other rows")
