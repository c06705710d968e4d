"""PostgreSQL rejects an ON CONFLICT DO UPDATE that meets one row twice. Batches would not, so this looks first."""

from bgops.analysis.analysis import Analysis
from bgops.db.catalog import ask, indexes
from bgops.db.quoting import Sql, identifier, literal
from bgops.db.session import Row
from bgops.statement import copies, names, shape, tree


def duplicate_checks(analysis: Analysis) -> list[str]:
    """For each index that decides a conflict, a query that gives a `reason` if two source rows are equal in it."""
    session, facts, root = analysis.session, analysis.facts, analysis.facts.shape.root
    if root.tag != "InsertStmt" or not tree.upserts(root) or len(facts.shape.writes) > 1:
        return []
    if facts.calls_own_volatile or "nextval" in facts.functions:
        return []  # The check would call it a second time.
    table, insert = facts.tables[root.relation], copies.cut(facts)
    prefix, select = (shape.unmarked(text) if text else "" for text in (insert.prefix, insert.select))
    plan = ask(
        session, f"EXPLAIN (FORMAT JSON) {tree.abridged(shape.unmarked(facts.shape.source.trimmed()))}", 30.0
    )
    arbiters = plan["QUERY PLAN"][0]["Plan"].get("Conflict Arbiter Indexes", ()) if plan else ()
    count = len(session.value("catalog.column_names", query=Sql(f"{prefix} SELECT * FROM ({select}) AS q")))
    targets = copies.target_columns(facts, root)[:count]
    types = {row["name"]: row["type"] for row in session.rows("undo.columns", table=table.oid)}
    numbered = ", ".join(f"c{n}" for n in range(count))
    values = ", ".join(f"CAST(c{n} AS {types[name]}) AS {identifier(name)}" for n, name in enumerate(targets))
    rows = f"(SELECT {values} FROM ({select}) AS q ({numbered})) AS {identifier(table.name)}"
    checks = [
        f"{prefix} {_duplicates(index, rows, table.label)}"
        for index in session.rows("catalog.exclusive_indexes", table=table.oid)
        if index["relname"] in arbiters and not _is_unique_in_source(analysis, index, targets)
    ]
    # A check cannot be planned if it needs a column that gets its default.
    return [check for check in checks if ask(session, f"EXPLAIN {check}", 30.0)]


def _duplicates(index: Row, rows: str, label: str) -> str:
    key = ", ".join(f"({each})" for each in index["expressions"])
    has_no_null = "true" if index["nulls_are_equal"] else f"num_nulls({key}) = 0"
    opening = f"two source rows have ({', '.join(index['expressions'])}) = ("
    rest = (
        f"), and ON CONFLICT DO UPDATE cannot change a row of {label} twice (SQLSTATE 21000); remove the duplicates "
        "and retry, or choose one of each with DISTINCT ON"
    )
    return (
        f"SELECT {literal(opening)} || concat_ws(', ', {key}) || {literal(rest)} AS reason FROM {rows} "
        f"WHERE {has_no_null} AND ({index['predicate']}) GROUP BY {key} HAVING count(*) > 1 LIMIT 1"
    )


def _is_unique_in_source(analysis: Analysis, index: Row, targets: list[str]) -> bool:
    """Whether the conflict's columns are a unique key of the one table that the rows come from."""
    facts, select = analysis.facts, analysis.facts.shape.root.selectStmt
    items = names.from_items(select)
    if len(items) != 1 or items[0] not in facts.tables or facts.calls(select, "returns_set"):
        return False
    source = facts.tables[items[0]]
    origins = dict(zip(targets, names.output_origins(facts, select), strict=False))
    copied = {origin.column for name in index["columns"] if (origin := origins.get(name))}
    return not analysis.session.value("catalog.has_heirs", table=source.oid) and any(
        each.unique and copied >= set(each.names) for each in indexes(analysis.session, source, only=False)
    )
