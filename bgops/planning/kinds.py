"""The one table of the kinds of step: the class that each is stored from, and how it is compiled again."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from bgops.cascade.step import CascadeStep
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.ddl.as_written import TransactionStep
from bgops.ddl.index import IndexStep
from bgops.ddl.pending import PendingStatement
from bgops.ddl.twins import IndexTwins, SwapStep, ValidateTwins
from bgops.ddl.validate import ValidateStep
from bgops.handlers.step import HandlerStep
from bgops.options import Options
from bgops.ranges.statement import RangeStatement
from bgops.reconciler.sweep import SweepStep
from bgops.staging.statement import StagedStatement
from bgops.steps.protocol import Fixed, Step
from bgops.store.operations import Record
from bgops.stored import from_fields, to_fields
from bgops.undo import trial
from bgops.undo.step import UndoStep

if TYPE_CHECKING:
    from bgops.analysis.compiled import Compiled

# Each module has a function `again`. They are imported only when needed, because the parser is slow to load. A kind
# that has none looks at the catalog as it runs.
KINDS: dict[type[Step], str | None] = {
    RangeStatement: "bgops.planning.statements",
    StagedStatement: "bgops.planning.statements",
    CascadeStep: "bgops.planning.statements",
    HandlerStep: "bgops.handlers.compiling",
    SweepStep: "bgops.reconciler.compiling",
    PendingStatement: "bgops.planning.statements",
    UndoStep: None,
    TransactionStep: None,
    IndexStep: None,
    ValidateStep: None,
    IndexTwins: None,
    ValidateTwins: None,
    SwapStep: None,
}


def load(record: Record) -> Step:
    (cls,) = (each for each in KINDS if each.kind == record.kind)
    return attached(from_fields(cls, {**record.definition, "text": record.statement}), record)


def attached(step: Step, record: Record) -> Step:
    step.record, step.try_undo = record, trial.try_undo
    return step


def store(
    session: Session,
    operation: int,
    number: int,
    step: Step,
    *,
    table_name: str,
    is_compiled: bool,
    table: tuple[str, str] | None = None,
    family: Sequence[int] = (),
    schema: str | None = None,
    settings: Mapping[str, str] | None = None,
    later_rows: int = 0,
    line: int | None = None,
    changes: Sequence[str] = (),
) -> None:
    """Adds a step, or replaces the one that has its number. Unless `is_compiled`, it is compiled when it starts."""
    definition = to_fields(step)
    session.rows(
        "steps.store",
        id=operation,
        number=number,
        kind=step.kind,
        statement=definition.pop("text"),
        definition=definition,
        method=step.method,
        is_ordered=step.is_ordered,
        relations=[mention.oid for mention in step.dependencies.mentions],
        is_compiled=is_compiled,
        table_name=table_name,
        full_name=table and identifier(*table),
        family=family,
        schema=schema,
        settings=settings or {},
        later_rows=later_rows,
        line=line,
        changes=changes,
    )
    if is_compiled and step.uses_time:
        session.rows("steps.fix_filter_time", id=operation)


def compile_again(session: Session, step: Step, options: Options, fixed: Fixed | None) -> "Compiled":
    module = KINDS[type(step)]
    assert module, "a step that depends on no table is never out of date"
    compiled: Compiled = import_module(module).again(session, step, options, fixed)
    return compiled
