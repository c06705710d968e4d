"""Compiles a reconciler's sweep into a step."""

from dataclasses import replace

from bgops.analysis.compiled import Compiled
from bgops.db.catalog import find_table, indexes
from bgops.db.quoting import identifier, set_local
from bgops.db.session import Session
from bgops.errors import InvalidOption
from bgops.options import Options
from bgops.ranges.tables import compile_table_walk
from bgops.reconciler.sweep import SweepStep
from bgops.steps.key_walk import KeyWalker
from bgops.steps.protocol import Fixed


def compile_sweep(
    session: Session,
    text: str,
    target: str,
    owner: str,
    column: str,
    options: Options,
    fixed: Fixed | None = None,
) -> Compiled:
    def step(walker: KeyWalker, *_: object) -> SweepStep:
        return SweepStep(text=text, requires=target, walker=walker)

    session.run(set_local({"row_security": "off"}))
    table, key = find_table(session, owner), identifier(column)
    if not any(index.names[0] == column for index in indexes(session, table, only=False)):
        raise InvalidOption(
            f"a sweep walks {table.label}.{column}, and no B-tree index begins with that; "
            "create one, or name another owner with the reconciler's sweep="
        )
    keyed = replace(options, key=(key,), allow=(*options.allow, "foreign-table"))
    compiled = compile_table_walk(session, owner, f"{key} IS NOT NULL", keyed, step, fixed)
    # It only reads the walked table, so it has no writes to count.
    assert isinstance(compiled.step, SweepStep)
    compiled.step.tables = {}
    return replace(compiled, warnings=[])


def again(session: Session, step: SweepStep, options: Options, fixed: Fixed | None) -> Compiled:
    return compile_sweep(
        session, step.text, step.requires, step.walker.table, step.walker.names[0], options, fixed
    )
