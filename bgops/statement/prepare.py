"""From a user's SQL to what a batch runs, or to a refusal. The statement's settings must be in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from bgops.db.failures import is_mistake, with_hint
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import DatabaseError, InvalidStatement
from bgops.keys import choice
from bgops.keys.choice import Index, Table
from bgops.keys.walk import Walk
from bgops.options import Options
from bgops.statement import actions, narrowing, recheck, self_reads, shape, tree, warnings
from bgops.statement.facts import Facts, gather
from bgops.statement.flow import Flow
from bgops.statement.shape import Shape
from bgops.statement.tree import Node


@dataclass(frozen=True)
class Located:
    """Enough to tell whether this statement has been queued before."""

    text: str
    shape: Shape
    walked: Node
    table: Table

    @property
    def fingerprint(self) -> str:
        return self.shape.fingerprint(self.walked)


@dataclass(frozen=True)
class Prepared:
    definition: dict[str, Any]
    walk: Walk
    tables: list[int]  # the walked table with its partitions and children
    warnings: list[str]
    matching: str | None  # a query for the rows that the filter matches


@contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        if not is_mistake(error):
            raise
        raise InvalidStatement(f"the server rejects the statement: {with_hint(error)}") from None


def locate(session: Session, text: str, table: str | None) -> Located:
    found = shape.read(text)
    wanted = None if table is None else choice.find_table(session, table)
    mentions = {
        mention: choice.find_table(session, tree.sql_name(mention))
        for mention in shape.candidates(found, named=wanted is not None)
    }
    matching = [mention for mention, candidate in mentions.items() if wanted in (None, candidate)]
    if not matching:
        raise InvalidStatement(
            f"--table names {table}, which is not a table of the query that the range applies to; "
            "write :batch in the WHERE of the query that reads it"
        )
    if len(matching) > 1 and matching[0] is not found.scope.relation:
        raise InvalidStatement(
            f"{table} is joined to itself, so :batch could mean either; "
            "put the walked one in a subquery of its own, with :batch"
        )
    return Located(text, found, matching[0], mentions[matching[0]])


def prepare(session: Session, located: Located, options: Options) -> Prepared:
    choice.require_walkable(located.table)
    if located.shape.source.has_backslash_in_plain_string and session.value("catalog.legacy_strings"):
        raise InvalidStatement(
            "standard_conforming_strings is off here and on in a batch, so a backslash in '...' would change "
            "its meaning; write that string as E'...'"
        )
    with as_refusal():
        explain(session, "true".join(shape.split(located.shape.source.trimmed())), row_security=True)
    facts = gather(session, located.shape, located.walked)
    for table in facts.tables.values():
        if table.temporary:
            choice.require_walkable(table)
    flow = Flow(facts)
    flow.check()
    key = choose_key(session, facts, options)
    _require_allowed(session, facts, options)

    walk = walk_of(session, facts, key)
    text, returns_count = located.shape.runnable()
    head, tail = shape.split(text)
    present = " AND ".join(f"{column.reference(walk.qualifier)} IS NOT NULL" for column in walk.columns)
    with as_refusal():
        explain(session, head + present + tail, row_security=True)
    if "row-security" not in options.allow:
        require_all_rows_visible(session, head + present + tail)
    matching = recheck.matching(facts, flow)
    definition = {
        "kind": "statement",
        "text": located.text.strip(),
        "batch": [head, tail],
        "returns_count": returns_count,
        "recheck": matching if recheck.stops_matching(facts) else None,
    }
    found = list(dict.fromkeys(warnings.find(session, facts, flow, key)))
    return Prepared(
        definition, walk, sorted(facts.reach[facts.walked]), found, matching and "true".join(matching)
    )


def explain(session: Session, text: str, *, row_security: bool) -> None:
    with session.probing():
        session.run(set_local({"row_security": "on" if row_security else "off"}))
        session.run(f"EXPLAIN {text}")


def require_all_rows_visible(session: Session, text: str) -> None:
    try:
        explain(session, text, row_security=False)
    except DatabaseError as error:
        if error.sqlstate != "42501":
            raise
        raise InvalidStatement(
            f"{error}: a policy may hide rows from this role, and they would be passed over in silence; "
            "use a role that bypasses it, or give --allow row-security to work only the visible rows"
        ) from None


def _require_allowed(session: Session, facts: Facts, options: Options) -> None:
    scope = facts.shape.scope
    joined_to_batch = scope.relation is not facts.walked
    if scope.tag == "DeleteStmt" and not facts.shape.filter and "no-where" not in options.allow:
        label = facts.tables[scope.relation].label
        raise InvalidStatement(
            f"this DELETE has no filter{' but :batch' if joined_to_batch else ''}, so it would empty {label}; "
            "add a WHERE, or give --allow no-where"
        )
    require_no_self_read(self_reads.find(session, facts), options)


def require_no_self_read(causes: Iterator[str], options: Options) -> None:
    if "self-read" not in options.allow and (cause := next(causes, None)):
        raise InvalidStatement(
            f"{cause}, so later batches would see earlier ones' writes; copy what it reads into another table "
            "first, or give --allow self-read if that cannot change the result"
        )


def choose_key(session: Session, facts: Facts, options: Options) -> Index:
    if facts.walked.alias and facts.walked.alias.colnames:
        raise InvalidStatement(f"the alias of {facts.table.label} renames its columns; give it a plain alias")
    not_null = narrowing.not_null(facts.shape.scope.whereClause, facts.walked)
    key = choice.choose(facts.table, facts.indexes, options.key, not_null)
    reach = facts.reach[facts.walked]
    changed: set[str] = set()
    for write in facts.shape.writes:
        if facts.reach[write.relation] & reach:
            changed |= actions.assigned(session, facts, write)
        for action in actions.set_off(session, facts, write):
            if action.key["child"] in reach:
                changed |= action.sets
    if moved := [name for name in key.names if name in changed]:
        raise InvalidStatement(
            f"the statement changes {moved[0]}, which is in the key that it is walked by, so rows would be "
            "missed or met twice; name an indexed column that it leaves alone with --key"
        )
    return key


def walk_of(session: Session, facts: Facts, key: Index) -> Walk:
    bounding, skipping = narrowing.terms(facts, key.names)
    return Walk(
        table=tree.sql_name(facts.walked),
        only=not facts.walked.inh,
        alias=identifier(facts.walked.alias.aliasname) if facts.walked.alias else None,
        columns=key.columns,
        index=key.name,
        unique=key.unique and not facts.has_heirs,
        signature=session.value("catalog.key_signature", table=facts.table.oid, names=key.names),
        bounding=bounding,
        skipping=skipping,
    )
