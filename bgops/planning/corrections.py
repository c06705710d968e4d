"""Recognises a script that is an earlier, failed one with a correction, so that its finished steps are not repeated."""

import json
from collections.abc import Mapping, Sequence

from bgops.db.session import Session
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning import storing
from bgops.planning.plan import Plan
from bgops.statement import shape
from bgops.statuses import Status
from bgops.store import identities, operations, steps
from bgops.store.identities import Identity


def continued(session: Session, plans: Sequence[Plan], identity: Identity, options: Options) -> int | None:
    """Gives that operation the corrected steps, and returns its id. Returns None if the script is new work."""
    for earlier in steps.unfinished_scripts(session, plans[0].table.sql_name):
        old = earlier["steps"]
        same = 0
        while same < min(len(old), len(plans)) and _is_same(old[same], plans[same]):
            same += 1
        record = operations.load(session, earlier["id"])
        if not any(each["has_changed"] for each in old[: min(same, record.step - 1)]) or same == len(plans):
            continue
        if record.status is Status.CANCELLED and options.again:
            continue
        opening = f"the first statements of this script were done by operation {record.id}"
        if record.status is Status.CANCELLED:
            raise Conflict(
                f"{opening}, which was cancelled; leave them out, or give --again to do them once more"
            )
        way_out = f"run bgops cancel {record.id}, and queue only what is left"
        if changed := [number for number, each in enumerate(old, 1) if number > same and each["has_changed"]]:
            raise Conflict(
                f"{opening}, and its step {changed[0]}, which differs now, has changed rows; {way_out}"
            )
        # Other options may differ, as the correction may need them.
        kept = json.loads(
            json.dumps({name: options.to_stored()[name] for name in ("keep_undo", "set", "schemas")})
        )
        if options.name != record.name or any(
            record.request.get(name, value) != value for name, value in kept.items()
        ):
            raise Conflict(
                f"{opening}, with another name or other options; give those to continue it, or {way_out}"
            )
        operations.lock(session, record)
        if operations.load(session, record.id).status is Status.FAILED:
            storing.correct(session, record, plans, same, options)
            identities.replace(session, record.id, identity)
            return record.id
    return None


def _is_same(old: Mapping[str, str], plan: Plan) -> bool:
    return (
        old["schema"] == plan.schema
        and shape.read(old["statement"]).root.canonical() == shape.read(plan.step.text).root.canonical()
    )
