"""Warnings about statements that can run in batches but may surprise the user."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bgops.db.catalog import Index, count_up_to
from bgops.db.session import Session
from bgops.statement import actions, names, tree, vacuous
from bgops.statement.facts import Facts
from bgops.statement.tree import Node

_SURPRISES = {
    "not valid": (
        "the constraint {name} on {table} is NOT VALID, "
        "so an old row that breaks it fails when updated; mend such rows first"
    ),
    "no replica identity": "{table} is in the publication {name} with no replica identity, so the server will "
    "reject the write; set REPLICA IDENTITY first",
}

# Scanning more than this many rows in every batch is noticeably slow.
_LARGE = 5000
_WORTH_AN_INDEX = 100


def about_writing(session: Session, facts: Facts) -> Iterator[str]:
    for write in facts.shape.writes:
        table, reach = facts.tables[write.relation].label, sorted(facts.reach[write.relation])
        yield from surprises(session, facts, table, reach, tree.verb(write))
        yield from _unindexed_foreign_keys(session, facts, write, reach)
    yield from about_statement(facts)


def about_statement(facts: Facts) -> Iterator[str]:
    if facts.shape.root.returningClause and facts.shape.root.tag == "MergeStmt":
        yield "the rows of RETURNING are discarded, not printed; leave that clause out"
    elif facts.shape.root.returningClause:
        yield (
            "the rows of RETURNING are discarded, not printed; to keep them, write "
            "WITH changed AS (... RETURNING *) INSERT INTO another_table SELECT * FROM changed"
        )
    if vacuous.always_true_terms(facts.shape.filter):
        yield "a condition in the filter is true for every row, as OR 1 = 1 is; check that you mean that"


def about_limits(facts: Facts) -> Iterator[str]:
    """A LIMIT on the written table's own rows is most often left over from a loop that was batched by hand."""
    written = frozenset().union(*(facts.reach[write.relation] for write in facts.shape.writes))
    for query in facts.shape.root.find("SelectStmt"):
        found = [each for reference in query.find("ColumnRef") for each in names.meanings(facts, reference)]
        is_for_each_row = any(not each.item.is_within(query) for each in found)
        if (
            query.limitCount
            and not is_for_each_row
            and any(facts.reach[t] & written for t in tree.tables(query))
        ):
            yield (
                "the LIMIT applies once, to the whole operation, as it would in psql; if this is the body of a loop, "
                "drop the LIMIT, and bgops makes the batches itself"
            )


def side_effects(session: Session, facts: Facts) -> Iterator[str]:
    """The foreign keys that can make a single row slow."""
    for write in facts.shape.writes:
        for action in actions.set_off(session, facts, write):
            if not action.key["inherited"]:
                unindexed = "" if action.key["indexed"] else "unindexed "
                child, name = action.key["child_label"], action.key["name"]
                yield f"a cascade to {child} through the {unindexed}foreign key {name}"


def surprises(session: Session, facts: Facts, table: str, reach: list[int], verb: str) -> Iterator[str]:
    for row in facts.look_up(session, "catalog.surprises", tables=reach, verb=verb):
        yield _SURPRISES[row["kind"]].format(name=row["name"], table=table)


def about_reading(facts: Facts, key: Index | None) -> Iterator[str]:
    """A DELETE that meets a row again, or misses one that has just been changed, does no harm."""
    if (
        key
        and facts.shape.scope.tag != "DeleteStmt"
        and not key.primary
        and not any(i.primary and i.names[: len(key.names)] == key.names for i in facts.indexes)
    ):
        yield (
            f"the key ({', '.join(key.names)}) is not the primary key and may be mutable: a row whose key "
            "changes meanwhile can be missed or processed twice, so leave out --key if it can change"
        )


def _unindexed_foreign_keys(session: Session, facts: Facts, write: Node, reach: list[int]) -> Iterator[str]:
    for key in facts.look_up(session, "catalog.references", tables=reach):
        deletes = write.tag == "DeleteStmt"
        if key["inherited"] or not (deletes or tree.assigned(write) & set(key["referenced"])):
            continue
        name, child = key["name"], key["child_label"]
        if not key["indexed"] and is_worth_an_index(session, child):
            yield (
                f"the foreign key {name} is unindexed, so each row written scans {child}; "
                f"first create an index on {child} ({', '.join(key['columns'])})"
            )


def is_worth_an_index(session: Session, table: str) -> bool:
    """It counts, as a table may have no statistics. One that this role cannot read may be large."""
    return count_up_to(session, table, _WORTH_AN_INDEX, 0.2) in (None, _WORTH_AN_INDEX)


def whole_scans(session: Session, batch_sql: str, unindexed: Mapping[str, Sequence[str]]) -> Iterator[str]:
    (plans,) = session.run(f"EXPLAIN (VERBOSE, FORMAT JSON) {batch_sql}").rows[0].values()
    pending: list[dict[str, Any]] = [plans[0]["Plan"]]
    while pending:
        step = pending.pop()
        pending += step.get("Plans", [])
        if step["Node Type"] == "Seq Scan":
            table = session.one("catalog.extent", schema=step["Schema"], name=step["Relation Name"])
            if table["rows"] > _LARGE or table["pages"] > _LARGE / 50:
                columns = ", ".join(unindexed.get(step["Relation Name"], ()))
                advice = f"; create an index on {table['label']} ({columns})" if columns else ""
                yield f"each batch scans the whole table {table['label']} (Seq Scan){advice}"
