"""Works out what a step's batches must look for, if the step sets off the user's code at all."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from bgops.db import routines
from bgops.db.catalog import find_table, roots_of
from bgops.db.session import Session
from bgops.options import Options
from bgops.statement import actions, tree
from bgops.statement.facts import Facts
from bgops.steps.saved_tables import DELETE, UPDATE
from bgops.steps.watch import VERBS, TableWrite, Watch


def watch_for(
    session: Session,
    facts: Facts,
    options: Options,
    triggers: Sequence[routines.Trigger],
    read: Collection[int],
) -> Watch | None:
    read = () if "self-read" in options.allow or not facts.shape.writes else read
    if not (triggers or facts.calls_own_volatile) or not (read or options.keep_undo):
        return None
    expected = [
        TableWrite(find_table(session, name).oid, verb)
        for name, verbs in options.trigger_writes.items()
        if session.value("catalog.exists", name=name)
        for verb in verbs
    ]
    writes = list(_writes(session, facts))
    roots = roots_of(session, {*read, *(table for table, _ in writes)})
    ways = Counter((roots[table], verb) for table, verb in writes)
    own = [TableWrite(*each) for each in ways]
    if len(facts.shape.writes) == 1 and own[0].verb == tree.verb(facts.shape.writes[0]):
        own[0] = TableWrite(own[0].table, own[0].verb, _is_counted(facts, ways[own[0].table, own[0].verb]))
    return Watch(
        own, sorted({roots[table] for table in read}), expected, bool(options.keep_undo), options.allow
    )


def _is_counted(facts: Facts, ways: int) -> bool:
    """The server's counters include an insert that a conflict has undone."""
    return ways == 1 and not facts.shape.writes[0].onConflictClause


def _writes(session: Session, facts: Facts) -> Iterator[tuple[int, str]]:
    """What the statement and its foreign keys do. Its first write comes first."""
    for write in facts.shape.writes:
        table = facts.tables[write.relation]
        verbs = (
            list(VERBS)
            if write.tag == "MergeStmt"
            else [tree.verb(write), *([UPDATE] if tree.upserts(write) else [])]
        )
        # The rows of a view or of inheritance children are in other tables.
        is_whole = table.kind == "p" or len(facts.reach[write.relation]) == 1
        for oid in [table.oid] if is_whole else sorted(facts.reach[write.relation]):
            yield from ((oid, verb) for verb in verbs)
        for action in actions.set_off(session, facts, write):
            yield action.key["child"], DELETE if action.deletes else UPDATE
            if action.deletes and action.sets:
                yield action.key["child"], UPDATE
