"""Splits an UPDATE or DELETE into what it reads beyond the target row, and what it does with that row.

The first part is evaluated once and staged. The second runs in batches, where it reads the target row as it is then.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from bgops.errors import InvalidStatement
from bgops.statement import names, spans, tree
from bgops.statement.facts import Facts
from bgops.statement.names import SYSTEM_COLUMNS, WHOLE_ROW
from bgops.statement.source import Clauses, Edit, Span
from bgops.statement.tree import Node


@dataclass
class Split:
    listing_filter: list[str] = field(default_factory=list)  # what a row must pass to be staged
    values: list[str] = field(default_factory=list)  # the expressions that are staged for each row
    depends_on: set[str] = field(default_factory=set)  # the target's columns that the staged parts read
    overwrites: set[str] = field(default_factory=set)  # those that get a staged value, whatever they held
    read_once: set[str] = field(default_factory=set)  # the unsteady ones that the staged parts read
    own_filter: list[str] = field(default_factory=list)  # terms that read only the target row
    mixed_filter: list[str] = field(default_factory=list)  # terms that compare it with staged values
    assignments: str = ""  # an UPDATE's SET clause, reading staged values


def value_name(position: int) -> str:
    return f"bgops_value{position}"


def _width(part: Node) -> int | None:
    """The number of columns of a subquery that stands for a row, as in `SET (a, b) = ...` or `(a, b) < ...`."""
    parent = part.parent
    if parent is None or part.subLinkType != "EXPR_SUBLINK":
        return None
    if (
        parent.tag == "A_Expr"
        and parent.kind == "AEXPR_OP"
        and parent.lexpr
        and parent.lexpr.tag == "RowExpr"
    ):
        return len(parent.lexpr.items("args"))
    return int(parent.ncolumns) if parent.tag == "MultiAssignRef" else None


class Splitter:
    def __init__(self, facts: Facts, unsteady: Collection[str], functions: Collection[str] = ()) -> None:
        """`unsteady` has the columns that the statement's own foreign keys and triggers change, and `functions` are
        those that read what it writes. Both are read once.
        """
        self._functions = functions
        self._facts, self._source, self._write = facts, facts.shape.source, facts.shape.scope
        self._once = {*unsteady, *SYSTEM_COLUMNS}
        self._split = Split()

    def split(self) -> Split:
        facts, split = self._facts, self._split
        for term, span in facts.shape.terms.items():
            text = f"({self._source.text(*span)})"
            parts, is_volatile = list(self._staged_parts(term)), bool(facts.calls(term, "volatile"))
            if not parts:
                split.own_filter.append(text)
            elif is_volatile or not self._live_columns(term) or self._is_join(term):
                split.depends_on |= self._target_columns(term)
            else:
                split.mixed_filter.append(f"({self._with_staged_values(parts, span)})")
            # A term such as random() < 0.1 must be applied only once.
            if parts or not is_volatile:
                split.listing_filter.append(text)
        if self._write.tag == "UpdateStmt":
            clauses = Clauses.of(self._source, self._write)
            parts = [part for target in self._write.targetList for part in self._staged_parts(target)]
            split.assignments = self._with_staged_values(parts, (clauses.target_end, clauses.sources))
            split.overwrites = {
                target.name
                for target in self._write.targetList
                if any(self._staged_parts(target))
                and not any(target.name in self._target_columns(each) for each in self._live_columns(target))
            }
        for item in tree.sources(self._write):
            split.depends_on |= self._target_columns(item)
        split.depends_on |= self._read_under_other_names()
        if WHOLE_ROW in split.depends_on:
            split.depends_on |= set(facts.table.columns)
        split.read_once = split.depends_on & self._once
        split.depends_on -= {WHOLE_ROW, *self._once}
        return split

    def _staged_parts(self, node: Node) -> Iterator[Node]:
        """The outermost subqueries and columns in an expression that read anything but the live target row."""
        if node.tag == "SubLink" and not any(self._inner_parts(node)):
            return
        if (
            node.tag == "SubLink"
            or self._reads_writes(node)
            or (node.tag == "ColumnRef" and self._is_staged(node))
        ):
            yield node
            return
        parts = [part for child in node.children() for part in self._staged_parts(child)]
        yield from [node] if any(self._needs(node, part) for part in parts) else parts

    def _needs(self, node: Node, part: Node) -> bool:
        """Whether a part can be staged only together with this expression around it."""
        if node.tag == "FuncCall" and part.parent is node and part.tag == "ColumnRef":
            # A subquery's whole row has no type to be read back as, but `to_jsonb(q)` has.
            is_row = any(each.column == WHOLE_ROW for each in names.meanings(self._facts, part))
            return is_row and node.funcformat == "COERCE_EXPLICIT_CALL"
        is_scalar = any(
            link.subLinkType == "EXPR_SUBLINK" for link in part.find("SubLink")
        ) or self._reads_writes(part)
        if node.tag not in ("CaseExpr", "CoalesceExpr") or not is_scalar:
            return False
        # A subquery may fail for the rows that do not take its branch, so it must not be run for them.
        always_run = node.args[0] if node.tag == "CoalesceExpr" else node.arg or node.args[0].expr
        return not part.is_within(always_run)

    def _reads_writes(self, node: Node) -> bool:
        return node.tag == "FuncCall" and node.words("funcname")[-1] in self._functions

    def _inner_parts(self, link: Node) -> Iterator[Node]:
        yield from link.find("RangeVar")
        yield from filter(self._reads_writes, link.find("FuncCall"))
        selects = (each for each in link.find("SelectStmt") if names.stands_alone(self._facts, each))
        yield from (each for each in selects if self._facts.calls(each, "volatile"))
        yield from (each for each in link.find("ColumnRef") if self._is_staged(each, within=link))

    def _is_staged(self, reference: Node, within: Node | None = None) -> bool:
        found = names.meanings(self._facts, reference)
        if within and all(each.item.is_within(within) for each in found):
            # A name that was not found may still belong to a function in the write's own FROM.
            return not found and any(item.tag != "RangeVar" for item in names.from_items(self._write))
        return len(found) != 1 or found[0].item is not self._facts.walked or found[0].column in self._once

    def _live_columns(self, node: Node) -> list[Node]:
        """The target's columns that an expression reads outside its staged parts."""
        parts = list(self._staged_parts(node))
        return [
            reference
            for reference in node.find("ColumnRef")
            if not any(reference.is_within(part) for part in parts) and self._target_columns(reference)
        ]

    def _is_join(self, term: Node) -> bool:
        """An equality with another item's column chooses the staged values, so they are stale if it changes."""
        is_equality = term.tag == "A_Expr" and term.kind == "AEXPR_OP" and term.words("name") == ["="]
        return is_equality and any(part.tag == "ColumnRef" for part in self._staged_parts(term))

    def _target_columns(self, node: Node) -> set[str]:
        return names.columns_read(self._facts, node, self._facts.walked)

    def _with_staged_values(self, parts: list[Node], span: Span) -> str:
        edits: dict[Span, Edit] = {}
        for part in parts:
            place = spans.of_part(self._source, part)
            # The parser repeats the subquery of `SET (a, b) = (SELECT ...)` for each column.
            if place not in edits:
                edits[place] = place, self._stage(part, self._source.text(*place))
                self._split.depends_on |= self._target_columns(part)
        return self._source.edited(list(edits.values()), *span)

    def _stage(self, part: Node, text: str) -> str:
        if part.tag == "ColumnRef" and part.words("fields")[-1] == WHOLE_ROW:
            raise InvalidStatement(f"{text} cannot be staged; name the columns that it stands for")
        if (width := _width(part)) is None:
            return self._value(text)
        if self._facts.calls(part, "volatile"):
            raise InvalidStatement(
                "a subquery with a volatile function gives several columns; move it into FROM"
            )
        columns = [f"c{n}" for n in range(width)]
        # MATERIALIZED gives each column the same query plan, so that a LIMIT picks the same row for all of them.
        each = (
            self._value(
                f"(WITH bgops_row ({', '.join(columns)}) AS MATERIALIZED {text} SELECT {name} FROM bgops_row)"
            )
            for name in columns
        )
        return f"ROW({', '.join(each)})"

    def _value(self, text: str) -> str:
        values = self._split.values
        # Two calls of a volatile function give two values, but a column is the same wherever it is read.
        if text not in values or "(" in text:
            values.append(text)
            return f"(bgops_staged.{value_name(len(values) - 1)})"
        return f"(bgops_staged.{value_name(values.index(text))})"

    def _read_under_other_names(self) -> set[str]:
        """The target's columns that the statement reads through another mention of its table."""
        facts, others = self._facts, self._facts.other_mentions
        if any(map(facts.renames_columns, others)):
            return {WHOLE_ROW}
        read = set()
        for reference in facts.shape.root.find("ColumnRef"):
            # The star of a subquery only passes columns on, and those that are used are found by their origin.
            is_output = reference.parent and reference.parent.tag == "ResTarget"
            is_passed_on = is_output and reference.words("fields")[-1] == WHOLE_ROW
            found = (
                [] if is_passed_on else [*names.meanings(facts, reference), names.origin(facts, reference)]
            )
            read |= {each.column for each in found if each and each.item in others}
        read.update(
            name for join in facts.shape.root.find("JoinExpr") if others for name in join.words("usingClause")
        )
        return read & {WHOLE_ROW, *facts.table.columns}
