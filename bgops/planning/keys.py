"""Chooses the key that an operation walks."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bgops.db.catalog import Index, Table
from bgops.db.quoting import identifier
from bgops.db.session import Session
from bgops.errors import InvalidStatement
from bgops.options import Options
from bgops.statement import actions, narrowing, tree
from bgops.statement.facts import Facts
from bgops.walkers.key_ranges import KeyWalker


def choose_key(session: Session, facts: Facts, options: Options) -> Index:
    if facts.walked.alias and facts.walked.alias.colnames:
        raise InvalidStatement(f"the alias of {facts.table.label} renames its columns; give it a plain alias")
    not_null = narrowing.not_null(facts.shape.scope.whereClause, facts.walked)
    key = _choose(facts.table, facts.indexes, options.key, not_null)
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
            f"the statement changes {moved[0]}, which is part of the key that it walks, so rows would be "
            "missed or processed twice; use --key to name an indexed column that it does not change"
        )
    return key


def key_walker(session: Session, facts: Facts, key: Index) -> KeyWalker:
    bounding, skipping = narrowing.terms(facts, key.names)
    return KeyWalker(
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


def column_named(table: Table, given: str) -> str:
    quoted = len(given) > 1 and given[0] == given[-1] == '"'
    spellings = [given[1:-1].replace('""', '"')] if quoted else [given, given.lower()]
    for name in spellings:
        if name in table.columns:
            return name
    raise InvalidStatement(f"--key names {given}, but {table.label} has only {', '.join(table.columns)}")


def _choose(
    table: Table, candidates: Sequence[Index], given: Sequence[str], not_null: Collection[str]
) -> Index:
    """Chooses the columns that `--key` names, else the primary key, else a unique index without NULLs."""

    def may_be_null(index: Index) -> list[str]:
        return [column.name for column in index.columns if column.nullable and column.name not in not_null]

    if given:
        names = [column_named(table, name) for name in given]
        fitting = [
            replace(index, columns=index.columns[: len(names)], unique=index.unique and index.names == names)
            for index in candidates
            if index.names[: len(names)] == names
        ]
        if not fitting:
            existing = " or ".join(sorted({",".join(index.names) for index in candidates}))
            raise InvalidStatement(
                f"no B-tree index on all of {table.label} begins with ({', '.join(names)}); create one"
                + (f", or use --key {existing}" if existing else "")
            )
    elif not (fitting := [index for index in candidates if index.unique]):
        raise InvalidStatement(
            f"{table.label} has no primary key or unique index that is a B-tree on all its rows; "
            "name an indexed column with --key"
        )
    best = min(fitting, key=lambda i: (bool(may_be_null(i)), not i.primary, not i.unique, len(i.columns)))
    if nullable := may_be_null(best):
        raise InvalidStatement(
            f"the key column {nullable[0]} of {table.label} may be NULL, and no range would reach such rows; "
            f"name a NOT NULL column with --key. Only if rows where {nullable[0]} is NULL should be left alone, "
            f"add AND {nullable[0]} IS NOT NULL to the filter"
        )
    return best
