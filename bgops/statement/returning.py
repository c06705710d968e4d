"""Makes each write of a batch's statement return more columns, and the statement read them."""

from collections.abc import Callable, Mapping, Sequence

from bgops.db.quoting import identifier
from bgops.statement import tree
from bgops.statement.source import OPEN, Edit, Source, cte_end, with_prefix
from bgops.statement.tree import WRITES, Node

# The name of the WITH query that a statement's main write becomes.
MAIN_WRITE = "bgops_rows"


def extended(
    text: str,
    outputs: Callable[[str, Node], str],
    reading: Callable[[Sequence[str]], tuple[str, str]],
    returned: Mapping[str, Sequence[str]],
) -> str:
    """The result gives its row count as the value `n0`.

    `outputs` gives the columns for a named write. `reading` is given the WITH queries that then have them, and
    gives further WITH queries and items for the main SELECT. `returned` has the names that each of the user's own
    writing WITH queries returns, as the rest of the statement must see only those.
    """
    text = _as_select(text)
    source, (root,) = Source(text), tree.parse(text)
    edits: list[Edit] = []
    names = []
    for cte in (each for each in tree.ctes(root) if each.ctequery.tag in WRITES):
        start, stop = source.place(cte), cte_end(source, cte)
        keyword = next(place for place in source.level(start) if source.tokens[place].kind == "AS")
        opening = next(place for place in source.level(keyword) if source.tokens[place].kind == OPEN)
        link = "," if cte.ctequery.returningClause else " RETURNING"
        write = f"{source.text(opening + 1, stop - 1)}{link} {outputs(cte.ctename, cte.ctequery)}"
        if cte.ctename == MAIN_WRITE or not cte.ctequery.returningClause:
            names.append(source.text(start, start + 1))
            edits.append(((start, stop), f"{names[-1]} AS ({write})"))
            continue
        names.append(f"bgops_write{len(names)}")
        own = [f"bgops_own{n}" for n in range(len(returned[cte.ctename]))]
        seen = ", ".join(
            f"{a} AS {identifier(b or '?column?')}" for a, b in zip(own, returned[cte.ctename], strict=True)
        )
        passed_on = f"{source.text(start, keyword)} AS (SELECT {seen} FROM {names[-1]})"
        edits.append(((start, stop), f"{names[-1]} ({', '.join(own)}) AS ({write}), {passed_on}"))
    queries, items = reading(names)
    _, main = with_prefix(source, root)
    return source.edited([*edits, ((main, main + 1), f", {queries} SELECT {items},")])


def _as_select(text: str) -> str:
    source, (root,) = Source(text), tree.parse(text)
    if root.tag not in WRITES:
        return text
    prefix, main = with_prefix(source, root)
    opening = f"{prefix}, " if prefix else "WITH "
    write = source.text(main, source.end(0))
    return f"{opening}{MAIN_WRITE} AS ({write}) SELECT (SELECT count(*) FROM {MAIN_WRITE}) AS n0"
