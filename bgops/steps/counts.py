"""What a step tells `verify` to count."""

from dataclasses import dataclass

from bgops.db.keys import FromItem
from bgops.db.template import CONDITION, Template
from bgops.errors import InvalidStatement
from bgops.steps.key_walk import KeyWalker
from bgops.store.operations import Record


@dataclass(frozen=True)
class Count:
    target: FromItem
    walker: KeyWalker | None  # None if the table is read in one piece
    matching: Template  # a query for the rows to count, of which there should be none
    finding: str | None = None  # what to say of those, if they are not simply the filter's
    examines_again: bool = False  # whether another count goes over the same rows


def of_condition(target: FromItem, walker: KeyWalker | None, where: str) -> Count:
    matching = Template([f"SELECT FROM {target.source} WHERE ", CONDITION, f" AND {where}"])
    return Count(target, walker and walker.unfiltered(), matching)


def of_filter(
    record: Record,
    target: FromItem,
    walker: KeyWalker | None,
    recheck: Template | None,
    without_partner: Template | None,
) -> list[Count]:
    if recheck is None:
        changer = f"operation {record.id}"
        if record.step_count > 1:
            changer = f"step {record.step} of {changer}"
        raise InvalidStatement(
            f"the rows that {changer} changed would still match its filter; "
            'say which rows are wrong with --where, as in --where "total_cents IS DISTINCT FROM total * 100"'
        )
    found = [Count(target, walker, recheck)]
    if without_partner:
        finding = f"of {record.table_name} still NULL, with no partner in the join; if that is right, give a --where"
        found.append(Count(target, walker, without_partner, finding, examines_again=True))
    return found
