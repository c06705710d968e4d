"""When listing the matching keys once is cheaper than walking the key's index."""

from bgops.analysis.analysis import Analysis
from bgops.db.catalog import ask
from bgops.ranges.compiling import Ranged
from bgops.statement import rewriting

# A smaller walk is quick whatever its shape.
_LARGE = 50_000
_SAMPLED_PAGES = 300
_RARE = 0.02
_MOST_TIES = 5000
_MANY_PARTITIONS = 50
# A scan of more than this holds its snapshot for too long to be worth it for rare matches alone.
_LARGEST_SCAN = 4 * 1024**3
# These questions only affect speed, so if one goes unanswered, the usual method is used.
_ASKING_SECONDS = 2.0


def find(analysis: Analysis, ranged: Ranged) -> str | None:
    if ranged.span is None:
        return None
    key = ranged.walker.names
    if not ranged.walker.unique and (ties := _large_ties(analysis, ranged)):
        return f"more than {ties:,} rows can have the same key, and a range cannot split those"
    if ranged.rows < _LARGE or analysis.options.key:
        return None
    if len(analysis.family) > _MANY_PARTITIONS and not _prunes(analysis, key):
        return "a range of the key would lock every partition in every batch"
    # Listing scans the whole table, while the walk may cover only a part of it.
    if ranged.rows < analysis.extent["rows"] / 10:
        return None
    if _is_random_and_uncached(analysis, ranged):
        return "the key is random and the table is larger than the cache, so rows are taken in the order of storage"
    return "few rows match the filter" if _is_rare(analysis, ranged) else None


def _prunes(analysis: Analysis, key: list[str]) -> bool:
    return {row["name"] for row in analysis.partition_columns} <= {key[0]}


def _is_random_and_uncached(analysis: Analysis, ranged: Ranged) -> bool:
    first, table = ranged.walker.columns[0], analysis.facts.table
    if analysis.extent["total_bytes"] < analysis.extent["cache_bytes"]:
        return False
    correlation = analysis.session.value(
        "catalog.correlation", schema=table.schema, table=table.name, name=first.name
    )
    return first.type == "uuid" if correlation is None else abs(correlation) < 0.3


def _is_rare(analysis: Analysis, ranged: Ranged) -> bool:
    """This goes by a sample. The planner takes a column that was just added, and is all NULL, to be rarely NULL."""
    facts = analysis.facts
    terms = [
        text
        for term, text in analysis.terms.items()
        if rewriting.reads_only_walked_row(facts, term) and not facts.calls(term, "volatile")
    ]
    if not terms:
        return False
    matching = " AND ".join(terms)
    select = f"SELECT FROM {ranged.walker.source} WHERE {matching}"
    explained = ask(analysis.session, f"EXPLAIN (FORMAT JSON) {select}", _ASKING_SECONDS)
    plan = explained and explained["QUERY PLAN"][0]["Plan"]
    # An index can find them all for less than the sample would cost, unless the statistics are wrong.
    if plan and "Seq Scan" not in str(plan) and plan["Plan Rows"] < _RARE * ranged.rows:
        most = int(_RARE * ranged.rows)
        counting = f"SELECT count(*) FROM ({select} LIMIT (SELECT {most})) AS found"
        if (found := ask(analysis.session, counting, _ASKING_SECONDS)) and found["count"] < most:
            return True
    row = ask(
        analysis.session,
        f"SELECT count(*) AS rows, count(*) FILTER (WHERE {matching}) AS matches FROM {_sample(analysis, ranged)}",
        _ASKING_SECONDS,
    )
    if not row or row["rows"] < 1000 or row["matches"] >= _RARE * row["rows"]:
        return False
    return bool(
        analysis.extent["bytes"] <= _LARGEST_SCAN or (plan and plan["Total Cost"] < _LARGEST_SCAN / 8192)
    )


def _large_ties(analysis: Analysis, ranged: Ranged) -> int | None:
    """Takes the most common key in a sample, and counts its rows as far as the limit."""
    walker, most = ranged.walker, analysis.options.batch_size or _MOST_TIES
    references = [column.reference(walker.qualifier) for column in walker.columns]
    selected = ", ".join(f"{reference} AS k{n}" for n, reference in enumerate(references))
    within = " AND ".join(["true", *walker.bounding])
    same = " AND ".join(
        f"{reference} {column.operators[2]} bgops_common.k{n}"
        for n, (reference, column) in enumerate(zip(references, walker.columns, strict=True))
    )
    row = ask(
        analysis.session,
        f"SELECT (SELECT count(*) FROM (SELECT FROM {walker.source} WHERE {same} LIMIT {most + 1}) AS tied) AS ties "
        f"FROM (SELECT {selected} FROM {_sample(analysis, ranged)} WHERE {within} "
        f"GROUP BY {', '.join(references)} ORDER BY count(*) DESC LIMIT 1) AS bgops_common",
        _ASKING_SECONDS,
    )
    return most if row and row["ties"] > most else None


def _sample(analysis: Analysis, ranged: Ranged) -> str:
    """The seed is fixed, so that `plan` and `run` agree."""
    percent = min(100 * _SAMPLED_PAGES * 8192 / max(analysis.extent["bytes"], 1), 100)
    return f"{ranged.walker.source} TABLESAMPLE SYSTEM ({percent:.10f}) REPEATABLE (0)"
