"""An Alembic plugin that keeps a user's autogenerate from seeing the bgops schema, and proposing to drop it.

Alembic loads it while it is itself being imported, in every project that has bgops, so it must stay this small.
It imports Alembic only inside its functions. Otherwise, importing it first would have Alembic load it half made.
"""

from typing import Any


def setup(plugin: Any) -> None:
    from alembic.util import DispatchPriority

    plugin.add_autogenerate_comparator(_leave_out_bgops, "schema", priority=DispatchPriority.FIRST)


def _leave_out_bgops(context: Any, _: object, schemas: set[str | None]) -> Any:
    from alembic.util import PriorityDispatchResult

    if "bgops" not in {table.schema for table in context.sorted_tables}:
        schemas.discard("bgops")
    return PriorityDispatchResult.CONTINUE
