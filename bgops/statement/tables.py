"""Prepares a walk over a table and a condition, for work that is not a statement."""

from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.keys import choice
from bgops.keys.choice import Table
from bgops.options import Options
from bgops.statement import prepare, recheck, self_reads, shape, warnings
from bgops.statement.facts import gather
from bgops.statement.flow import Flow
from bgops.statement.prepare import Prepared


def prepare_walk(session: Session, table: Table, where: str | None, options: Options) -> Prepared:
    if options.table is not None:
        raise InvalidOption(f"--table is for a statement with :batch; this work is declared on {table.label}")
    choice.require_walkable(table)
    name = identifier(table.schema, table.name)
    condition = "true" if where is None else recheck.condition(where, "where")
    matching = f"SELECT FROM {name} WHERE {condition}"
    with prepare.as_refusal():
        prepare.explain(session, matching, row_security=True)
    if "row-security" not in options.allow:
        prepare.require_all_rows_visible(session, matching)

    # A DELETE that is never run, as the simplest statement with this table and filter.
    found = shape.read(f"DELETE FROM {name} WHERE {condition}")
    facts = gather(session, found, found.scope.relation)
    prepare.require_no_self_read(self_reads.mentions(facts, found.scope), options)
    key = prepare.choose_key(session, facts, options)
    definition = {
        "filter": condition,
        "recheck": None if where is None else recheck.matching(facts, Flow(facts)),
    }
    cautions = [*warnings.surprises(session, table.label, sorted(facts.reach[facts.walked]), "ANY")]
    cautions += warnings.about_reading(facts, Flow(facts), key)
    walk = prepare.walk_of(session, facts, key)
    return Prepared(definition, walk, sorted(facts.reach[facts.walked]), cautions, matching)
