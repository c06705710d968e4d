"""The changes of bgops 0.2. They only add, so programs of 0.1 keep working."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


# The locks are taken as late as possible, so that they are held for as short a time as possible.
_PARTS = (
    "ended",
    "locks",
    "comments",
    "tables",
    "staging",
    "cascades",
    "steps",
    "undo",
    "yielding",
    "key_order",
    "functions",
    "batches",
    "views",
    "retention",
    "notifications",
    "overview",
    "names",
    "grants",
)


def upgrade() -> None:
    for part in _PARTS:
        text = Path(__file__).with_name(f"{revision}_{part}.sql").read_text(encoding="utf-8")
        # DDL, unlike text(), does not take a colon for a parameter.
        op.execute(sa.DDL(text.strip().removesuffix(";").replace("%", "%%")))  # type: ignore[no-untyped-call]
