"""Undoing an operation from its saved rows, reading those, and discarding them."""

from collections.abc import Iterator, Sequence

from bgops.config import Database
from bgops.db.catalog import find_table
from bgops.db.session import Connection, Session
from bgops.dry_run.findings import RowChange
from bgops.errors import Conflict, InvalidOption
from bgops.executor import statuses
from bgops.options import Options
from bgops.planning import kinds
from bgops.planning.queueing import Queued
from bgops.planning.tuning import tune
from bgops.statuses import Status
from bgops.store import control, identities, jobs, operations
from bgops.store.identities import Identity
from bgops.store.operations import Record
from bgops.text import some
from bgops.undo import store as saved
from bgops.undo import target
from bgops.undo.step import UndoStep
from bgops.undo.store import Summary
from bgops.undo.target import UndoTable


def begin(session: Session, operation: int, options: Options, database: Database, *, force: bool) -> Queued:
    """Queues the undo in the open transaction, or finds the one that exists."""
    original, earlier = _lock(session, operation)
    if earlier and earlier.status is Status.FINISHED:
        return Queued(earlier.id, False)
    _require_kept(session, operation, earlier)
    if not original.status.is_final:
        statuses.steer(session, operation, "cancel")
    # A batch that began before the pause may still be saving rows.
    jobs.lock_all(session, original)
    found, warnings = _targets(session, operation, force=force)
    if earlier and earlier.status is not Status.CANCELLED:
        saved.amend(session, earlier, force=force, allow=options.allow)
        return Queued(earlier.id, False, [*warnings, *tune(session, earlier.id, options.pacing, database)])
    undo = _insert(session, original, found, options, database, force=force)
    if earlier and not saved.take_over(session, operations.load(session, undo), earlier.id):
        raise Conflict(
            f"operation {earlier.id} undid a part of it and was cancelled, and is too old to say which part; read the "
            f"saved rows with bgops changes {operation}"
        )
    saved.set_undone_by(session, operation, undo)
    operations.note(session, operation, "undone", f"by operation {undo}")
    return Queued(undo, True, [*warnings, *tune(session, undo, options.pacing, database)])


def discard(connection: Connection, operation: int) -> None:
    with connection.transaction():
        _, undo = _lock(connection, operation)
        if undo and _is_under_way(undo):
            raise Conflict(
                f"operation {undo.id} is undoing it; let that finish, or run bgops cancel {undo.id} first"
            )
        saved.discard(connection, operation)
        operations.note(connection, operation, "saved rows discarded")
    control.free_saved_rows(connection)


def changes(connection: Connection, operation: int, table: str | None) -> Iterator[RowChange]:
    """Everything is checked before it returns, so a refusal comes before any row."""
    with connection.transaction(read_only=True):
        undo = operations.load(connection, operation).undone_by
        _require_kept(connection, operation, operations.load(connection, undo) if undo else None)
        name = None if table is None else _saved_name(connection, operation, table)
        _require_readable(
            [each for each in saved.summaries(connection, operation) if name in (None, each.table.name)]
        )
    return saved.changes(connection, operation, name)


def _lock(session: Session, operation: int) -> tuple[Record, Record | None]:
    """Returns the operation, which cannot go on until the transaction ends, and its undo if it has one."""
    operations.lock(session, operations.load(session, operation))
    undo = saved.find_record(session, operation, lock=True)["undone_by"]
    original = operations.load(session, operation)
    if original.status.goes_on:
        raise Conflict(f"operation {operation} is {original.status}; first run bgops pause {operation}")
    return original, operations.load(session, undo) if undo else None


def _is_under_way(undo: Record) -> bool:
    return undo.status.goes_on or undo.status is Status.PAUSED


def _require_kept(session: Session, operation: int, undo: Record | None) -> None:
    if why := saved.why_gone(
        operation, saved.find_record(session, operation), is_in_use=bool(undo and _is_under_way(undo))
    ):
        raise Conflict(f"{why}; only a backup has those values now")


def _targets(
    session: Session, operation: int, *, force: bool
) -> tuple[list[tuple[Summary, UndoTable]], list[str]]:
    """The tables that can be restored, and a warning about any that went with their schemas."""
    summaries = saved.summaries(session, operation)
    with session.rolled_back():
        looked_up = [(each, target.look_up(session, each.table, force=force)) for each in summaries]
    found = [(each, now) for each, now in looked_up if now]
    if summaries and not found:
        raise target.incompatibility(summaries[0].table, "its schema has been dropped")
    _require_readable([each for each, _ in found])
    if gone := list(dict.fromkeys(each.table.name for each, now in looked_up if now is None)):
        return found, [f"the rows of {some(gone)} are not restored, because their schema has been dropped"]
    return found, []


def _require_readable(summaries: Sequence[Summary]) -> None:
    for each in summaries:
        if not each.is_readable:
            raise Conflict(
                f"this role may not read all of {each.table.label}, or that table is gone, so it may not read its "
                "saved rows; use a role that can, or the owner of the schema bgops"
            )


def _saved_name(session: Session, operation: int, given: str) -> str:
    tables = {each.table.name: each.table.label for each in saved.summaries(session, operation)}
    named = [name for name, label in tables.items() if given in (name, label)]
    if not named and session.value("catalog.exists", name=given):
        named = [session.value("undo.describe", table=find_table(session, given).oid, tables=[])]
    if len(named) != 1:
        raise InvalidOption(
            f"--table must name one table with saved rows: {', '.join(named or tables) or 'there is none'}"
        )
    return named[0]


def _insert(
    session: Session,
    original: Record,
    found: Sequence[tuple[Summary, UndoTable]],
    options: Options,
    database: Database,
    *,
    force: bool,
) -> int:
    summaries, targets = [summary for summary, _ in found], [each for _, each in found]
    first = operations.load(session, original.id, step=1)
    step = UndoStep(
        text=f"undo of operation {original.id}",
        undoes=original.id,
        saved_rows=sum(each.rows for each in summaries),
        force=force,
        tables={each.table.label: each.table.name for each in summaries},
        is_ordered=len(summaries) > 1
        or any(each.steps > 1 or each.table.is_atomic or each.table.own_links for each in summaries),
    )
    # It goes by the original's own table, unless none of that one's rows were saved.
    label, relation, family = first.table_name, 0, list[int]()
    if found:
        summary, target = next((each for each in found if each[0].table.label == label), found[0])
        label, relation, family = summary.table.label, target.oid, list(target.family)
    undo, _ = operations.insert(
        session,
        name=None,
        table_name=label,
        relation=relation,
        family=family,
        writes=sorted({oid for each in targets for oid in each.family}),
        reads=[],
        handler=None,
        settings=first.settings,
        step_count=1,
        later_rows=0,
        request={"undoes": original.id, "allow": [*original.request.get("allow", ()), *options.allow]},
        options={},
        defaults=database.defaults,
        ordered=not options.unordered,
        after_ids=[],
    )
    kinds.store(session, undo, 1, step, table_name=label, family=family, is_compiled=True)
    # An identity keeps its outcome after its retention.
    identities.claim(session, Identity(None, f"undo {undo}", f"undo {undo}"), undo, None)
    return undo
