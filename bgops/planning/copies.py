"""Compiles an INSERT ... SELECT or a MERGE that was pasted as it is."""

from collections.abc import Iterator
from dataclasses import replace

from bgops.db.catalog import estimated_rows, require_walkable
from bgops.db.quoting import Sql
from bgops.errors import InvalidStatement
from bgops.planning import keys, methods, snapshots, staging
from bgops.planning.analysis import Analysis
from bgops.planning.steps import Compiled
from bgops.statement import copies, ordering, shape, tree, warnings
from bgops.statement.locate import find_named
from bgops.statement.shape import MARKER
from bgops.work.staged import StagedWork

# With no ORDER BY, SQL leaves open which duplicate is kept and which row gets which serial number. Up to this many
# rows are staged all the same, as that costs little and gives what the plain statement would have.
_CHEAP_TO_STAGE = 100_000


def compile_copy(analysis: Analysis) -> Compiled:
    root, method = analysis.facts.shape.root, analysis.options.method
    is_insert = root.tag == "InsertStmt"
    if is_insert:
        copies.require_selecting(root)
    if method == "snapshot":
        if not is_insert:
            raise InvalidStatement("--method snapshot cannot run a MERGE; leave the option out")
        return _snapshot(analysis, methods.GIVEN)
    may_stage = is_insert and method == "auto"
    if may_stage and not analysis.options.key and (decided := _decided_by_order(analysis)):
        return _snapshot(analysis, f"the order of its rows decides {decided}")
    refusal = InvalidStatement("its rows do not come from a table in its FROM")
    for attempt in _with_ranges(analysis):
        try:
            compiled = methods.compile_row_by_row(attempt)
        except InvalidStatement as error:
            refusal = error
            continue
        if not may_stage:
            return compiled
        if ordering.sorted_queries(attempt.facts, attempt.flow) and not ordering.keeps_order(
            attempt.facts, attempt.flow, keys.choose_key(attempt) if compiled.step.method == "range" else None
        ):
            refusal = InvalidStatement("batches would not keep its ORDER BY")
        elif not compiled.is_linear:
            refusal = InvalidStatement("every batch would read the whole of a joined table")
        else:
            return compiled
    if may_stage:
        return _snapshot(analysis, f"it cannot be run range by range ({str(refusal).partition(';')[0]})")
    if is_insert:
        raise InvalidStatement(
            f"--method {method} cannot run this INSERT: {refusal}. Without --method it can run"
        )
    raise InvalidStatement(
        f"this MERGE cannot be shown to be safe in batches: {str(refusal).partition(';')[0]}; make its source a table "
        "whose unique key is what it joins on, or split it into an UPDATE and an INSERT ... SELECT"
    )


def _with_ranges(analysis: Analysis) -> Iterator[Analysis]:
    session, options = analysis.session, analysis.options
    wanted = find_named(session, options.table)
    found = [
        (text, mention)
        for text, mention in copies.with_ranges(analysis.facts)
        if analysis.facts.tables[mention].kind in "rpm" and wanted in (None, analysis.facts.tables[mention])
    ]
    if wanted and not found:
        raise InvalidStatement(f"--table names {options.table}, which is not a table in the statement's FROM")
    for text, mention in found:
        ranged = shape.of(text)
        same = (
            each for each in shape.candidates(ranged, named=True) if each.canonical() == mention.canonical()
        )
        yield Analysis.of(session, analysis.text, ranged, next(same), options)


def _decided_by_order(analysis: Analysis) -> str | None:
    facts = analysis.facts
    decided = ordering.decided_by_order(analysis.session, facts, facts.shape.root)
    conflict = facts.shape.root.onConflictClause
    if not decided or (conflict and conflict.action == "ONCONFLICT_UPDATE"):
        return None
    insert = copies.cut(facts)
    rows = estimated_rows(analysis.session, f"{insert.prefix} SELECT FROM ({insert.select}) AS q")
    return decided if rows <= _CHEAP_TO_STAGE and len(facts.shape.writes) == 1 else None


def _snapshot(analysis: Analysis, reason: str) -> Compiled:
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
    columns = staging.typed(analysis, "true".join(shape.split(query)), names)
    targets = copies.target_columns(facts, root)[:count]
    types = {row["name"]: row["type"] for row in session.rows("catalog.column_types", table=facts.table.oid)}
    for place in copies.untyped_outputs(facts, root.selectStmt, count):
        if place < len(targets) and columns[place].type == "text":
            columns[place] = replace(columns[place], type=types[targets[place]], collation=None)
    key = next(
        (
            i
            for i in sorted(facts.indexes, key=lambda i: not i.primary)
            if i.unique and set(i.names) <= set(targets)
        ),
        None,
    )
    is_sorted = any(select.sortClause for select in root.find("SelectStmt"))
    walker = staging.walker(
        analysis,
        query,
        columns,
        columns=key.columns if key else [],
        named_by=[targets.index(name) for name in key.names] if key else [],
        inserts=True,
        is_ordered=is_sorted or bool(ordering.decided_by_order(session, facts, root)),
    )
    work = StagedWork(
        text=analysis.text,
        batch=(
            f"{insert.into} SELECT {', '.join(names)} FROM ",
            f" ORDER BY bgops_number {insert.on_conflict}",
        ),
        returns_count=False,
        side_effects=analysis.side_effects,
    )
    analysis.require_runnable(work.sql(walker, walker.probe_condition()))
    labels = sorted({table.label for mention, table in facts.tables.items() if mention is not root.relation})
    return Compiled(
        analysis.step(walker, work, "snapshot"),
        [*warnings.about_limits(facts), *analysis.warnings],
        "true".join(walker.listing),
        reason,
        reads=f"The SELECT{' on ' + ', '.join(labels) if labels else ''} is run once, when it starts. Its rows are "
        f"then inserted into {tree.visible_name(root.relation)} in batches.",
    )
