"""The bgops schema."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    # "functions" ends by revoking every function from PUBLIC, so it must follow "batches".
    for part in ("tables", "batches", "functions", "views"):
        text = Path(__file__).with_name(f"{revision}_{part}.sql").read_text(encoding="utf-8")
        # DDL, unlike text(), takes no colon for a parameter.
        op.execute(sa.DDL(text.strip().removesuffix(";").replace("%", "%%")))  # type: ignore[no-untyped-call]
    # The installing role's default privileges may have granted these.
    for objects in ("SCHEMA", "ALL TABLES IN SCHEMA", "ALL SEQUENCES IN SCHEMA"):
        op.execute(f"REVOKE ALL ON {objects} bgops FROM PUBLIC")
