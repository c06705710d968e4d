"""`bgops run --dry-run`: plans a request as `run` would, and has each step try a few batches and roll them back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bgops.config import Database
from bgops.db.errors import REFUSED, is_permanent, with_hint
from bgops.db.session import Connection, Session
from bgops.db.settings import for_reading
from bgops.dry_run.bench import Bench
from bgops.dry_run.findings import Findings, Problem, combined
from bgops.errors import DatabaseError, InvalidOption, Refused
from bgops.options import Options
from bgops.planning import parts, scripts
from bgops.planning import plan as planning
from bgops.planning.plan import Plan
from bgops.planning.requests import Request, Script
from bgops.steps.protocol import Code
from bgops.steps.stops import TriggerWrites

_SECONDS = 8.0
_MOST_SCHEMAS = 3


@dataclass(frozen=True)
class Prepared:
    plans: list[Plan]
    shared: Mapping[str, str]
    scale: float  # how many times as many steps there are in all
    warnings: list[str]
    options: Options
    database: Database


def prepare(
    connection: Connection, request: Request | Script, options: Options, database: Database
) -> Prepared:
    """In a transaction that is rolled back."""
    shared, every = planning.enter(connection, options), parts.of(connection, request, options)
    schemas = list(dict.fromkeys(part.schema for part in every))
    chosen = {schemas[len(schemas) * n // _MOST_SCHEMAS] for n in range(_MOST_SCHEMAS)}
    tried = [part for part in every if part.schema in chosen]
    plans = scripts.make_all(connection, tried, shared, options, database, shows_rows=True)
    if (handler := plans[0].step.requires) and "outside-effects" not in options.allow:
        raise InvalidOption(
            f"a dry run really calls the handler {handler}, and cannot take back what that does outside the database, "
            "such as sending mail; give --allow outside-effects to accept that, or try it with --canary"
        )
    return Prepared(plans, shared, len(every) / len(tried), planning.warnings_of(plans), options, database)


def run(connection: Connection, prepared: Prepared, code: Code, sample: int) -> Findings:
    plans, found = prepared.plans, []
    for place, plan in enumerate(plans):
        findings = _try_as_it_would_run(connection, prepared, plan, code, sample)
        earlier = [each for each in plans[:place] if each.schema == plan.schema]
        is_untried = findings.unknown and not findings.batches and not findings.errors
        if earlier and plan.step.method and not is_untried and _may_depend_on(connection, plan, earlier):
            which = f"line {plan.line}" if plan.lines else f"statement {len(earlier) + 1}"
            findings = _without_conclusions(findings, which)
        found.append(findings)

    whole = combined(found, prepared.scale, is_script=len(plans) > len({plan.schema for plan in plans}))
    if prepared.scale > 1:
        whole.unknown.append(
            f"only {_MOST_SCHEMAS} schemas were tried, and the others are taken to be like them"
        )
    if prepared.options.keep_undo:
        whole.unknown.append("the estimates leave out the rows that --keep-undo would save")
    return whole


def _try_as_it_would_run(
    connection: Connection, prepared: Prepared, plan: Plan, code: Code, sample: int
) -> Findings:
    """As in a real run, a step is compiled again once its triggers are seen to write what it reads."""
    settings, seconds = {**prepared.shared, **plan.settings}, _SECONDS / len(prepared.plans)
    options = prepared.options
    while True:
        try:
            return _try(
                plan,
                Bench(
                    connection, plan.table, settings, plan.pacing, code=code, sample=sample, seconds=seconds
                ),
            )
        except TriggerWrites as seen:
            options = replace(options, trigger_writes={**options.trigger_writes, **seen.tables})
        try:
            with connection.transaction(for_reading(prepared.shared), read_only=True):
                plan = planning.make(
                    connection, plan.part, prepared.shared, options, prepared.database, shows_rows=True
                )
        except Refused as refusal:
            return Findings(errors=[Problem(plan.table.label, (), REFUSED, str(refusal))])


def _try(plan: Plan, bench: Bench) -> Findings:
    try:
        if reasons := [row["reason"] for query in plan.step.obstacles for row in bench.ask(query, 0.2) or ()]:
            return Findings(errors=[Problem(plan.table.label, (), REFUSED, reasons[0])])
        return plan.step.try_out(bench)
    except DatabaseError as error:
        if not is_permanent(error):
            raise
        return Findings(errors=[Problem(plan.table.label, (), error.sqlstate, with_hint(error))])
    finally:
        plan.step.close()


def _may_depend_on(session: Session, plan: Plan, earlier: Sequence[Plan]) -> bool:
    """Whether the earlier steps could change what this one does. Triggers and functions may touch any table."""
    if any(each.compiled.functions or each.step.side_effects for each in (plan, *earlier)):
        return True
    written = [oid for each in earlier for oid in each.compiled.writes]
    used = [table.oid for table in plan.step.dependencies.tables]
    return bool(session.value("catalog.are_related", tables=written, others=[*used, *plan.compiled.family]))


def _without_conclusions(findings: Findings, which: str) -> Findings:
    """The step was tried on the rows as they are now, so neither its errors nor its counts say what it will do."""
    note = f"what {which} would do cannot be told, as it was tried without what the earlier ones would write"
    if findings.errors:
        note += f"; on the rows as they are now, it fails with: {findings.errors[0].error}"
    return Findings(samples=findings.samples, batches=findings.batches, unknown=[note])
