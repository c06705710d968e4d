"""Stages rows in an order that a constraint needs. Rows that need each other go in one batch."""

from collections.abc import Sequence

from bgops.staging.rows import CYCLE, StagedColumn
from bgops.staging.statement import StagedStatement
from bgops.statement import shape
from bgops.steps.ordering import in_order


def put_in_order(step: StagedStatement, listed: str, waits_for: Sequence[str]) -> None:
    """`listed` reads the step's listing through a marker. `in_order` says what else it and the conditions are."""
    rows = step.rows
    rows.ordering = shape.template(in_order(listed, [column.name for column in rows.staged], waits_for))
    rows.staged = [*rows.staged, StagedColumn(CYCLE, "text")]
    rows.unfiltered_listing, rows.planner_settings, step.is_ordered = None, {}, True
