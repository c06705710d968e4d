"""Works out which columns of which tables a step is to save or show, and refuses what could not be undone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.capturing import Capture
from bgops.db import routines
from bgops.db.catalog import Table, find_table, indexes, unique_key
from bgops.db.session import Row
from bgops.errors import InvalidStatement
from bgops.statement import actions, copies, names, returning, tree
from bgops.statement.facts import Facts
from bgops.statement.tree import Node
from bgops.steps.saved_tables import INSERT, UPDATE, SavedColumn, SavedTable
from bgops.steps.watch import UNDO_GUARD

T = TypeVar("T")


def chosen(analysis: Analysis, describe_all: Callable[[bool], T]) -> T | None:
    """What a step is to capture, if anything. `describe_all` is told whether the rows are only shown."""
    saved = describe_all(False) if analysis.options.keep_undo else None
    if not analysis.shows_rows:
        return saved
    try:
        return describe_all(True)
    except InvalidStatement:
        return None


def of_statement(analysis: Analysis) -> Capture | None:
    writes = analysis.facts.shape.writes
    if analysis.options.keep_undo:
        require_undoable(analysis, is_cascade=False)
    if not writes or any(write.tag == "MergeStmt" for write in writes):
        return None
    named = {write.parent.ctename if write.parent else returning.MAIN_WRITE: write for write in writes}

    def describe_all(only_shows: bool) -> Capture:
        tables = {write: _of_write(analysis, write, only_shows=only_shows) for write in writes}
        if len(writes) > 1:
            pairs = _pairs(analysis.facts, tables)
            tables = {
                write: replace(table, paired_by=pairs.get(write, [])) for write, table in tables.items()
            }
        return Capture(
            {name: tables[write] for name, write in named.items()},
            {name: _returned(analysis, w) for name, w in named.items() if w.parent and w.returningClause},
            only_shows,
        )

    return chosen(analysis, describe_all)


def _pairs(facts: Facts, tables: Mapping[Node, SavedTable]) -> dict[Node, list[str]]:
    """Where one write's rows are inserted elsewhere with their key, each write's columns for that key."""
    source, *others = sorted(tables, key=lambda write: write.tag == "InsertStmt")
    copied = {}
    for insert in others:
        if insert.tag != "InsertStmt" or not insert.selectStmt:
            return {}
        origins = zip(
            names.output_origins(facts, insert.selectStmt), copies.target_columns(facts, insert), strict=False
        )
        copied[insert] = {
            origin.column: name for origin, name in origins if origin and origin.item is source.relation
        }
    shared = [column.name for column in tables[source].key or tables[source].columns]
    shared = [name for name in shared if all(name in each for each in copied.values())]
    return {source: shared} | {insert: [each[name] for name in shared] for insert, each in copied.items()}


def refusal(cause: str, way_out: str = "leave the option out") -> InvalidStatement:
    return InvalidStatement(f"--keep-undo cannot save {cause}; {way_out}")


def require_undoable(analysis: Analysis, *, is_cascade: bool) -> None:
    session, facts = analysis.session, analysis.facts
    if not facts.shape.writes:
        raise refusal("what a function writes", "write the change as an UPDATE, DELETE or INSERT")
    for write in facts.shape.writes:
        if write.tag == "MergeStmt" or tree.upserts(write):
            what = "a MERGE" if write.tag == "MergeStmt" else "ON CONFLICT DO UPDATE"
            raise refusal(f"the rows of {what}", "write it as a script of an UPDATE and an INSERT ... SELECT")
        table = facts.tables[write.relation]
        if table.kind not in "rp" or (
            write.tag != "InsertStmt" and session.value("catalog.has_heirs", table=table.oid)
        ):
            raise refusal(
                f"the rows of {table.label}, which is a view or has inheritance children",
                "give a statement for each table",
            )
        _require_rows_stay(analysis, write)
        if not is_cascade and (set_off := actions.set_off(session, facts, write)):
            way_out = "add --cascade" if write.tag == "DeleteStmt" else "leave the option out"
            key = set_off[0].key
            raise refusal(f"what the foreign key {key['name']} does to {key['child_label']}", way_out)


def _require_rows_stay(analysis: Analysis, write: Node) -> None:
    """Only the rows that a statement returns are saved."""
    if not analysis.triggers:
        return
    verb, allowed = tree.verb(write), analysis.options.allow
    for each in routines.triggers(analysis.session, analysis.facts.reach[write.relation]):
        if verb in each.verbs and each.kind == "rule":
            raise refusal(f"rows that {each} rewrites", "make that a trigger, or leave the option out")
        if (
            verb == INSERT
            and verb in each.verbs
            and each.may_redirect
            and not each.is_waived(UNDO_GUARD, allowed)
        ):
            flag = routines.allow_flags(UNDO_GUARD, [each])
            raise refusal(
                f"rows that {each} sends to another table", f"insert into that table, or give {flag}"
            )


def _returned(analysis: Analysis, write: Node) -> list[str]:
    for output in write.returningClause.exprs:
        is_star = output.val.tag == "A_Indirection" or (
            output.val.tag == "ColumnRef" and output.val.words("fields")[-1] == "*"
        )
        found = names.names_of_output(analysis.facts, output)
        if is_star and not (found and all(found)):
            raise refusal("the rows of a write whose RETURNING has such a *", "name its columns")
    return names.output_names(analysis.facts, write)


def _of_write(analysis: Analysis, write: Node, *, only_shows: bool) -> SavedTable:
    table = find_table(analysis.session, tree.sql_name(write.relation))
    is_walked = table == analysis.facts.table and write.tag == "UpdateStmt"
    found = keys.identifying_key(analysis) if is_walked else None
    is_usable = found and not any(column.nullable or column.is_domain for column in found.columns)
    return describe(
        analysis,
        table,
        UPDATE if tree.upserts(write) else tree.verb(write),
        assigned=table.columns if tree.upserts(write) else tree.assigned(write),
        key={column.name: column.operators[2] for column in found.columns} if found and is_usable else None,
        is_atomic=len(analysis.facts.shape.writes) > 1,
        only_shows=only_shows,
        keeps_key=tree.upserts(write),
    )


def describe(
    analysis: Analysis,
    table: Table,
    verb: str,
    *,
    assigned: Collection[str] = (),
    key: Mapping[str, str] | None = None,
    is_atomic: bool = False,
    only_shows: bool = False,
    keeps_key: bool = False,
    followed: Sequence[Mapping[str, Any]] = (),
) -> SavedTable:
    """`key` has each column's equality operator. Without it, a unique key that is not assigned is looked for.

    `followed` has the links from and to the table that are no foreign key.
    """
    session = analysis.session
    columns = {row["name"]: row for row in session.rows("undo.columns", table=table.oid)}
    best = unique_key(
        indexes(session, table, only=False),
        lambda column: (
            not column.nullable and not column.is_domain and (keeps_key or column.name not in assigned)
        ),
    )
    if key is None and best:
        key = {column.name: column.operators[2] for column in best.columns}
    if key is None and (verb == UPDATE or (verb == INSERT and not only_shows)):
        raise refusal(
            f"the rows of {table.label}, which has no unique key on NOT NULL columns that this {verb} leaves alone",
            "add one, or leave the option out",
        )
    for name in assigned if not only_shows else ():
        if columns[name]["is_always_identity"]:
            raise refusal(f"{name}, which is GENERATED ALWAYS, so that no UPDATE could put its values back")
    family = session.value("catalog.reach", table=table.oid, only=False)
    about = session.one("undo.describe", table=table.oid)
    triggers = routines.triggers(session, family) if analysis.triggers else []
    is_batch_wide = any(each.is_deferred for each in triggers)

    links = (
        [*session.rows("undo.foreign_keys", table=table.oid, tables=family), *followed]
        if verb != UPDATE
        else []
    )
    own = [link for link in links if link["is_incoming"] and link.get("is_from_family", link["is_outgoing"])]
    can_order = not any(link.get("is_period") or link.get("mixes_collations") for link in own)

    def is_saved(name: str, row: Row) -> bool:
        if verb != UPDATE:
            return not row["is_virtual"]
        may_be_set = any(UPDATE in each.verbs and each.may_set(name) for each in triggers)
        is_usable = row["is_granted"] and not row["is_always_identity"] and name not in (key or ())
        return not row["is_generated"] and (name in assigned or (may_be_set and is_usable))

    def column(name: str, equals: str = "=", *, by_trigger: bool = False) -> SavedColumn:
        return SavedColumn(name, columns[name]["type"], equals, columns[name]["number"], by_trigger)

    return SavedTable(
        name=about["name"],
        label=about["name"] if analysis.options.schemas else table.label,
        oid=table.oid,
        verb=verb,
        catalog=session.value("undo.catalog"),
        key=[column(name, equals) for name, equals in (key or {}).items()],
        columns=[
            column(name, by_trigger=verb == UPDATE and name not in assigned)
            for name, row in columns.items()
            if is_saved(name, row)
        ],
        search_path=about["search_path"],
        prints_exactly=only_shows or session.value("catalog.prints_exactly"),
        is_batch_wide=is_batch_wide,
        is_atomic=is_atomic or is_batch_wide or not can_order,
        own_links=[dict(zip(link["columns"], link["referenced"], strict=True)) for link in own if can_order],
        links=followed,
    )
