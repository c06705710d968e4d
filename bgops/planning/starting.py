"""Gives a slot its step, compiled against the tables as they are now.

Until a step has committed work, it is compiled afresh and may take another method. After that it must keep what
`Step.fixed` lists, and the columns that its statement names. Any other change to its tables is passed over.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bgops.db.catalog import is_schema_dropped
from bgops.db.session import LOCAL_BOOKKEEPING, Connection, Session
from bgops.ddl.pending import PendingStatement
from bgops.errors import Conflict, DatabaseError, Denied, Refused
from bgops.options import Options
from bgops.planning import kinds
from bgops.steps.dependencies import Mention
from bgops.steps.protocol import Step
from bgops.steps.stops import Failed, Failure, SchemaChanged, Stop
from bgops.store import jobs, operations, slots, steps
from bgops.store.operations import Record
from bgops.store.slots import Slot
from bgops.text import some
from bgops.waits import RECHECK, Hold, WaitKind

if TYPE_CHECKING:
    from bgops.analysis.compiled import Compiled

# The first compilation loads the parser while its transaction is open.
SETTINGS = {
    **LOCAL_BOOKKEEPING,
    "lock_timeout": "200ms",
    "statement_timeout": "80s",
    "idle_in_transaction_session_timeout": "30s",
}
_REPLY_TIMEOUT = 90.0


class _TablesChanged(Conflict):
    def __init__(self, cause: str) -> None:
        super().__init__(f"it cannot go on with the tables as they are now: {cause}")


@dataclass(frozen=True)
class _Recompiled:
    compiled: "Compiled"
    changes: list[str]
    had_committed: bool
    restarts: bool  # whether its cursors and staged rows are given up
    keeps_range: bool


def start(connection: Connection, record: Record, slot: Slot) -> Step | None:
    """Returns None if the step is skipped, because its schema was dropped."""
    connection.reply_timeout = max(connection.reply_timeout, _REPLY_TIMEOUT)
    try:
        step = kinds.load(record)
        with connection.transaction(record.settings, SETTINGS, {"application_name": slot.tag}):
            if is_dropped(connection, step):
                _lock(connection, record, slot)
                steps.skip(connection, record)
                return None
            if record.progress.get("must_split"):
                _split(connection, step, slot)
                connection.run("COMMIT")
                raise SchemaChanged
            if _sign(connection, step):
                return step
            with connection.rolled_back():
                again = _compile(connection, step)
            step = _store(connection, step, again, slot)
            is_signed = _sign(connection, step)
    except Denied as denied:
        raise Stop(Hold(WaitKind.RIGHTS, str(denied), seconds=2 * RECHECK)) from None
    except _TablesChanged as refusal:
        raise Stop(Failure(str(refusal), fix="Change that back")) from None
    except Refused as refusal:
        raise Stop(Failure(str(refusal), fix=None)) from None
    except DatabaseError as error:
        raise Failed(error) from None
    if not is_signed:
        raise SchemaChanged
    return step


def _split(session: Session, step: Step, slot: Slot) -> None:
    # The parser is slow to load.
    from bgops.planning import splitting, storing

    plans = splitting.as_steps(session, step)
    _lock(session, step.record, slot)
    storing.split(session, step.record, plans)


def as_it_would_start(session: Session, record: Record) -> Step | None:
    """The same, but it stores nothing, and raises what would fail the operation. It needs the step's settings."""
    step = kinds.load(record)
    if is_dropped(session, step):
        return None
    is_early = isinstance(step, PendingStatement) and record.step > operations.load(session, record.id).step
    if is_early or _sign(session, step):
        return step
    with session.rolled_back():
        fresh = _compile(session, step).compiled.step
    fresh.record = record
    return fresh


def is_dropped(session: Session, step: Step) -> bool:
    """Whether the schema that --schemas gave the step is gone."""
    schema = step.record.schema
    tables = {oid: each.relname for oid, each in _named(step) if each.schema == schema}
    if not step.dependencies.mentions:
        tables = dict.fromkeys(step.record.family, "")
    return schema is not None and is_schema_dropped(session, schema, tables)


def _named(step: Step) -> Iterator[tuple[int, Mention]]:
    """The tables that the step names, each with its OID. Only an operation that has not ended has `relations`."""
    mentions = step.dependencies.mentions
    return zip(step.record.relations or [each.oid for each in mentions], mentions, strict=True)


def _sign(session: Session, step: Step) -> bool:
    """Returns False if the step must be compiled first."""
    is_compiled = (step.record.compilation and not step.is_outdated) or kinds.KINDS[type(step)] is None
    if is_compiled and (signature := step.dependencies.sign(session, step.record.settings["search_path"])):
        step.signature = signature
        return True
    return False


def _compile(session: Session, step: Step) -> _Recompiled:
    record, before = step.record, step.fixed
    changes = step.dependencies.changes(session)
    if step.is_outdated:
        changes += [
            f"a trigger or function writes {name}" for name in record.request.get("trigger_writes", ())
        ]
    has_committed = record.step == operations.load(session, record.id).step and _has_committed(session, step)
    _require_same_tables(session, step)
    options = Options.from_stored(record.request, record.name, record.options)
    try:
        compiled = kinds.compile_again(session, step, options, before if has_committed else None)
    except Denied:
        raise
    except Refused as refusal:
        if not changes:
            raise
        raise _TablesChanged(_because(changes, str(refusal))) from None
    # No lock has kept a name from passing to another table meanwhile.
    _require_same_tables(session, step)

    was, now, after = step.dependencies, compiled.step.dependencies, compiled.step.fixed
    if lost := next(was.lost_columns(now), None):
        raise _TablesChanged(lost)
    key = [column.name for column in (*before.key, *before.range_key)]
    altered_key = list(was.altered_columns(now, before.table or "", key))
    altered = [
        change
        for each in was.mentions
        for change in was.altered_columns(now, each.name, [*each.columns, *each.by_position])
    ]
    if has_committed and (altered_key or altered):
        raise _TablesChanged([*altered_key, *altered][0])
    difference = before.difference(after)
    if has_committed and difference and not (after.is_repeatable and before.method != "snapshot"):
        raise _TablesChanged(_because(changes, difference))
    has_same_range = before.table == after.table and before.has_range_key(after) and not altered_key
    restarts = bool(difference or altered_key or altered) or (step.is_outdated and not has_committed)
    return _Recompiled(compiled, changes, has_committed, restarts, has_same_range)


def _has_committed(session: Session, step: Step) -> bool:
    """Triggers show what they do only once a row matches, which can be many batches from the start."""
    return jobs.step_has_committed(
        session, step.record, counts_idle=not (step.is_outdated and step.requires is None)
    )


def _require_same_tables(session: Session, step: Step) -> None:
    if replaced := next(_replaced_tables(session, step), None):
        raise _TablesChanged(replaced)


def _replaced_tables(session: Session, step: Step) -> Iterator[str]:
    """A name must mean the table that it meant at first. A view may be made again, as it has no rows of its own."""
    for oid, mention in _named(step):
        found, was = session.row("catalog.table", name=mention.name), step.dependencies.state(mention.name)
        place = found and (found["schema"], found["name"])
        if found and (
            found["oid"] == oid or (was and was.is_view and place == (mention.schema, mention.relname))
        ):
            continue
        name = f"{mention.schema}.{mention.relname}"
        if (present := session.value("catalog.topmost", tables=[oid])) is None:
            yield f"the table {name} was {'replaced' if place == (mention.schema, mention.relname) else 'dropped'}"
        elif found and was and present == was.name:
            yield f"{mention.name} now means a table in the schema {found['schema']}, and no longer {name}"
        else:
            yield f"the table {name} was renamed to {present}{', and replaced' if found else ''}"


def _because(changes: list[str], effect: str) -> str:
    return f"{some(changes)}, and as a result: {effect}" if changes else effect


def _lock(session: Session, record: Record, slot: Slot) -> None:
    row = operations.lock(session, record)
    if row is None or not row["running"] or row["step"] != record.step or not slots.exists(session, slot):
        raise jobs.Lost


def _store(session: Session, earlier: Step, again: _Recompiled, slot: Slot) -> Step:
    compiled = again.compiled
    step: Step = compiled.step
    _lock(session, earlier.record, slot)
    jobs.lock_all(session, earlier.record)
    step.record = record = operations.load(session, earlier.record.id)
    # Another slot may have compiled it meanwhile, or committed the first batch.
    if (
        record.compilation != earlier.record.compilation
        or _has_committed(session, earlier) != again.had_committed
    ):
        raise SchemaChanged
    if again.restarts:
        steps.restart(session, record, keeps_range=again.keeps_range, slot=slot.id)
    else:
        step.continue_from(session, earlier)
    table = compiled.table
    kinds.store(
        session,
        record.id,
        record.step,
        step,
        table_name=record.table_name if earlier.fixed.table == step.fixed.table else table.label,
        table=(table.schema, table.name),
        family=compiled.family,
        is_compiled=True,
    )
    steps.amend(session, record, {}, table.oid, compiled.writes, compiled.reads_tables)
    if again.changes:
        operations.note(session, record.id, "compiled again", some(again.changes), routine=True)
    return kinds.attached(step, operations.load(session, record.id))
