"""An UPDATE of a table that is partitioned by a list, such as of statuses, so that its key includes that column.

The application can move a row to another partition, which gives it another key. So only the rest of the key is staged,
once for each value, and a batch updates the rows that have such a value in whichever partition they are by then.
"""

from dataclasses import replace

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import Index, ask
from bgops.db.keys import KeyColumn
from bgops.db.quoting import identifier
from bgops.staging import lists

# With more values than this, the column says whose a row is and does not change, and looking in each would be slow.
_MOST_VALUES = 20


def lasting_key(analysis: Analysis) -> Index | None:
    """The unique key without its list partition columns, if it has some and a second update would do harm."""
    facts, options, fixed = analysis.facts, analysis.options, analysis.fixed
    if (
        facts.table.kind != "p"
        or facts.shape.scope.tag != "UpdateStmt"
        or options.key
        or options.method == "range"
    ):
        return None
    if len(analysis.family) > _MOST_VALUES + 1 and not fixed:
        return None
    whole = keys.identifying_key(replace(analysis, fixed=None))
    moving = analysis.session.value("catalog.list_partition_columns", tables=analysis.family)
    rest = [column for column in whole.columns if column.name not in moving] if whole else []
    if not whole or len(rest) in (0, len(whole.columns)):
        return None
    if fixed:
        is_wanted = [column.name for column in fixed.key] == [column.name for column in rest]
    else:
        is_wanted = not lists.is_safe_to_repeat(analysis) and _has_few_values(analysis, whole, rest)
    return replace(whole, columns=rest) if is_wanted else None


def _has_few_values(analysis: Analysis, whole: Index, rest: list[KeyColumn]) -> bool:
    if whole.columns[0] in rest:
        return True
    counting = (
        f"SELECT count(*) FROM ({_values(analysis, whole.columns[0])} LIMIT {_MOST_VALUES + 1}) AS found"
    )
    found = ask(analysis.session, counting, 2.0)
    return bool(found and found["count"] <= _MOST_VALUES)


def _values(analysis: Analysis, column: KeyColumn) -> str:
    """A query for the values of an index's first column, which takes one lookup for each."""
    name = identifier(column.name)
    select = f"SELECT {name} FROM {analysis.facts.table.sql_name} AS bgops_next"
    return (
        f"WITH RECURSIVE bgops_values (value) AS (({select} ORDER BY 1 LIMIT 1) UNION ALL "
        f"SELECT ({select} WHERE bgops_next.{name} > bgops_values.value ORDER BY 1 LIMIT 1) "
        "FROM bgops_values WHERE value IS NOT NULL) "
        "SELECT value FROM bgops_values WHERE value IS NOT NULL"
    )


def compile_list(analysis: Analysis, key: Index) -> Compiled:
    whole = keys.identifying_key(replace(analysis, fixed=None))
    assert whole
    first, further = whole.columns[0], "true"
    if first not in key.columns:
        further = f"{first.reference(analysis.qualifier)} = ANY (ARRAY({_values(analysis, first)}))"
    reason = "a row that moves to another partition gets another key, and must still be updated only once"
    return lists.compile_list(analysis, key, None, reason, partial_match=further)
