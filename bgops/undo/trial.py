"""Under `--keep-undo`, a step's first batch tries its own undo, to see what the triggers make of that."""

from collections.abc import Sequence

from bgops.db import routines
from bgops.db.deadline import DeadlineSession
from bgops.db.errors import REFUSED, ErrorKind, classify
from bgops.errors import DatabaseError
from bgops.steps.saved_tables import INSERT
from bgops.steps.watch import UNDO_GUARD, Observer, undo_refusal
from bgops.store.operations import Record
from bgops.undo import store
from bgops.undo.restorer import Altered, Restorer
from bgops.undo.targets import Targets


def try_undo(session: DeadlineSession, record: Record, statements: Sequence[int], observer: Observer) -> None:
    allowed = record.request.get("allow", ())
    if UNDO_GUARD in allowed:
        return
    targets = Targets()
    restorer, triggers = Restorer(session, record, observer, targets), []
    try:
        with session.connection.rolled_back():
            session.run("SET CONSTRAINTS ALL DEFERRED")
            slices = store.of_statements(session, record.id, statements)
            with session.paused() as connection:
                targets.read(connection, [each.table for each in slices], force=False)
            for unit in store.units(slices):
                segments = restorer.load(unit)
                triggers = [trigger for segment in segments for trigger in segment.target.triggers]
                restorer.undo(segments)
                # Only a trigger can have given a row that this transaction has inserted a child.
                if triggers and any(each.left_out and each.saved.verb == INSERT for each in segments):
                    raise Altered("other rows refer to it", [t for t in triggers if INSERT in t.verbs])
            restorer.finish()
        guilty, effect = restorer.kept_by, "keeps a row from being written back"
    except Altered as error:
        guilty, effect = list(error.triggers), f"interferes when a row is written back ({error})"
    except DatabaseError as error:
        if error.sqlstate == REFUSED or classify(error) in (
            ErrorKind.TRANSIENT,
            ErrorKind.LOCKED,
            ErrorKind.DEADLINE,
        ):
            raise
        # An error that no trigger has raised says nothing about the triggers.
        guilty, effect = (
            triggers if error.has_context else [],
            f"rejects a row that is written back (SQLSTATE {error.sqlstate})",
        )
    if guilty := routines.not_waived(guilty, UNDO_GUARD, allowed):
        raise undo_refusal(guilty, effect)
