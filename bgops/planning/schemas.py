"""What `--schemas` must make sure of, so that no step works on another tenant's table or on a shared one."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from bgops.db.catalog import Table
from bgops.db.session import Session
from bgops.errors import InvalidOption, InvalidStatement


def matching(session: Session, pattern: str) -> list[str]:
    if found := [name for name in session.value("catalog.schemas") if fnmatchcase(name, pattern)]:
        return found
    raise InvalidOption(
        f"--schemas {pattern} matches no schema; write a pattern such as 'tenant_*', in quotes so that the shell "
        "leaves it alone"
    )


def require_within(table: Table, schema: str | None) -> None:
    if schema not in (None, table.schema):
        raise InvalidStatement(
            f"it would write {table.schema}.{table.name}, which is not in that schema, and would do so again for "
            "other schemas; name the table without a schema, and narrow --schemas to the schemas that have it"
        )


def require_alike(
    session: Session, schemas: Sequence[str], tables: Collection[str], functions: Collection[str]
) -> None:
    """A name must be found in every schema or in none. Otherwise it would fall through to a shared one for some."""
    values = {"schemas": schemas, "tables": sorted(tables), "functions": sorted(functions)}
    if row := session.row("steps.lacking_schemas", **values):
        raise InvalidStatement(
            f"the schema {row['has_it']} has the {row['kind']} {row['name']}, but {row['lacks_it']} does not, so it "
            "would use another schema's; narrow --schemas to those that have it, or write the name with its schema"
        )
