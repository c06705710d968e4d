"""The one way from a request's parts to its plans."""

from collections.abc import Mapping, Sequence

from bgops.config import Database
from bgops.db.session import Session
from bgops.options import Options
from bgops.planning import files, plan
from bgops.planning.corrections import Correction
from bgops.planning.parts import File, Part
from bgops.planning.plan import Plan
from bgops.planning.requests import Subject


def make_all(
    session: Session,
    parts: Sequence[Part],
    shared: Mapping[str, str],
    options: Options,
    database: Database,
    whole: Subject | None = None,
    *,
    shows_rows: bool = False,
    may_lock: bool = True,
    correction: Correction | None = None,
) -> list[Plan]:
    """`whole` is what `parts.subject` gave, if it was asked. With a correction, what is done gets no plan."""

    def done(part: Part) -> set[str]:
        return correction.done.get(part.schema, set()) if correction else set()

    if is_file(parts):
        own = correction.record.id if correction else 0
        planner = files.Planner(session, shared, options, database, may_lock, shows_rows, own)
        plans = [each for part in parts for each in planner.plans(part, done(part))]
    else:
        left = [part for part in parts if not done(part).intersection(part.changes)]
        plans = plan.make_each(
            session, left, shared, options, database, whole if left == parts else None, shows_rows=shows_rows
        )
    if correction and (correction.has_leftovers or not plans):
        last_line = max((each.line or 1 for each in plans), default=1)
        plans.append(files.closing(parts[-1], shared, options, last_line))
    return plans


def is_file(parts: Sequence[Part]) -> bool:
    return isinstance(parts[0].request, File)
