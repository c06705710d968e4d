"""Compiles an INSERT ... SELECT or a MERGE that was pasted as it is."""

from collections.abc import Iterator

from bgops.analysis import keys
from bgops.analysis.analysis import Analysis
from bgops.analysis.compiled import Compiled
from bgops.db.catalog import estimated_rows
from bgops.errors import InvalidStatement
from bgops.planning import methods
from bgops.staging.inserts import compile_insert, compile_ordered_copy, self_references
from bgops.statement import copies, ordering, shape, tree
from bgops.statement.locate import find_named

# With no ORDER BY, SQL leaves open which duplicate is kept and which row gets which serial number. Up to this many
# rows are staged all the same, as that costs little and gives what the plain statement would have.
_CHEAP_TO_STAGE = 100_000
# Ordering rows that refer to each other takes memory in the server, and fails beyond ten million.
_MOST_PUT_IN_ORDER = 5_000_000


def compile_copy(analysis: Analysis) -> Compiled:
    root, method = analysis.facts.shape.root, analysis.options.method
    is_insert = root.tag == "InsertStmt"
    if is_insert:
        copies.require_selecting(root)
    if method == "snapshot":
        if not is_insert:
            raise InvalidStatement("--method snapshot cannot run a MERGE; leave the option out")
        return compile_insert(analysis, methods.GIVEN)
    may_stage = is_insert and method == "auto"
    if may_stage and (links := self_references(analysis)) and _estimated_rows(analysis) <= _MOST_PUT_IN_ORDER:
        return compile_insert(
            analysis, f"its rows can refer to each other through {links[0]['name']}, so parents go first"
        )
    if is_insert and method != "range" and not analysis.options.key:
        decided = _decided_by_order(analysis)
        reason = f"the order of its rows decides {decided}"
        is_sorted_list = method == "list" and root.selectStmt.sortClause
        if (decided or is_sorted_list) and (
            ordered := _ordered_copy(analysis, reason if may_stage else methods.GIVEN)
        ):
            return ordered
        if decided and may_stage:
            return compile_insert(analysis, reason)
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
        reason = f"it cannot be run range by range ({str(refusal).partition(';')[0]})"
        return _ordered_copy(analysis, reason) or compile_insert(analysis, reason)
    if is_insert:
        raise InvalidStatement(
            f"--method {method} cannot run this INSERT: {refusal}. Without --method it can run"
        )
    raise InvalidStatement(
        f"this MERGE cannot be shown to be safe in batches: {str(refusal).partition(';')[0]}; make its source a table "
        "whose unique key is what it joins on, or split it into an UPDATE and an INSERT ... SELECT"
    )


def _ordered_copy(analysis: Analysis, reason: str) -> Compiled | None:
    attempt = next(_with_ranges(analysis), None)
    return compile_ordered_copy(attempt, reason) if attempt else None


def _estimated_rows(analysis: Analysis) -> int:
    insert = copies.cut(analysis.facts)
    return estimated_rows(analysis.session, f"{insert.prefix} SELECT FROM ({insert.select}) AS q")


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
        yield analysis.rewritten(ranged, next(same))


def _decided_by_order(analysis: Analysis) -> str | None:
    facts = analysis.facts
    decided = ordering.decided_by_order(analysis.session, facts, facts.shape.root)
    if not decided or tree.upserts(facts.shape.root) or len(facts.shape.writes) > 1:
        return None
    return decided if _estimated_rows(analysis) <= _CHEAP_TO_STAGE else None
