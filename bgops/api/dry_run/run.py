"""Plans a request as `run` would, and tries its steps."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from bgops.api.dry_run import cascades, steps
from bgops.api.dry_run.bench import Bench
from bgops.api.dry_run.findings import Findings, Problem, combined
from bgops.config import Database
from bgops.db.errors import is_permanent, with_hint
from bgops.db.session import Connection
from bgops.errors import DatabaseError
from bgops.log import Log
from bgops.options import Options
from bgops.planning import parts
from bgops.planning import plan as planning
from bgops.planning.plan import Plan
from bgops.planning.requests import Request, Script
from bgops.store.operations import Record
from bgops.work.protocol import Code, Work, WorkContext

_SECONDS = 8.0
_MOST_SCHEMAS = 3


@dataclass(frozen=True)
class Prepared:
    steps: list[tuple[Plan, Work]]  # each with the work that shows its rows
    shared: Mapping[str, str]
    scale: float  # how many times as many steps there are in all
    warnings: list[str]
    keeps_undo: bool


def prepare(
    connection: Connection, request: Request | Script, options: Options, database: Database
) -> Prepared:
    """In a transaction that only reads."""
    shared, every = planning.enter(connection, options), parts.of(connection, request, options)
    schemas = list(dict.fromkeys(part.schema for part in every))
    chosen = {schemas[len(schemas) * n // _MOST_SCHEMAS] for n in range(_MOST_SCHEMAS)}
    tried = [part for part in every if part.schema in chosen]
    plans, found = planning.make_all(connection, tried, shared, options, database), []
    for part, plan in zip(tried, plans, strict=True):
        with part.entered(connection, shared):
            showing = plan.compiled.for_dry_run() if plan.compiled.for_dry_run else plan.compiled
        found.append((plan, replace(showing.step.work, tables=plan.step.work.tables)))
    return Prepared(
        found, shared, len(every) / len(tried), planning.warnings_of(plans), bool(options.keep_undo)
    )


def run(connection: Connection, prepared: Prepared, database: Database, code: Code, sample: int) -> Findings:
    found = []
    for plan, showing in prepared.steps:
        settings = {**prepared.shared, **plan.settings}
        bench = Bench(connection, settings, plan.pacing, _SECONDS / len(prepared.steps))
        context = WorkContext(
            connection,
            _record(plan, settings),
            plan.step.walker,
            database,
            Log(database.name),
            code,
            lambda: 0,
        )
        try:
            if plan.compiled.is_cascade:
                found.append(cascades.try_cascade(bench, plan, showing))
            else:
                found.append(steps.try_step(bench, plan, showing, context, sample))
        except DatabaseError as error:
            if not is_permanent(error):
                raise
            found.append(Findings(errors=[Problem(plan.table.label, (), error.sqlstate, with_hint(error))]))
    is_script = len(prepared.steps) > len({plan.schema for plan, _ in prepared.steps})
    whole = combined(found, prepared.scale, is_script=is_script)
    if prepared.scale > 1:
        whole.unknown.append(
            f"only {_MOST_SCHEMAS} schemas were tried, and the others are taken to be like them"
        )
    if is_script:
        whole.unknown.append(
            "each statement was tried on the rows as they are now, without what earlier ones would write"
        )
    if prepared.keeps_undo:
        whole.unknown.append("the estimates leave out the rows that --keep-undo would save")
    return whole


def _record(plan: Plan, settings: Mapping[str, str]) -> Record:
    """Stands for an operation that does not exist."""
    blank: dict[str, Any] = dict.fromkeys((each.name for each in fields(Record)), 0)
    return replace(Record(**blank), table_name=plan.table.label, family=plan.step.family, settings=settings)
