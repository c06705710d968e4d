"""What is known of a statement before a method is chosen, and the checks that every method needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bgops.analysis import guards, watching
from bgops.analysis.capturing import Capture
from bgops.analysis.compiled import Compiled
from bgops.analysis.once import Once, find_once, foreseen_writes, stable_routines
from bgops.batches.step import BatchedStep
from bgops.db import routines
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
    foresees: bool = False  # whether triggers' writes count before a batch has seen them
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
    def acting(self) -> list[actions.Action]:
        return [
            each
            for write in self.facts.shape.writes
            for each in actions.set_off(self.session, self.facts, write)
        ]

    @cached_property
    def set_by_foreign_keys(self) -> set[str]:
        return {name for action in self.acting if action.key["child"] in self.family for name in action.sets}

    @property
    def cleared_by_foreign_keys(self) -> set[str]:
        """Those of them that are only ever set to NULL."""
        deletes = self.facts.shape.scope.tag == "DeleteStmt"
        keys = [each.key for each in self.acting if each.key["child"] in self.family and deletes]
        return {name for key in keys if key["on_delete"] == "n" for name in key["cleared"]}

    @property
    def updated_by_foreign_keys(self) -> set[int]:
        return {action.key["child"] for action in self.acting if action.sets}

    @cached_property
    def matching(self) -> Template | None:
        return recheck.matching(self.facts, self.flow) if self.facts.shape.marker else None

    @cached_property
    def warnings(self) -> list[str]:
        return list(warnings.about_writing(self.session, self.facts))

    @cached_property
    def triggers(self) -> list[routines.Trigger]:
        """Those of all the tables that it writes, whatever their verbs."""
        return routines.triggers(self.session, self.written)

    @cached_property
    def side_effects(self) -> list[str]:
        facts = self.facts
        verbs = {tree.verb(write) for write in facts.shape.writes}
        fired = [each for each in self.triggers if verbs & {"MERGE", *each.verbs}]
        return [
            *warnings.side_effects(self.session, facts),
            *(f"the {each.kind} {each.name}" for each in fired),
        ]

    @cached_property
    def trigger_writes(self) -> dict[str, list[str]]:
        seen, verbs = self.options.trigger_writes, {tree.verb(write) for write in self.facts.shape.writes}
        fired = [each for each in self.triggers if verbs.intersection(each.verbs)]
        foreseen = foreseen_writes(self.session, fired, self.tables_read) if self.foresees and fired else {}
        return {name: sorted({*seen.get(name, ()), *foreseen.get(name, ())}) for name in {*seen, *foreseen}}

    @cached_property
    def once(self) -> Once:
        return find_once(self.session, self.facts, self.written, dict(sorted(self.trigger_writes.items())))

    @cached_property
    def tables_read(self) -> frozenset[int]:
        facts = self.facts
        words = {word for _, _, text in stable_routines(self.session, facts) for word in text.names}
        by_functions = self.session.value("catalog.tables_named", words=sorted(words)) if words else ()
        return frozenset(by_functions).union(
            *(facts.reach[each] for each in facts.tables if tree.is_read(each))
        )

    def triggers_may_set(self, column: str) -> bool:
        """Whether an update of a walked row may change that column of it through a trigger."""
        own = routines.triggers(self.session, self.family) if self.triggers else []
        return any("UPDATE" in each.verbs and each.may_set(column) for each in own)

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
        if self.text:
            step.watch = watching.watch_for(
                self.session,
                self.facts,
                replace(self.options, trigger_writes=self.trigger_writes),
                self.triggers,
                self.tables_read,
            )
        return Compiled(
            step=step,
            table=table,
            family=self.family,
            # Nothing tells what a handler or a function writes, so it is taken to be the walked table.
            writes=sorted(self.written or self.family),
            reads_tables=sorted(self.tables_read),
            functions=self._functions,
            **learned,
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
        if (
            others
            or tree.upserts(write)
            or not self.text
            or self.side_effects
            or write.tag in ("MergeStmt", "SelectStmt")
        ):
            return None
        return tree.verb(write)
