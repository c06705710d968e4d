"""SQL that puts rows in the order that their references need."""

from collections.abc import Sequence


def hashed(left: str, right: str, condition: str, *present: str) -> str:
    """FROM items and a WHERE for an inner join. `present` has a column of each side that is never NULL.

    The planner often takes a WITH query for one row, and would compare every pair. It cannot do that in a FULL JOIN.
    """
    return f"{left} FULL JOIN {right} ON {condition} WHERE num_nulls({', '.join(present)}) = 0"


def in_order(listed: str, outputs: Sequence[str], waits_for: Sequence[str]) -> str:
    """A query for the outputs and `bgops_cycle`, in which a row `p` comes after a row `c` if any condition holds.

    `listed` is a query for the outputs, `bgops_row` to number them, and whatever else the conditions read.
    """
    references = " UNION ".join(
        "SELECT p.bgops_row AS parent, c.bgops_row AS child FROM "
        + hashed("bgops_listed c", "bgops_listed p", condition, "c.bgops_row", "p.bgops_row")
        for condition in waits_for
    )
    edges = hashed(
        "bgops_edges FULL JOIN bgops_nodes p ON p.bgops_row = parent",
        "bgops_nodes c",
        "c.bgops_row = child",
        "parent",
    )
    search = children_first(
        "SELECT count(*) FROM bgops_nodes",
        "SELECT node FROM bgops_nodes ORDER BY node",
        f"SELECT p.node AS parent, c.node AS child FROM {edges}",
    )
    return f"""
        WITH bgops_listed AS ({listed}), bgops_edges AS ({references}), bgops_nodes AS (
            SELECT bgops_row, row_number() OVER (ORDER BY bgops_row)::int AS node
            FROM (SELECT parent FROM bgops_edges UNION SELECT child FROM bgops_edges) AS linked (bgops_row)
        )
        SELECT {", ".join(outputs)}, nullif(o.before || ' ' || o.after, '0 0') AS bgops_cycle
        FROM bgops_listed
        FULL JOIN (bgops_nodes FULL JOIN (SELECT search.* FROM {search}) AS s USING (node)) AS o USING (bgops_row)
        ORDER BY o.place NULLS FIRST, bgops_row"""


def children_first(count: str, starts: str, edges: str) -> str:
    """FROM items that call bgops.children_first as `search`. `edges` is a query for `parent` and `child`."""
    return (
        "(SELECT coalesce(array_agg(parent), '{}') AS parents, coalesce(array_agg(child), '{}') AS children "
        f"FROM ({edges} ORDER BY parent, child) AS sorted) AS edges, "
        f"bgops.children_first(({count}), ARRAY({starts}), parents, children) AS search"
    )
