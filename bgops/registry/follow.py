"""A cursor over the user's event table, which turns events into marks.

Ids commit out of order. The cursor never waits for a missing id. It records the gap and the transactions that
were writing events at the time, and rechecks the gap until all of those transactions have ended.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from bgops.db.catalog import find_table
from bgops.db.quoting import Sql, identifier
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.registry.spec import Followed, RegistrySpec
from bgops.store import marks

_AT_ONCE = 5000
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Gap(NamedTuple):
    low: int
    high: int
    writers: Sequence[str]


def without(gap: Gap, ids: Sequence[int]) -> Iterator[Gap]:
    """What is left of a gap once these ids, which are in order, have been seen."""
    low = gap.low
    for seen in ids[bisect_left(ids, gap.low) : bisect_right(ids, gap.high)]:
        if seen > low:
            yield Gap(low, seen - 1, gap.writers)
        low = seen + 1
    if low <= gap.high:
        yield Gap(low, gap.high, gap.writers)


def may_fill(gap: Gap, writers: Collection[str]) -> bool:
    return "prepared" in writers or any(writer in writers for writer in gap.writers)


class Follower:
    def __init__(self, session: Session, registry: RegistrySpec, followed: Followed) -> None:
        table, key_type = find_table(session, followed.table), registry.key_type
        types = {row["name"]: row["type"] for row in session.rows("registry.shape", table=table.oid)}
        if types.get(followed.id) not in ("smallint", "integer", "bigint"):
            raise InvalidOption(
                f"{table.label} has no integer column {followed.id} to follow; name one with id="
            )
        if not key_type.takes(types.get(followed.key, "")):
            raise InvalidOption(
                f"{table.label} has no column {followed.key} that holds {key_type.name} keys; correct key="
            )
        source = session.one("registry.event_source", table=table.oid, id=followed.id)
        if source["out_of_order"]:
            raise InvalidOption(
                f"the sequence {source['out_of_order']} hands out ids out of order, so events would be missed; "
                "give it CACHE 1 and a positive INCREMENT"
            )
        self._cursor = registry.name, f"{table.schema}.{table.name}.{followed.key}"
        self._target = registry.target
        self._locks = {"table": table.oid, "sequences": source["sequences"]}
        names = {"table": (table.schema, table.name), "id": (followed.id,), "key": (followed.key,)}
        self._names = {name: Sql(identifier(*parts)) for name, parts in names.items()}
        marks.begin_following(session, *self._cursor, table.oid)

    def advance(self, session: Session) -> int:
        """Turns new events into marks, which commit with the cursor. Returns the number of events read."""
        position, stored = marks.lock_cursor(session, *self._cursor)
        gaps = [Gap(*gap) for gap in stored]
        # Read the writers first: a transaction that has ended by now is fully visible to the read below.
        writers = self._writers(session) if gaps else []
        ahead = Gap(_LOWEST if position is None else position + 1, _HIGHEST, ())
        lows, highs = ([gap[end] for gap in (*gaps, ahead)] for end in (0, 1))
        events = session.rows("registry.events", lows=lows, highs=highs, limit=_AT_ONCE, **self._names)
        ids = [event["id"] for event in events]
        read_to = ids[-1] if len(ids) == _AT_ONCE else _HIGHEST

        kept = [
            rest
            for gap in gaps
            if gap.high >= read_to or may_fill(gap, writers)
            for rest in without(gap, ids)
        ]
        if ids and ids[-1] >= ahead.low:
            position = ids[-1]
            # An id below a committed one is already allocated, so its transaction is one of these writers or
            # has ended.
            if skipped := list(without(Gap(ahead.low, ids[-1], ()), ids)):
                writers = self._writers(session)
                kept += [gap._replace(writers=writers) for gap in skipped]
        if events or len(kept) != len(gaps):
            keys = dict.fromkeys(event["key"] for event in events if event["key"] is not None)
            marks.add_keys(session, self._target, keys)
            marks.move_cursor(session, *self._cursor, position, kept)
        return len(events)

    def _writers(self, session: Session) -> list[str]:
        return list(session.value("registry.writers", **self._locks))
