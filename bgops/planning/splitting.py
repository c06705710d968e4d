"""Plans a transaction's statements again, as several steps, once it has missed its deadline."""

from dataclasses import replace

from bgops.config import Database
from bgops.db.session import Session
from bgops.ddl import changes
from bgops.ddl.as_written import TransactionStep
from bgops.ddl.changes import Written
from bgops.options import Options
from bgops.planning import files
from bgops.planning.parts import File, Part
from bgops.planning.plan import Plan
from bgops.steps.protocol import Step

# The file has passed its guards, and its tables were small then. The deadline still applies.
_WAIVED = ("late-writes", "blocking", "no-where")


def as_steps(session: Session, step: Step) -> list[Plan]:
    assert isinstance(step, TransactionStep)
    record, found = step.record, []
    for item in step.items:
        parts = changes.read([Written(item.line, f"the statement at line {item.line}", item.sql)])
        for place, (part, own_id) in enumerate(zip(parts, item.changes, strict=True)):
            found.append(
                replace(part, id=own_id, settings=item.settings, is_bound=item.is_bound and not place)
            )
    options = Options.from_stored(record.request, record.name, record.options)
    waived = replace(options, allow=(*options.allow, *_WAIVED))
    planner = files.Planner(session, record.settings, waived, Database(), may_lock=False)
    plans = planner.plans(Part(File(found)), as_steps=True)
    path = {"search_path": record.settings["search_path"]}
    return [replace(each, schema=record.schema, settings={**path, **each.settings}) for each in plans]
