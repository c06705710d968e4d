"""Stages rows in an order that a constraint needs. Rows that need each other go in one batch."""

from collections.abc import Sequence

from bgops.staging.rows import CYCLE, StagedColumn
from bgops.staging.statement import StagedStatement
from bgops.statement import shape


def put_in_order(step: StagedStatement, listed: str, waits_for: Sequence[str]) -> None:
    """`listed` is a query for the staged columns, `bgops_row` to number them, and whatever else the conditions read.

    It reads the step's listing through a marker. A row `p` is written after a row `c` if any of the conditions holds.
    """
    rows = step.rows
    references = " UNION ".join(
        f"SELECT p.bgops_row AS parent, c.bgops_row AS child FROM bgops_listed c JOIN bgops_listed p ON {condition}"
        for condition in waits_for
    )
    search = children_first(
        "SELECT count(*) FROM bgops_nodes",
        "SELECT node FROM bgops_nodes ORDER BY node",
        "SELECT p.node AS parent, c.node AS child FROM bgops_edges "
        "JOIN bgops_nodes p ON p.bgops_row = parent JOIN bgops_nodes c ON c.bgops_row = child",
    )
    rows.ordering = shape.template(f"""
        WITH bgops_listed AS ({listed}), bgops_edges AS ({references}), bgops_nodes AS (
            SELECT bgops_row, row_number() OVER (ORDER BY bgops_row)::int AS node
            FROM (SELECT parent FROM bgops_edges UNION SELECT child FROM bgops_edges) AS linked (bgops_row)
        )
        SELECT {", ".join(column.name for column in rows.staged)},
               nullif(o.before || ' ' || o.after, '0 0') AS bgops_cycle
        FROM bgops_listed
        LEFT JOIN (bgops_nodes JOIN (SELECT search.* FROM {search}) AS s USING (node)) AS o USING (bgops_row)
        ORDER BY o.place NULLS FIRST, bgops_row""")
    rows.staged = [*rows.staged, StagedColumn(CYCLE, "text")]
    rows.unfiltered_listing, rows.planner_settings, step.is_ordered = None, {}, True


def children_first(count: str, starts: str, edges: str) -> str:
    """FROM items that call bgops.children_first as `search`. `edges` is a query for `parent` and `child`."""
    return (
        "(SELECT coalesce(array_agg(parent), '{}') AS parents, coalesce(array_agg(child), '{}') AS children "
        f"FROM ({edges} ORDER BY parent, child) AS sorted) AS edges, "
        f"bgops.children_first(({count}), ARRAY({starts}), parents, children) AS search"
    )
