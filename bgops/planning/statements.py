"""Compiles a user's statement into a step, or refuses it. The statement's settings must be in force."""

from bgops.db.catalog import require_walkable
from bgops.db.errors import as_refusal
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.options import Options
from bgops.planning import guards
from bgops.planning.keys import choose_key, key_walker
from bgops.planning.steps import Compiled, Step
from bgops.statement import actions, ordering, recheck, self_reads, shape, warnings
from bgops.statement.facts import gather
from bgops.statement.flow import Flow
from bgops.statement.locate import Located
from bgops.work.statement import StatementWork


def compile_statement(session: Session, located: Located, options: Options) -> Compiled:
    require_walkable(located.table)
    if located.shape.source.has_backslash_in_plain_string and session.value("catalog.legacy_strings"):
        raise InvalidStatement(
            "standard_conforming_strings is off here and on in a batch, so a backslash in '...' would change "
            "its meaning; write that string as E'...'"
        )
    with as_refusal():
        guards.explain(session, "true".join(shape.split(located.shape.source.trimmed())), row_security=True)
    facts = gather(session, located.shape, located.walked)
    for table in facts.tables.values():
        if table.temporary:
            require_walkable(table)
    written = actions.tables_written(session, facts)
    guards.require_local(session, written, options)
    flow = Flow(facts)
    flow.check()
    key = choose_key(session, facts, options)
    guards.require_filter(facts, options)
    guards.require_no_self_read(self_reads.find(session, facts), options)
    ordering.require_order_is_kept(session, facts, flow, key)

    walker = key_walker(session, facts, key)
    text, returns_count = located.shape.runnable()
    head, tail = shape.split(text)
    present = " AND ".join(f"{column.reference(walker.qualifier)} IS NOT NULL" for column in walker.columns)
    with as_refusal():
        guards.explain(session, head + present + tail, row_security=True)
    if "row-security" not in options.allow:
        guards.require_all_rows_visible(session, head + present + tail)
    matching = recheck.matching(facts, flow)
    work = StatementWork(
        text=located.text.strip(),
        batch=(head, tail),
        returns_count=returns_count,
        side_effects=list(warnings.side_effects(session, facts)),
        recheck=matching if recheck.stops_matching(facts) else None,
    )
    return Compiled(
        Step(walker, work, sorted(facts.reach[facts.walked]), sorted(written - facts.reach[facts.walked])),
        warnings=list(warnings.find(session, facts, flow, key)),
        matching=matching and "true".join(matching),
    )
