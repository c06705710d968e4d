"""The changes of bgops 0.3. They convert what earlier releases stored, and lock out those releases' programs."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# The locks are taken as in the previous revision.
_PARTS = ("0002_locks", "0003_tables", "0003_views", "0003_functions", "0003_conversion", "0003_grants")


def upgrade() -> None:
    for part in _PARTS:
        text = Path(__file__).with_name(f"{part}.sql").read_text(encoding="utf-8")
        # DDL, unlike text(), does not take a colon for a parameter.
        op.execute(sa.DDL(text.strip().removesuffix(";").replace("%", "%%")))  # type: ignore[no-untyped-call]
