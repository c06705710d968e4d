"""What the methods `list` and `snapshot` share: the query that is staged, and how its rows are found again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Index, estimated_rows
from bgops.db.errors import as_refusal
from bgops.db.keys import KeyColumn
from bgops.db.quoting import identifier
from bgops.db.template import Template
from bgops.errors import InvalidStatement
from bgops.staging import store
from bgops.staging.rows import StagedColumn, StagedRows
from bgops.staging.statement import StagedStatement, probe
from bgops.statement import recheck, rewriting, shape, tree
from bgops.statement.shape import LOW, MARKER, Shape
from bgops.statement.source import Clauses, Edit
from bgops.steps.key_walk import KeyWalker

# A sequential or bitmap scan gives rows in the order in which they are stored, with no need to sort them.
HEAP_ORDER = {
    "enable_indexscan": "off",
    "enable_indexonlyscan": "off",
    "max_parallel_workers_per_gather": "0",
}
# A row with no key is known by its place and version, which mean something only in one file of one cluster.
_FILE = "(pg_relation_filenode({0}.tableoid)::int8 # (SELECT system_identifier FROM pg_control_system()))"


@dataclass(frozen=True)
class Output:
    expression: str
    column: StagedColumn


def identity(analysis: Analysis, key: Index | None) -> tuple[list[Output], str]:
    """The staged columns that identify a row, and the condition that finds it by them."""
    table = analysis.qualifier
    if key is None:
        parts = [(f"{table}.ctid", "tid"), (f"{table}.xmin", "xid"), (_FILE.format(table), "int8")]
        outputs = [Output(text, StagedColumn(f"bgops_key{n}", kind)) for n, (text, kind) in enumerate(parts)]
        place, *version = (f"{each.expression} = bgops_staged.{each.column.name}" for each in outputs)
        return outputs, f"{place} AND {rewriting.opaque(' AND '.join(version))}"
    partitioning = {row["name"] for row in analysis.partition_columns}
    outputs, terms = [], []
    for n, column in enumerate(key.columns):
        reference, name = column.reference(table), f"bgops_key{n}"
        prunes = (
            reference
            if column.name in partitioning and not column.nullable and column.default_order
            else None
        )
        outputs.append(Output(reference, StagedColumn(name, column.type, prunes=prunes)))
        may_be_null = column.nullable and column.name in partitioning
        terms.append(
            f"{reference} {'IS NOT DISTINCT FROM' if may_be_null else column.operators[2]} bgops_staged.{name}"
        )
    return outputs, " AND ".join(terms)


def of_target(
    analysis: Analysis, outputs: Sequence[tuple[str, str]], terms: Sequence[str]
) -> tuple[str, bool]:
    """The query for an UPDATE's or DELETE's rows in heap order, and whether it leaves that order to the scan."""
    facts, table = analysis.facts, analysis.qualifier
    source, write = facts.shape.source, facts.shape.scope
    selected = ", ".join(f"{expression} AS {name}" for expression, name in outputs)
    where = " AND ".join([MARKER, *terms])
    place = f"{table}.tableoid, {table}.ctid" if len(analysis.family) > 1 else f"{table}.ctid"
    is_target = write.relation is facts.walked
    is_alone = not tree.sources(write) and not any(any(term.find("SubLink")) for term in facts.shape.filter)
    if not is_target or is_alone:
        text = f"SELECT {selected} FROM {analysis.target.source} WHERE {where}"
        # Subqueries among the outputs may need their indexes, so then the order is asked for.
        is_scan = not any("(" in expression for expression, name in outputs if name.startswith("bgops_value"))
        text += "" if is_scan else f" ORDER BY {place}"
    else:
        clauses = Clauses.of(source, write)
        items = [
            source.text(clauses.target, clauses.target_end),
            source.text(clauses.sources + 1, clauses.where),
        ]
        # Like the statement itself, it takes only one of the rows that join to a target row.
        once = f"DISTINCT ON ({place}) " if items[1] else ""
        text = f"SELECT {once}{selected} FROM {', '.join(filter(None, items))} WHERE {where} ORDER BY {place}"
        is_scan = False
    return recheck.with_reading_ctes(facts, analysis.flow, text) if is_target else text, is_scan


def typed(analysis: Analysis, query: str, names: Sequence[str]) -> list[StagedColumn]:
    """Asks the server for the type and collation of a query's columns, without running it."""
    if not names:
        return []
    empty = f"(SELECT) AS one LEFT JOIN (SELECT * FROM ({query}) AS q LIMIT 0) AS q ON true"
    # CASE turns a domain into its base type, whose constraints a NULL from an outer join cannot break.
    types = ", ".join(f"pg_typeof(CASE WHEN one IS NULL THEN {name} END)::oid::int8" for name in names)
    with as_refusal():
        oids = analysis.session.run(f"SELECT ARRAY[{types}] AS oids FROM {empty}").rows[0]["oids"]
        found = analysis.session.rows("catalog.types", types=oids)
        if any(row["is_pseudo"] for row in found):
            raise InvalidStatement(
                "a value of the type record cannot be staged; select its columns one by one"
            )
        wanted = (
            f"pg_collation_for({n})" if row["is_collatable"] else "NULL"
            for n, row in zip(names, found, strict=True)
        )
        collations = analysis.session.run(
            f"SELECT ARRAY[{', '.join(wanted)}]::text[] AS c FROM {empty}"
        ).rows[0]["c"]
    return [
        StagedColumn(name, row["name"], None if collation == '"default"' else collation)
        for name, row, collation in zip(names, found, collations, strict=True)
    ]


def staged_rows(analysis: Analysis, query: str, staged: Sequence[StagedColumn], **fields: Any) -> StagedRows:
    listed = shape.template(query)
    analysis.require_runnable(listed.fill())
    tables = [table for mention, table in analysis.facts.tables.items() if tree.is_read(mention)]
    rows = StagedRows(
        **vars(analysis.target),
        listing=listed,
        staged=staged,
        sources=sorted({table.sql_name for table in tables}),
        estimated_rows=estimated_rows(analysis.session, listed.fill()),
        **fields,
    )
    rows.joined = shape.template(f"FROM {rows.source}, {batch_rows(rows)}")
    return rows


def batch_rows(rows: StagedRows) -> str:
    """A FROM item for a batch's staged rows, and the WHERE that joins them to the table."""
    return f"{staged_item(rows)} WHERE {rows.match} AND {MARKER}"


def staged_item(rows: StagedRows) -> str:
    """Each array is in a subquery, so the planner expects ten rows and looks each one
    up by index."""
    values = ", ".join(f"{column.read(column.name)} AS {column.name}" for column in rows.staged)
    arrays = ", ".join(f"(SELECT {store.loaded(place)})" for place in range(len(rows.staged)))
    names = ", ".join(column.name for column in rows.staged)
    return (
        f"(SELECT {values}, bgops_place + {LOW} - 1 AS bgops_number "
        f"FROM unnest({arrays}) WITH ORDINALITY AS bgops_texts ({names}, bgops_place)) AS bgops_staged"
    )


def with_staged_rows(found: Shape, rows: StagedRows, edits: Sequence[Edit] = ()) -> tuple[str, bool]:
    """The statement after the edits, limited to a batch's rows, and whether it returns its row count as a value.

    The rows are joined to it where that is possible. Under EXISTS, any term but an equality between a staged value and
    the table makes the planner start from the table.
    """
    found = shape.of(found.source.edited(edits))
    source, write = found.source, found.scope
    passed_on = write.returningClause.exprs if write.returningClause and write is not found.root else []
    stars = [source.place(each) for each in passed_on if each.val.words("fields") == ["*"]]
    if write.tag not in ("UpdateStmt", "DeleteStmt") or (stars and tree.sources(write)):
        text, returns_count = found.runnable()
        return shape.template(text).fill(f"EXISTS (SELECT FROM {batch_rows(rows)})"), returns_count
    where = Clauses.of(source, write).where
    opening = "," if tree.sources(write) else {"UpdateStmt": " FROM", "DeleteStmt": " USING"}[write.tag]
    own = identifier(tree.visible_name(write.relation))
    joined = ((where, where + 1), f"{opening} {staged_item(rows)} WHERE {rows.match} AND")
    return shape.of(source.edited([joined, *(((at, at + 1), f"{own}.*") for at in stars)])).runnable()


def unwritten(rows: StagedRows, further_terms: str = "") -> Template:
    return shape.template(
        f"SELECT bgops_number AS number FROM {rows.source}, {batch_rows(rows)}{further_terms}"
    )


def compiled(
    analysis: Analysis, step: StagedStatement, batch: str, key: Index | None, **learned: Any
) -> Compiled:
    """`batch` is the step's statement without what saves its rows."""
    return analysis.compiled(
        step,
        rows=step.rows.estimated_rows,
        key=[column.name for column in step.rows.columns],
        index=key.name if key else None,
        matching=step.rows.listing.fill(),
        first_batch=lambda _: [probe(shape.template(batch))],
        **learned,
    )


def target_rows(
    analysis: Analysis,
    key: Index | None,
    terms: Sequence[str],
    values: Sequence[tuple[str, str]] = (),
    *,
    bounds_of: KeyWalker | None = None,
) -> StagedRows:
    """The rows of the walked table that pass the terms, with these values staged for each."""
    outputs, match = identity(analysis, key)
    identifying = [(each.expression, each.column.name) for each in outputs]
    query, is_scan = of_target(analysis, [*identifying, *values], terms)
    value_columns = typed(analysis, shape.unmarked(query), [name for _, name in values])
    if any(column.type == "bpchar" for column in value_columns):
        # Staged values are cast to text, which would drop the padding of a char(n).
        padded = [
            (f"textin(bpcharout({text}))" if column.type == "bpchar" else text, name)
            for (text, name), column in zip(values, value_columns, strict=True)
        ]
        query, is_scan = of_target(analysis, [*identifying, *padded], terms)
    return staged_rows(
        analysis,
        query,
        [*(each.column for each in outputs), *value_columns],
        columns=key.columns if key else [KeyColumn.plain("ctid", "tid")],
        named_by=list(range(len(key.columns) if key else 1)),
        match=match,
        is_keyless=key is None,
        planner_settings=HEAP_ORDER if is_scan else {},
        range_key=bounds_of,
    )


def checksum(analysis: Analysis, columns: Sequence[str]) -> str:
    row = ", ".join(f"{analysis.qualifier}.{identifier(name)}" for name in columns)
    return f'hashtextextended(ROW({row})::text COLLATE "C", 0)'
