"""Compiles a user's statement into a step, or refuses it. The statement's settings must be in force."""

from bgops.db.session import Session
from bgops.options import Options
from bgops.planning import copies, methods
from bgops.planning.analysis import Analysis
from bgops.planning.steps import Compiled
from bgops.statement.locate import Located


def compile_statement(session: Session, located: Located, options: Options) -> Compiled:
    analysis = Analysis.of(session, located.text, located.shape, located.walked, options)
    return methods.compile_marked(analysis) if located.shape.marker else copies.compile_copy(analysis)
