"""Compiles a call of a handler into a step. The handler's own code is not needed for that."""

from dataclasses import dataclass

from bgops.analysis.compiled import Compiled
from bgops.db.session import Session
from bgops.db.template import Template
from bgops.handlers.step import HandlerStep
from bgops.options import Options
from bgops.ranges.tables import compile_table_walk
from bgops.steps.key_walk import KeyWalker
from bgops.steps.protocol import Fixed


@dataclass(frozen=True)
class HandlerCall:
    text: str
    name: str
    arguments: str  # as JSON
    table: str
    where: str | None

    def compile(self, session: Session, options: Options, fixed: Fixed | None = None) -> Compiled:
        def step(walker: KeyWalker, condition: str, recheck: Template | None) -> HandlerStep:
            return HandlerStep(
                text=self.text,
                requires=self.name,
                arguments=self.arguments,
                filter=condition,
                walker=walker,
                recheck=recheck,
            )

        return compile_table_walk(session, self.table, self.where, options, step, fixed)


def again(session: Session, step: HandlerStep, options: Options, fixed: Fixed | None) -> Compiled:
    where = step.filter[1:-1] if step.recheck else None
    call = HandlerCall(step.text, step.requires, step.arguments, step.walker.table, where)
    return call.compile(session, options, fixed)
