"""Compiles an INSERT ... SELECT for the method `snapshot`: its SELECT is run once, and its rows are staged."""

from dataclasses import replace

from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import require_walkable, unique_key
from bgops.db.quoting import Sql
from bgops.errors import InvalidStatement
from bgops.staging import listing, snapshots
from bgops.staging.statement import StagedStatement, probe
from bgops.statement import copies, ordering, shape, tree, warnings
from bgops.statement.shape import MARKER


def compile_insert(analysis: Analysis, reason: str) -> Compiled:
    analysis = snapshots.without_locking(analysis)
    session, facts, root = analysis.session, analysis.facts, analysis.facts.shape.root
    if facts.table.kind != "f":
        require_walkable(facts.table)
    if len(facts.shape.writes) > 1:
        raise InvalidStatement(
            "this INSERT cannot be staged, as its WITH clause writes too; queue each write by itself"
        )
    if root.onConflictClause and any(root.onConflictClause.find("RangeVar")):
        raise InvalidStatement(
            "a subquery in ON CONFLICT cannot be staged; join its table in the SELECT instead"
        )
    snapshots.require_idle_returning(analysis)
    insert = copies.cut(facts)
    count = len(
        session.value(
            "catalog.column_names", query=Sql(f"{insert.prefix} SELECT * FROM ({insert.select}) AS q")
        )
    )
    if not count:
        raise InvalidStatement("the SELECT has no columns, so there is nothing to stage; name at least one")
    names = [f"bgops_value{n}" for n in range(count)]
    query = f"{insert.prefix} SELECT * FROM ({insert.select}) AS q ({', '.join(names)}) WHERE {MARKER}"
    columns = listing.typed(analysis, shape.unmarked(query), names)
    targets = copies.target_columns(facts, root)[:count]
    types = {row["name"]: row["type"] for row in session.rows("catalog.column_types", table=facts.table.oid)}
    for place in copies.untyped_outputs(facts, root.selectStmt, count):
        if place < len(targets) and columns[place].type == "text":
            columns[place] = replace(columns[place], type=types[targets[place]], collation=None)
    key = unique_key(facts.indexes, lambda column: column.name in targets)
    rows = listing.staged_rows(
        analysis,
        query,
        columns,
        columns=key.columns if key else [],
        named_by=[targets.index(name) for name in key.names] if key else [],
        inserts=True,
    )
    batch = (
        f"{insert.into} SELECT {', '.join(names)} FROM {listing.batch_rows(rows)} "
        f"ORDER BY bgops_number {insert.on_conflict}"
    )
    is_sorted = any(select.sortClause for select in root.find("SelectStmt"))
    step = StagedStatement(
        text=analysis.text,
        method="snapshot",
        rows=rows,
        batch=analysis.write(batch, False, probe),
        side_effects=analysis.side_effects,
        is_ordered=is_sorted or bool(ordering.decided_by_order(session, facts, root)),
    )
    labels = sorted({table.label for mention, table in facts.tables.items() if mention is not root.relation})
    return listing.compiled(
        analysis,
        step,
        batch,
        None,
        warnings=[*warnings.about_limits(facts), *analysis.warnings],
        reason=reason,
        reads=f"The SELECT{' on ' + ', '.join(labels) if labels else ''} is run once, when it starts. Its rows are "
        f"then inserted into {tree.visible_name(root.relation)} in batches.",
    )
