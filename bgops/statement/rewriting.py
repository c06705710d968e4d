"""Edits to a statement that keep its result, and keep each batch's cost in proportion to its rows."""

from collections.abc import Collection, Iterator

from bgops.db.keys import KeyColumn
from bgops.statement import names, spans, tree
from bgops.statement.facts import Facts
from bgops.statement.shape import HIGH, LOW, MARKER
from bgops.statement.source import Edit, Span
from bgops.statement.tree import Node

# Whatever equals a value of one of these types also compares with it in the same order, with no collation involved.
_PLAIN_TYPES = ("int8", "numeric", "uuid", "date", "timestamp", "timestamptz")


def carry_range(facts: Facts, key: KeyColumn, alike: Collection[tuple[int, str]]) -> list[Edit]:
    """Where a column must equal the key, it must also lie in the batch's range. The planner does not infer that.

    `alike` has the table columns with the key's own type and collation.
    """
    source, edits = facts.shape.source, []
    for term in facts.shape.scope.find("A_Expr"):
        other = _equated_with_key(facts, term, key.name)
        if other is None or not key.default_order or not key.own_collation:
            continue
        origin = names.origin(facts, other)
        if key.type in _PLAIN_TYPES or (origin and (facts.tables[origin.item].oid, origin.column) in alike):
            whole = spans.of_column(source, term.lexpr)[0], spans.of_column(source, term.rexpr)[1]
            # The two columns may be in brackets of their own.
            if {token.depth for token in source.tokens[slice(*whole)]} == {source.tokens[whole[0]].depth}:
                column = source.text(*spans.of_column(source, other))
                bounds = f"{column} {key.operators[3]} {LOW} AND {column} {key.operators[1]} {HIGH}"
                edits.append((whole, f"({source.text(*whole)} AND {bounds})"))
    return edits


def steer_to_lookups(facts: Facts, key_reference: str) -> list[Edit]:
    """Adds a condition that is always true, but that the planner takes to leave one row in 200.

    It then looks joined rows up by index, where it would have hashed their whole table in every batch. Unlike turning
    hash joins off, this does not affect the queries of triggers.
    """
    assert facts.shape.marker
    at = facts.shape.source.place(facts.shape.marker)
    return [((at - 1, at + 2), f"{MARKER} AND num_nulls({key_reference}) = 0")]


def keep_on_key_index(facts: Facts, other_indexed: Collection[str]) -> list[Edit]:
    """Hides conditions on other indexed columns from the choice of index.

    With stale statistics such an index can look better than the key's, and every batch would then read all its matches.
    """
    shape = facts.shape
    return [
        (span, f"({shape.source.text(*span)}) IS TRUE")
        for term, span in shape.terms.items()
        if reads_only_walked_row(facts, term)
        and names.columns_read(facts, term, facts.walked) & set(other_indexed)
    ]


def opaque(condition: str) -> str:
    """The same condition, in a form that no index serves and that the planner takes to keep every row."""
    return f"NULLIF(({condition}), false) IS NOT NULL"


def hide_walked_table(facts: Facts, indexed: Collection[str], pruning: Collection[str]) -> dict[Span, str]:
    """Leaves the planner no way to the walked table through the filter, and no reason to expect a single row of it.

    It would then look that row up in a joined table by scanning. Terms on the `pruning` columns stay as they are.
    """
    source, edits = facts.shape.source, {}
    for term, span in facts.shape.terms.items():
        if reads_only_walked_row(facts, term):
            if names.columns_read(facts, term, facts.walked).isdisjoint(pruning):
                edits[span] = opaque(source.text(*span))
            continue
        for reference in term.find("ColumnRef"):
            is_compared = reference.parent and (
                reference.parent.tag == "A_Expr" or reference.parent.testexpr is reference
            )
            if is_compared and any(
                names.meanings(facts, reference) == [names.Meaning(facts.walked, name)] for name in indexed
            ):
                column = spans.of_column(source, reference)
                edits[column] = f"COALESCE({source.text(*column)}, {source.text(*column)})"
    return edits


def drop_key_lists(facts: Facts, key: Collection[str]) -> list[Edit]:
    """Once the matching keys are listed, a long list of those keys need not be sent with every batch."""
    return [(facts.shape.terms[term], "true") for term in long_key_lists(facts, key)]


def long_key_lists(facts: Facts, key: Collection[str]) -> Iterator[Node]:
    for term, (start, stop) in facts.shape.terms.items():
        tokens = facts.shape.source.tokens
        is_long = tokens[stop - 1].end - tokens[start].start > 5000
        is_constant = not any(term.find("FuncCall", "SQLValueFunction")) and reads_only_walked_row(
            facts, term
        )
        if is_long and is_constant and names.columns_read(facts, term, facts.walked) <= set(key):
            yield term


def reads_only_walked_row(facts: Facts, node: Node) -> bool:
    found = [names.meanings(facts, reference) for reference in node.find("ColumnRef")]
    return not any(node.find("SubLink")) and all(
        len(each) == 1 and each[0].item is facts.walked for each in found
    )


def join_columns(facts: Facts) -> Iterator[names.Meaning]:
    """The table columns that the statement compares for equality with another column, or with `IN`."""
    for term in facts.shape.root.find("A_Expr", "SubLink"):
        if term.tag == "SubLink":
            compared = [output.val for output in term.subselect.items("targetList")] if term.testexpr else []
        else:
            compared = list(tree.equated_columns(term))
        yield from filter(None, (names.origin(facts, each) for each in compared))


def _equated_with_key(facts: Facts, term: Node, key: str) -> Node | None:
    sides = tree.equated_columns(term)
    is_key = [names.meanings(facts, side) == [names.Meaning(facts.walked, key)] for side in sides]
    return sides[is_key.index(False)] if sorted(is_key) == [False, True] else None
