"""Chooses the key that `range` walks, and the one by which staged rows are found again."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bgops.analysis.analysis import Analysis
from bgops.db.catalog import Index, Table, find_table, indexes, rank, unique_key
from bgops.db.keys import KeyColumn
from bgops.db.quoting import identifier
from bgops.errors import InvalidStatement
from bgops.statement import narrowing
from bgops.statement.facts import Facts
from bgops.steps.key_walk import KeyWalker


def choose_key(analysis: Analysis, *, whole_only: bool = False) -> Index:
    """The columns that `--key` names, else the primary key, else a unique index or as much of one as can be walked."""
    facts, given = analysis.facts, analysis.options.key
    if facts.walked.alias and facts.walked.alias.colnames:
        raise InvalidStatement(f"the alias of {facts.table.label} renames its columns; give it a plain alias")
    fixed = analysis.fixed.key if analysis.fixed and analysis.fixed.method == "range" else ()
    if fixed:
        given = tuple(identifier(column.name) for column in fixed)
    candidates = (
        _named(facts.table, facts.indexes, given) if given else [i for i in facts.indexes if i.unique]
    )
    candidates = _as_before(candidates, fixed) or candidates
    if not candidates:
        raise InvalidStatement(
            f"{facts.table.label} has no primary key or unique index that is a B-tree on all its rows; "
            "name an indexed column with --key"
        )
    not_null = _not_null(facts)
    ranked = sorted(candidates, key=rank)
    usable = [_usable_prefix(index, not_null, analysis.changed_columns) for index in ranked]
    whole = [index for index, prefix in zip(ranked, usable, strict=True) if prefix == index]
    if whole or (not given and not whole_only and (whole := [prefix for prefix in usable if prefix.columns])):
        return whole[0]
    column = ranked[0].columns[len(usable[0].columns)]
    if column.name in analysis.changed_columns:
        raise InvalidStatement(
            f"the statement changes {column.name}, which is part of the key that it walks, so rows would be "
            "missed or processed twice; use --key to name an indexed column that it does not change"
        )
    raise InvalidStatement(
        f"the key column {column.name} of {facts.table.label} may be NULL, and no range would reach such rows; "
        f"name a NOT NULL column with --key. Only if rows where {column.name} is NULL should be left alone, "
        f"add AND {column.name} IS NOT NULL to the filter"
    )


def key_walker(analysis: Analysis, key: Index) -> KeyWalker:
    facts = analysis.facts
    bounding, skipping = narrowing.terms(facts, key.names)
    pruning = narrowing.pruning_terms(
        facts, {row["name"] for row in analysis.partition_columns} - {key.names[0]}
    )
    return KeyWalker(
        **vars(analysis.target),
        columns=key.columns,
        index=key.name,
        unique=key.unique and not facts.has_heirs,
        bounding=list(dict.fromkeys([*bounding, *pruning])),
        skipping=[*skipping, *pruning],
        alternatives=[] if bounding else narrowing.alternatives(facts, key.names[0]),
    )


def _as_before(candidates: Sequence[Index], key: Sequence[KeyColumn]) -> list[Index]:
    """The indexes that have the key of a step which has committed work, even if a better one has come since."""
    wanted = [column.ordering for column in key]
    return [index for index in candidates if [column.ordering for column in index.columns] == wanted]


def identifying_key(analysis: Analysis) -> Index | None:
    """Columns that name exactly one row, both now and when its batch runs."""
    facts = analysis.facts
    if facts.has_heirs:
        return None
    not_null, changed = _not_null(facts), analysis.changed_columns
    given = [column_named(facts.table, name) for name in analysis.options.key]
    found = [index for index in facts.indexes if _usable_prefix(index, not_null, changed) == index]
    if analysis.fixed and analysis.fixed.method != "range":
        if not analysis.fixed.key:
            return None
        found = _as_before(found, analysis.fixed.key)
    if best := unique_key(index for index in found if index.names == given) or unique_key(found):
        return best
    return _key_on_partitions(analysis) if facts.table.kind == "p" else None


def column_named(table: Table, given: str) -> str:
    quoted = len(given) > 1 and given[0] == given[-1] == '"'
    spellings = [given[1:-1].replace('""', '"')] if quoted else [given, given.lower()]
    for name in spellings:
        if name in table.columns:
            return name
    raise InvalidStatement(f"--key names {given}, but {table.label} has only {', '.join(table.columns)}")


def _key_on_partitions(analysis: Analysis) -> Index | None:
    """A key that is unique in each partition is unique in the table, together with the partition key."""
    session, changed = analysis.session, analysis.changed_columns
    if changed & {row["name"] for row in analysis.partition_columns}:
        return None
    for shared in session.rows("catalog.keys_of_every_partition", tables=analysis.family):
        own = indexes(session, find_table(session, shared["example"]), only=True)
        key = unique_key(index for index in own if index.names == shared["names"])
        if key and not changed & set(key.names):
            extra = [row for row in analysis.partition_columns if row["name"] not in key.names]
            columns = [KeyColumn.plain(row["name"], row["type"], nullable=row["nullable"]) for row in extra]
            return replace(key, columns=[*key.columns, *columns])
    return None


def _not_null(facts: Facts) -> set[str]:
    return narrowing.not_null(facts.shape.scope.whereClause, facts.walked)


def _usable_prefix(index: Index, not_null: Collection[str], changed: Collection[str]) -> Index:
    """The index's columns, up to the first that may be NULL or that the statement changes."""
    for place, column in enumerate(index.columns):
        if column.name in changed or (column.nullable and column.name not in not_null):
            return replace(index, columns=index.columns[:place], unique=False)
    return index


def _named(table: Table, candidates: Sequence[Index], given: Sequence[str]) -> list[Index]:
    names = [column_named(table, name) for name in given]
    fitting = [
        replace(index, columns=index.columns[: len(names)], unique=index.unique and index.names == names)
        for index in candidates
        if index.names[: len(names)] == names
    ]
    if not fitting:
        existing = " or ".join(sorted({",".join(index.names) for index in candidates}))
        way_out = f"create one, or use --key {existing}" if existing else "create one"
        raise InvalidStatement(
            f"no B-tree index on all of {table.label} begins with ({', '.join(names)}); {way_out}"
        )
    return fitting
