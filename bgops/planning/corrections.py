"""Recognises a script that is an earlier, failed one with a correction, so that its finished steps are not repeated."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from bgops.db.session import Session
from bgops.ddl import changes
from bgops.ddl.changes import Written
from bgops.ddl.pieces import PREPARATION_SUFFIX
from bgops.errors import Conflict
from bgops.options import Options
from bgops.planning.parts import Part
from bgops.statuses import Status
from bgops.store import leftovers, operations, steps
from bgops.store.operations import Record


@dataclass(frozen=True)
class Correction:
    record: Record
    kept: int  # how many of its steps stay
    done: Mapping[str | None, set[str]]  # by schema, the ids of the changes that those carry out
    has_leftovers: bool


def find(session: Session, parts: Sequence[Part], options: Options) -> Correction | None:
    """Returns None if the script is new work. Otherwise the caller holds that operation's row lock."""
    wanted = {(part.schema, each) for part in parts for each in part.changes}
    for earlier in steps.unfinished_scripts(session, sorted({each for _, each in wanted})):
        old, record = _with_ids(earlier["steps"]), operations.load(session, earlier["id"])
        kept = _steps_that_stay(old, record, wanted)
        if not any(each["has_changed"] for each in old[: min(kept, record.step - 1)]):
            continue
        while kept and _prepares_a_swap(old[kept - 1]):
            kept -= 1
        done = defaultdict[str | None, set[str]](set)
        for each in old[:kept]:
            done[each["schema"]].update(each["changes"])
        is_only_its_start = all(each in map(_whole, done[schema]) for schema, each in wanted)
        if options.again and (record.status is Status.CANCELLED or is_only_its_start):
            continue
        _require_continuable(record, old, kept, options)
        operations.lock(session, record)
        if operations.load(session, record.id).status is Status.FAILED:
            return Correction(record, kept, done, bool(leftovers.tables(session, record.id, None)))
    return None


def _whole(change: str) -> str:
    """The id of the change that this may be a part of."""
    return change.partition("/")[0]


def _prepares_a_swap(step: Mapping[str, Any]) -> bool:
    """Such a step changes only spare columns, and is done again."""
    return any(each.endswith(PREPARATION_SUFFIX) for each in step["changes"])


def _steps_that_stay(
    old: Sequence[Mapping[str, Any]], record: Record, wanted: Set[tuple[str | None, str]]
) -> int:
    # The step that failed stays only if it has a cursor to go on from.
    most = record.step if old[record.step - 1]["has_changed"] else record.step - 1
    for place, step in enumerate(old[:most]):
        if any((step["schema"], _whole(each)) not in wanted for each in step["changes"]):
            return place
    return most


def _with_ids(old: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An earlier release stored one statement in each step, and no ids."""
    for schema in {each["schema"] for each in old if each["changes"] is None}:
        own = [each for each in old if each["schema"] == schema]
        for each, change in zip(
            own, changes.read([Written(0, "", one["statement"]) for one in own]), strict=True
        ):
            each["changes"] = [change.id]
    return old


def _require_continuable(
    record: Record, old: Sequence[Mapping[str, Any]], kept: int, options: Options
) -> None:
    opening = f"the first statements of this script were done by operation {record.id}"
    if record.status is Status.CANCELLED:
        raise Conflict(
            f"{opening}, which was cancelled; leave them out, or give --again to do them once more"
        )
    way_out = f"run bgops cancel {record.id}, and queue only what is left"
    if changed := [
        number
        for number, each in enumerate(old, 1)
        if number > kept and each["has_changed"] and not _prepares_a_swap(each)
    ]:
        what = "rows" if old[changed[0] - 1]["method"] else "the database"
        raise Conflict(
            f"{opening}, and its step {changed[0]}, which differs now, has changed {what}; {way_out}"
        )
    # Other options may differ, as the correction may need them.
    same = json.loads(
        json.dumps({name: options.to_stored()[name] for name in ("keep_undo", "set", "schemas")})
    )
    if options.name != record.name or any(
        record.request.get(name, value) != value for name, value in same.items()
    ):
        raise Conflict(
            f"{opening}, with another name or other options; give those to continue it, or {way_out}"
        )
