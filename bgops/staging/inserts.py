"""Compiles an INSERT ... SELECT for the method `snapshot`: its SELECT is run once, and its rows are staged."""

from dataclasses import replace

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import require_walkable, unique_key
from bgops.db.quoting import Sql
from bgops.db.session import Row
from bgops.errors import InvalidStatement
from bgops.staging import listing, snapshots
from bgops.staging.ordering import put_in_order
from bgops.staging.rows import StagedColumn
from bgops.staging.statement import StagedStatement, probe
from bgops.statement import copies, ordering, shape, spans, tree, warnings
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
    names, columns = _outputs(analysis)
    query = f"{insert.prefix} SELECT * FROM ({insert.select}) AS q ({', '.join(names)}) WHERE {MARKER}"
    targets = copies.target_columns(facts, root)[: len(names)]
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
    if links := self_references(analysis):
        # A row is inserted after the one that it refers to.
        joined = [
            " AND ".join(
                f"p.{names[targets.index(own)]} = c.{names[targets.index(other)]}"
                for own, other in zip(link["columns"], link["referenced"], strict=True)
            )
            for link in links
        ]
        put_in_order(
            step, f"SELECT *, row_number() OVER () AS bgops_row FROM {MARKER} AS bgops_staged", joined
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


def _outputs(analysis: Analysis) -> tuple[list[str], list[StagedColumn]]:
    """Names for the SELECT's columns, and the type that each has when it is inserted."""
    session, facts, root = analysis.session, analysis.facts, analysis.facts.shape.root
    insert = copies.cut(facts)
    whole = f"{insert.prefix} SELECT * FROM ({insert.select}) AS q"
    whole = shape.unmarked(whole) if facts.shape.marker else whole
    if not (count := len(session.value("catalog.column_names", query=Sql(whole)))):
        raise InvalidStatement("the SELECT has no columns, so there is nothing to stage; name at least one")
    names = [f"bgops_value{n}" for n in range(count)]
    columns = listing.typed(analysis, f"{whole} ({', '.join(names)})", names)
    targets = copies.target_columns(facts, root)[:count]
    target = facts.tables[root.relation]
    types = {row["name"]: row["type"] for row in session.rows("catalog.column_types", table=target.oid)}
    for place in copies.untyped_outputs(facts, root.selectStmt, count):
        if place < len(targets) and columns[place].type == "text":
            columns[place] = replace(columns[place], type=types[targets[place]], collation=None)
    return names, columns


def self_references(analysis: Analysis) -> list[Row]:
    """The target's foreign keys to itself, where the INSERT gives the columns at both ends."""
    facts, root = analysis.facts, analysis.facts.shape.root
    if len(facts.shape.writes) > 1 or (analysis.fixed and analysis.fixed.method != "snapshot"):
        return []
    family = sorted(facts.reach[root.relation])
    links = [
        row
        for row in analysis.session.rows("cascade.links", tables=family)
        if row["child"] == facts.table.label
    ]
    given = set(copies.target_columns(facts, root)[: len(_outputs(analysis)[0])]) if links else set()
    return [link for link in links if given >= {*link["columns"], *link["referenced"]}]


def compile_ordered_copy(analysis: Analysis, reason: str) -> Compiled | None:
    """For a plain copy from the walked table. Only its keys are staged, in order, so each row is read in its batch."""
    facts, root = analysis.facts, analysis.facts.shape.root
    select, key = root.selectStmt, keys.identifying_key(analysis)
    combines = any(select.items(clause) for clause in tree.COMBINING) or any(
        call.over for call in select.find("FuncCall")
    )
    if (
        key is None
        or len(facts.tables) != 2
        or select.fromClause != [facts.walked]
        or (facts.walked.alias and facts.walked.alias.colnames)
        or facts.table.kind not in "rp"
        or root.withClause
        or facts.shape.source.tokens[copies.select_span(facts.shape.source, root)[0]].kind != "SELECT"
        or combines
        or analysis.once.causes
        or any(facts.calls(root, quality) for quality in ("aggregate", "volatile", "returns_set"))
    ):
        return None
    source, insert, (names, columns) = facts.shape.source, copies.cut(facts), _outputs(analysis)
    outputs, match = listing.identity(analysis, key)
    keyword = spans.from_keyword(source, facts.walked)
    added = "".join(f", {each.expression} AS {each.column.name}" for each in outputs)
    with_keys = source.edited([((keyword, keyword), added)], *copies.select_span(source, root))
    rows = listing.staged_rows(
        analysis,
        f"SELECT {', '.join(each.column.name for each in outputs)} FROM ({with_keys}) AS bgops_rows",
        [each.column for each in outputs],
        columns=key.columns,
        named_by=list(range(len(outputs))),
        match=match,
        planner_settings={} if select.sortClause else listing.HEAP_ORDER,
        range_key=keys.key_walker(analysis, key).unfiltered(),
    )
    one_row = shape.template(insert.select).fill(f"{match} AND {MARKER}")
    batch = (
        f"{insert.into} SELECT {', '.join(f'{each.name}::{each.type}' for each in columns)} "
        f"FROM {listing.staged_item(rows)}, LATERAL ({one_row} OFFSET 0) AS bgops_source ({', '.join(names)}) "
        f"ORDER BY bgops_number {insert.on_conflict}"
    )
    step = StagedStatement(
        text=analysis.text,
        method="list",
        rows=rows,
        batch=analysis.write(batch, False, probe),
        side_effects=analysis.side_effects,
        is_ordered=True,
    )
    reads = f"The rows of {facts.table.label} are listed once, in order. Each is read when its batch runs."
    return listing.compiled(
        analysis, step, batch, key, warnings=analysis.warnings, reason=reason, reads=reads
    )
