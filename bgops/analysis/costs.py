"""Reads from a batch's query plan what it costs whatever its size."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from bgops.db.session import Session

# What the planner charges for scanning one row of a narrow table.
_COST_OF_A_ROW = 0.02
_CHEAP = 100.0


def fixed_reads(session: Session, batch_sql: str, walked_name: str, batch_rows: int) -> Counter[str]:
    """By table, about how many rows every batch reads, however few it changes. The walked table does not count."""
    (plans,) = session.run(f"EXPLAIN (FORMAT JSON) {batch_sql}").rows[0].values()
    reads: Counter[str] = Counter()
    for node in _nodes(plans[0]["Plan"]):
        name = node.get("Relation Name")
        # Each partition's alias is the table's with a number.
        if not name or re.fullmatch(rf"{re.escape(walked_name)}(_\d+)?", node["Alias"]):
            continue
        if node["Node Type"] == "Seq Scan" or ("Index Name" in node and "Index Cond" not in node):
            reads[name] += int(node["Total Cost"] / _COST_OF_A_ROW)
        elif node["Node Type"] != "ModifyTable" and node["Plan Rows"] > 50 * batch_rows:
            reads[name] += node["Plan Rows"]
    return reads


def _nodes(node: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if node["Node Type"] == "Limit" and node["Total Cost"] < _CHEAP:
        return
    yield node
    own_text = str({name: value for name, value in node.items() if name != "Plans"})
    for child in node.get("Plans", ()):
        # A subquery that runs for each row costs a batch no more than it costs the plain statement.
        is_for_each_row = child.get("Parent Relationship") == "SubPlan"
        if not is_for_each_row or f"hashed {child['Subplan Name']}" in own_text:
            yield from _nodes(child)
