"""Compiles a user's statement into a step, or refuses it. The statement's settings must be in force."""

from dataclasses import replace

from bgops.db.session import Session
from bgops.options import Options
from bgops.planning import copies, methods, saving
from bgops.planning.analysis import Analysis
from bgops.planning.cascade import compiling, native
from bgops.planning.steps import Compiled
from bgops.statement.locate import Located


def compile_statement(
    session: Session, located: Located, options: Options, *, is_in_script: bool = False
) -> Compiled:
    analysis = replace(
        Analysis.of(session, located.text, located.shape, located.walked, options), is_in_script=is_in_script
    )
    facts = analysis.facts
    deletes = any(write.tag == "DeleteStmt" for write in facts.shape.writes)
    compiled = compiling.compile_cascade(analysis) if options.cascade and deletes else None
    plain = replace(
        compiled or _compile(analysis),
        deletes=deletes,
        filter=analysis.matching,
        targets=[facts.tables[write.relation] for write in facts.shape.writes],
    )
    compiled = saving.for_undo(analysis, plain) if options.keep_undo else plain
    return replace(compiled, for_dry_run=lambda: saving.for_dry_run(analysis, plain))


def _compile(analysis: Analysis) -> Compiled:
    found = analysis.facts.shape
    if not found.marker:
        return copies.compile_copy(analysis)
    if found.scope.tag == "DeleteStmt" and found.scope.relation is analysis.facts.walked:
        return native.compile_delete(analysis)
    return methods.compile_marked(analysis)
