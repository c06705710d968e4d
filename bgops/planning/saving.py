"""Makes a compiled statement save the rows that it writes, for `--keep-undo`, or show them, for a dry run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bgops.db.catalog import Table, find_table, indexes
from bgops.db.quoting import identifier
from bgops.errors import InvalidStatement
from bgops.planning import keys
from bgops.planning.analysis import Analysis
from bgops.planning.steps import Compiled
from bgops.statement import actions, names, returning, shape, tree
from bgops.statement.shape import MARKER
from bgops.statement.tree import Node
from bgops.store.saved_tables import DELETE, INSERT, UPDATE, SavedColumn, SavedTable
from bgops.stored import to_fields
from bgops.walkers.cascade import CascadeWalker
from bgops.walkers.graph import Graph
from bgops.work import saving
from bgops.work.protocol import Work
from bgops.work.staged import StagedWork
from bgops.work.statement import StatementWork

_STAGED_ROWS = "bgops_staged WHERE "


def for_undo(analysis: Analysis, compiled: Compiled) -> Compiled:
    _require_undoable(analysis, compiled)
    return _with_work(analysis, compiled, only_shows=False)


def for_dry_run(analysis: Analysis, compiled: Compiled) -> Compiled:
    """Where its rows cannot be shown in this way, the statement stays as it is."""
    writes = analysis.facts.shape.writes
    if not writes or any(write.tag == "MergeStmt" for write in writes):
        return compiled
    try:
        return _with_work(analysis, compiled, only_shows=True)
    except InvalidStatement:
        return compiled


def _refusal(cause: str, way_out: str = "leave the option out") -> InvalidStatement:
    return InvalidStatement(f"--keep-undo cannot save {cause}; {way_out}")


def _upserts(write: Node) -> bool:
    return bool(write.onConflictClause and write.onConflictClause.action == "ONCONFLICT_UPDATE")


def _require_undoable(analysis: Analysis, compiled: Compiled) -> None:
    session, facts = analysis.session, analysis.facts
    if not facts.shape.writes:
        raise _refusal("what a function writes", "write the change as an UPDATE, DELETE or INSERT")
    for write in facts.shape.writes:
        if write.tag == "MergeStmt" or _upserts(write):
            what = "a MERGE" if write.tag == "MergeStmt" else "ON CONFLICT DO UPDATE"
            raise _refusal(
                f"the rows of {what}", "write it as a script of an UPDATE and an INSERT ... SELECT"
            )
        table = facts.tables[write.relation]
        if table.kind not in "rp" or (
            write.tag != "InsertStmt" and session.value("catalog.has_heirs", table=table.oid)
        ):
            raise _refusal(
                f"the rows of {table.label}, which is a view or has inheritance children",
                "give a statement for each table",
            )
        for action in actions.set_off(session, facts, write) if not compiled.is_cascade else ():
            way_out = "add --cascade" if write.tag == "DeleteStmt" else "leave the option out"
            raise _refusal(
                f"what the foreign key {action.key['name']} does to {action.key['child_label']}", way_out
            )


def _with_work(analysis: Analysis, compiled: Compiled, *, only_shows: bool) -> Compiled:
    walker, work = compiled.step.walker, compiled.step.work
    if isinstance(walker, CascadeWalker):
        tables = _of_cascade(analysis, walker.graph, only_shows=only_shows)
        work = replace(work, saves=[to_fields(table) for table in tables])
    else:
        work = _rewritten(analysis, work, only_shows=only_shows)
        if only_shows or analysis.session.value("catalog.exists", name="bgops.saved_rows"):
            analysis.require_runnable(work.sql(walker, walker.probe_condition()))
    return replace(compiled, step=replace(compiled.step, work=work), without_saving=compiled.step.work)


def _rewritten(analysis: Analysis, work: Work, *, only_shows: bool) -> Work:
    facts, tables = analysis.facts, list[SavedTable]()
    returned = {
        write.parent.ctename: _returned(analysis, write)
        for write in facts.shape.writes
        if write.parent and write.returningClause
    }

    def outputs(write: Node) -> str:
        tables.append(_of_write(analysis, write, only_shows=only_shows))
        return saving.outputs(tables[-1], identifier(tree.visible_name(write.relation)))

    def reading(queries: Sequence[str]) -> tuple[str, str]:
        return saving.collecting(list(zip(queries, tables, strict=True)), only_shows=only_shows)

    def rewrite(text: str) -> str:
        tables.clear()
        return returning.extended(text, outputs, reading, returned)

    def rewrite_staged(parts: tuple[str, str]) -> tuple[str, str]:
        head, tail = shape.split(rewrite(f"{_STAGED_ROWS}{MARKER}".join(parts)))
        return head.removesuffix(_STAGED_ROWS), tail

    if isinstance(work, StagedWork):
        fresh = work.fresh_batch and rewrite_staged(work.fresh_batch)
        work = replace(
            work,
            fresh_batch=fresh,
            fresh_returns_count=True,
            batch=rewrite_staged(work.batch),
            returns_count=True,
        )
    else:
        assert isinstance(work, StatementWork)
        carrying = "".join(
            piece if isinstance(piece, str) else f"($00{piece})" for piece in work.carrying or ()
        )
        work = replace(
            work,
            carrying=shape.template(rewrite(carrying)) if carrying else None,
            batch=shape.split(rewrite(MARKER.join(work.batch))),
            returns_count=True,
        )
    return replace(work, saves=[to_fields(table) for table in tables])


def _returned(analysis: Analysis, write: Node) -> list[str]:
    for output in write.returningClause.exprs:
        is_star = output.val.tag == "A_Indirection" or (
            output.val.tag == "ColumnRef" and output.val.words("fields")[-1] == "*"
        )
        found = names.names_of_output(analysis.facts, output)
        if is_star and not (found and all(found)):
            raise _refusal("the rows of a write whose RETURNING has such a *", "name its columns")
    return names.output_names(analysis.facts, write)


def _of_write(analysis: Analysis, write: Node, *, only_shows: bool) -> SavedTable:
    table = find_table(analysis.session, tree.sql_name(write.relation))
    is_walked = table == analysis.facts.table and write.tag == "UpdateStmt"
    found = keys.identifying_key(analysis) if is_walked else None
    is_usable = found and not any(column.nullable or column.is_domain for column in found.columns)
    return _describe(
        analysis,
        table,
        UPDATE if _upserts(write) else tree.verb(write),
        assigned=table.columns if _upserts(write) else tree.assigned(write),
        key={column.name: column.operators[2] for column in found.columns} if found and is_usable else None,
        is_atomic=len(analysis.facts.shape.writes) > 1,
        only_shows=only_shows,
        keeps_key=_upserts(write),
    )


def _of_cascade(analysis: Analysis, graph: Graph, *, only_shows: bool) -> list[SavedTable | None]:
    """One for each of the graph's parts."""
    session = analysis.session
    tables = [find_table(session, table.name) for table in graph.tables]
    full_names = [session.value("saved.describe", table=table.oid, tables=[]) for table in tables]

    def undeclared(place: int) -> list[Mapping[str, Any]]:
        return [
            {
                "name": link.name,
                "is_outgoing": link.child == place,
                "is_incoming": link.parent == place,
                "parent": full_names[link.parent],
                "columns": link.columns,
                "referenced": link.referenced,
            }
            for link in graph.links
            if not link.is_declared and place in (link.child, link.parent)
        ]

    found: list[SavedTable | None] = [None] * (len(tables) + len(graph.links))
    for group in graph.groups:
        for place in group:
            saved = _describe(
                analysis,
                tables[place],
                DELETE,
                is_atomic=bool(graph.links_within(group)),
                only_shows=only_shows,
            )
            found[place] = replace(saved, links=undeclared(place))
    for link in (each for each in graph.links if each.updates):
        table = tables[link.child]
        for key in session.rows("catalog.references", tables=[table.oid]) if not only_shows else ():
            if key["on_update"] in "cnd" and set(key["referenced"]) & set(link.cleared):
                raise _refusal(f"what the foreign key {key['name']} does to {key['child_label']}")
        found[graph.part_of(link)] = _describe(
            analysis, table, UPDATE, assigned=link.cleared, only_shows=only_shows
        )
    return found


def _describe(
    analysis: Analysis,
    table: Table,
    verb: str,
    *,
    assigned: Collection[str] = (),
    key: Mapping[str, str] | None = None,
    is_atomic: bool = False,
    only_shows: bool = False,
    keeps_key: bool = False,
) -> SavedTable:
    """`key` has each column's equality operator. Without it, a unique key that is not assigned is looked for."""
    session = analysis.session
    columns = {row["name"]: row for row in session.rows("saved.columns", table=table.oid)}
    usable = [
        index
        for index in indexes(session, table, only=False)
        if index.unique
        and not any(
            c.nullable or c.is_domain or (c.name in assigned and not keeps_key) for c in index.columns
        )
    ]
    if key is None and usable:
        best = min(usable, key=lambda index: (not index.primary, len(index.columns)))
        key = {column.name: column.operators[2] for column in best.columns}
    if key is None and (verb == UPDATE or (verb == INSERT and not only_shows)):
        raise _refusal(
            f"the rows of {table.label}, which has no unique key on NOT NULL columns that this {verb} leaves alone",
            "add one, or leave the option out",
        )
    for name in assigned if not only_shows else ():
        if columns[name]["is_always_identity"]:
            raise _refusal(f"{name}, which is GENERATED ALWAYS, so that no UPDATE could put its values back")
    saved = [
        name
        for name, row in columns.items()
        if verb != UPDATE or (name in assigned and not row["is_generated"])
    ]
    family = session.value("catalog.reach", table=table.oid, only=False)
    about = session.one("saved.describe", table=table.oid, tables=family)
    return SavedTable(
        name=about["name"],
        label=about["name"] if analysis.options.schemas else table.label,
        verb=verb,
        key=[SavedColumn(name, columns[name]["type"], equals) for name, equals in (key or {}).items()],
        columns=[SavedColumn(name, columns[name]["type"]) for name in saved],
        search_path=about["search_path"],
        prints_exactly=only_shows or about["prints_exactly"],
        is_atomic=is_atomic or (about["refers_to_itself"] and verb != UPDATE),
    )
