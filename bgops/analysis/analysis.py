"""What is known of a statement before a method is chosen, and the checks that every method needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bgops.analysis import guards
from bgops.analysis.capturing import Capture
from bgops.analysis.compiled import Compiled
from bgops.batches.step import BatchedStep
from bgops.db.catalog import require_walkable
from bgops.db.errors import as_refusal
from bgops.db.keys import FromItem
from bgops.db.quoting import identifier
from bgops.db.session import Row, Session
from bgops.db.template import Template
from bgops.errors import InvalidStatement
from bgops.options import Options
from bgops.statement import actions, recheck, shape, tree, warnings
from bgops.statement.facts import Facts, gather
from bgops.statement.flow import Flow
from bgops.statement.shape import Shape
from bgops.statement.source import Edit
from bgops.statement.tree import Node
from bgops.steps.capture import Write
from bgops.steps.protocol import Fixed


@dataclass(frozen=True)
class Analysis:
    session: Session
    options: Options
    text: str  # as the user gave it
    facts: Facts
    flow: Flow
    written: frozenset[int]
    is_in_script: bool = False
    shows_rows: bool = False  # whether it is compiled for a dry run
    capture: Capture | None = None
    fixed: Fixed | None = None  # if it is compiled again, for a step that has committed work

    @classmethod
    def of(cls, session: Session, text: str, found: Shape, walked: Node, options: Options) -> "Analysis":
        if found.source.has_backslash_in_plain_string and session.value("catalog.legacy_strings"):
            raise InvalidStatement(
                "standard_conforming_strings is off here and on in a batch, so a backslash in '...' would change "
                "its meaning; write that string as E'...'"
            )
        whole = found.source.trimmed()
        with as_refusal():
            plain = shape.unmarked(whole) if found.marker else whole
            guards.explain(session, tree.abridged(plain), row_security=True)
        facts = gather(session, found, walked)
        for table in facts.tables.values():
            if table.temporary:
                require_walkable(table)
        written = actions.tables_written(session, facts)
        guards.require_local(session, written, options)
        return cls(session, options, text.strip(), facts, Flow(facts), written)

    @classmethod
    def of_reader(cls, session: Session, found: Shape, options: Options) -> "Analysis":
        """For a statement that is never run, and only stands for a table and a filter."""
        facts = gather(session, found, found.scope.relation)
        return cls(session, options, "", facts, Flow(facts), frozenset())

    def rewritten(self, found: Shape, walked: Node) -> "Analysis":
        """For another form of the same statement."""
        fresh = Analysis.of(self.session, self.text, found, walked, self.options)
        return replace(self, facts=fresh.facts, flow=fresh.flow, written=fresh.written)

    @cached_property
    def family(self) -> list[int]:
        return sorted(self.facts.reach[self.facts.walked])

    @cached_property
    def extent(self) -> Row:
        """The walked table's size, and the server's cache."""
        return self.session.one("catalog.family_extent", tables=self.family)

    @cached_property
    def partition_columns(self) -> list[Row]:
        is_partitioned = self.facts.table.kind == "p"
        return self.session.rows("catalog.partition_columns", tables=self.family) if is_partitioned else []

    @cached_property
    def changed_columns(self) -> set[str]:
        """The walked table's columns that the statement changes, directly or through foreign keys."""
        direct = [
            actions.assigned(self.session, self.facts, write)
            for write in self.facts.shape.writes
            if self.facts.reach[write.relation] & set(self.family)
        ]
        return self.set_by_foreign_keys.union(*direct)

    @cached_property
    def set_by_foreign_keys(self) -> set[str]:
        acting = (
            each
            for write in self.facts.shape.writes
            for each in actions.set_off(self.session, self.facts, write)
        )
        return {name for action in acting if action.key["child"] in self.family for name in action.sets}

    @cached_property
    def matching(self) -> Template | None:
        return recheck.matching(self.facts, self.flow) if self.facts.shape.marker else None

    @cached_property
    def warnings(self) -> list[str]:
        return list(warnings.about_writing(self.session, self.facts))

    @cached_property
    def side_effects(self) -> list[str]:
        return list(warnings.side_effects(self.session, self.facts))

    @property
    def recheck(self) -> Template | None:
        return self.matching if self.matching and recheck.stops_matching(self.facts) else None

    @property
    def target(self) -> FromItem:
        walked = self.facts.walked
        alias = identifier(walked.alias.aliasname) if walked.alias else None
        return FromItem(table=tree.sql_name(walked), only=not walked.inh, alias=alias)

    @property
    def qualifier(self) -> str:
        return self.target.qualifier

    @property
    def terms(self) -> dict[Node, str]:
        """The text of each term of the filter, in brackets."""
        found = self.facts.shape
        return {term: f"({found.source.text(*span)})" for term, span in found.terms.items()}

    def runnable(self, edits: Sequence[Edit] = ()) -> tuple[str, bool]:
        """The SQL of a batch after these edits, and whether it returns its row count as a value."""
        own = self.facts.shape
        return (shape.of(own.source.edited(edits)) if edits else own).runnable()

    def require_runnable(self, text: str) -> None:
        guards.require_runnable(self.session, tree.abridged(text), self.options)

    def write(self, text: str, returns_count: bool, probe: Callable[[Template], str]) -> Write:
        """A batch's statement, with whatever captures its rows. `probe` fills its holes for the server to check."""
        plain = Write(shape.template(text), returns_count)
        self.require_runnable(probe(plain.sql))
        if self.capture is None:
            return plain
        capturing = self.capture.write(text)
        try:
            if self.capture.only_shows or self.session.value("catalog.exists", name="bgops.saved_rows"):
                self.require_runnable(probe(capturing.sql))
        except InvalidStatement:
            if self.capture.only_shows:
                return plain
            raise
        return capturing

    def compiled(self, step: BatchedStep, *, is_simple: bool = True, **learned: Any) -> Compiled:
        """Gives the step the tables whose writes it is to count."""
        written = self.session.rows(
            "catalog.topmost", tables=sorted(self.written if self.text else self.family)
        )
        # Without their schemas, the tables of all steps would have the same names.
        step.tables = {
            row["full_name" if self.options.schemas else "label"]: row["full_name"] for row in written
        }
        step.verb = self._only_verb if is_simple and len(written) == 1 else None
        table = self.facts.table
        if self.options.schemas:
            table = replace(table, label=self.session.value("catalog.topmost", tables=[table.oid]))
        others = sorted(self.written - set(self.family))
        return Compiled(
            step=step, table=table, family=self.family, writes=others, functions=self._functions, **learned
        )

    @property
    def _functions(self) -> list[str]:
        called = (call.words("funcname") for call in self.facts.shape.root.find("FuncCall"))
        known = self.facts.functions
        return [name for name, *more in called if not more and name in known and not known[name]["built_in"]]

    @property
    def _only_verb(self) -> str | None:
        """What it does to each row that it counts, if it writes nothing else."""
        write, *others = self.facts.shape.writes or [self.facts.shape.root]
        upserts = write.onConflictClause and write.onConflictClause.action == "ONCONFLICT_UPDATE"
        if (
            others
            or upserts
            or not self.text
            or self.side_effects
            or write.tag in ("MergeStmt", "SelectStmt")
        ):
            return None
        return tree.verb(write)
