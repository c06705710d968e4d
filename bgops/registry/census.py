"""A registry's items by state, at a cost that does not grow with the table.

A small table is counted. In a large one, the common states are estimated from a sample of its pages, and the
rare ones, which a sample would miss, are counted from the table's partial indexes.
"""

from dataclasses import dataclass

from bgops.db.quoting import Sql, set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError
from bgops.registry.status import STATES, VERIFICATION_STATES

_PAGES = 256
_RARE = 5000
_STARTED, _SYNCED = STATES.index("started"), STATES.index("synced")
# Statistics from before a backlog was cleared would make the planner scan the whole table.
_BY_INDEX = {"enable_seqscan": "off", "enable_bitmapscan": "off"}


@dataclass(frozen=True)
class ItemCount:
    items: int
    is_exact: bool


@dataclass(frozen=True)
class Census:
    state: dict[str, ItemCount]
    verification_state: dict[str, ItemCount]  # of the synced items


def take(session: Session, relation: int) -> Census:
    """Counts the items by state. It leaves the transaction as it was, even if it raises."""
    with session.rolled_back():
        size = session.row("overview.table_size", table=relation)
        if size is None:
            raise DatabaseError("its table was dropped", "42P01")
        table, step = Sql(size["name"]), size["pages"] // _PAGES + 1
        session.run(set_local(_BY_INDEX))
        sampled = session.rows("overview.sample_items", table=table, longest=size["longest"], step=step)

        def count(**wanted: int) -> ItemCount:
            estimate = step * sum(row["count"] for row in sampled if wanted.items() <= row.items())
            if step == 1 or estimate > 10 * _RARE:
                return ItemCount(estimate, is_exact=step == 1)
            terms = [f"{column} = {number}" for column, number in wanted.items()]
            terms += ["lease_id IS NOT NULL"] if wanted["state"] == _STARTED else []
            found = session.value(
                "overview.count_items", table=table, condition=Sql(" AND ".join(terms)), most=_RARE
            )
            return (
                ItemCount(found, is_exact=True) if found < _RARE else ItemCount(max(estimate, found), False)
            )

        return Census(
            {word: count(state=number) for number, word in enumerate(STATES)},
            {
                word: count(state=_SYNCED, verification_state=number)
                for number, word in enumerate(VERIFICATION_STATES)
            },
        )
