"""Checks a database's work: recurring entries, registries, reconcilers and unfinished operations."""

from bgops.check.findings import Level, Report
from bgops.config import Database
from bgops.db.catalog import find_table
from bgops.db.quoting import identifier, set_local
from bgops.db.session import BOOKKEEPING, Connection
from bgops.errors import Refused
from bgops.pacing import pacer
from bgops.pacing.protocol import Review
from bgops.planning import recurring, starting
from bgops.planning.imported import Imported
from bgops.reconciler import definition as reconcilers
from bgops.reconciler import refresher
from bgops.reconciler.fitting import fit
from bgops.registry import definition as registries
from bgops.registry import table as registry_table
from bgops.registry.spec import RegistrySpec
from bgops.statuses import Status
from bgops.store import operations
from bgops.store.operations import Record

# The first plan loads the parser while its transaction is open.
_SETTINGS = {**BOOKKEEPING, "idle_in_transaction_session_timeout": "15s"}


def check_recurring(report: Report, connection: Connection, database: Database, imported: Imported) -> None:
    for entry in database.recurring:
        with (
            report.about(f"recurring {entry.name}") as warnings,
            connection.transaction(_SETTINGS),
            connection.rolled_back(),
        ):
            warnings.extend(recurring.check(connection, entry, imported, database))


def check_services(report: Report, connection: Connection, imported: Imported) -> None:
    for name, registry in imported.registries.items():
        with report.about(f"registry {name}"), connection.transaction(_SETTINGS, read_only=True):
            _require_registry(connection, registries.spec_of(registry))
    for name, reconciler in imported.reconcilers.items():
        with (
            report.about(f"reconciler {name}"),
            connection.transaction(refresher.SETTINGS, _SETTINGS, read_only=True),
        ):
            fit(connection, reconcilers.spec_of(reconciler))


def _require_registry(connection: Connection, registry: RegistrySpec) -> None:
    registry.require_sync()
    table, _ = registry_table.require(connection, registry.table, registry.key_type)
    rights = connection.one("check.missing_table_rights", table=table.oid)
    if rights["missing"]:
        raise Refused(
            f"this role lacks rights on {table.label}; have its owner run: "
            f"GRANT {rights['missing']} ON {table.label} TO {rights['role']}"
        )
    if registry.source:
        *parts, column = registry.source
        connection.run(f"EXPLAIN SELECT {identifier(column)} FROM {identifier(*parts)}")
    for followed in registry.followed:
        events = find_table(connection, followed.table)
        columns = f"{identifier(followed.id)}, {identifier(followed.key)}"
        connection.run(f"EXPLAIN SELECT {columns} FROM {identifier(events.schema, events.name)}")


def check_operations(report: Report, connection: Connection, database: Database, imported: Imported) -> None:
    records: list[Record] = []
    with report.about("queue"), connection.transaction(read_only=True):
        records = [operations.load(connection, row["id"]) for row in connection.rows("check.unfinished")]
    for record in records:
        # No runner takes an operation that has failed, so nothing more goes wrong until someone retries it.
        worst = Level.WARNING if record.status is Status.FAILED else Level.FAILURE
        with (
            report.about(f"operation {record.id}", worst) as warnings,
            connection.transaction(_SETTINGS, read_only=True),
        ):
            _require_workable(connection, record, imported)
            if record.status is Status.FAILED:
                warnings.append(f"it has failed; to see why, run: bgops show {record.id}")
            pacing = pacer.effective(record.defaults, database.defaults, record.options)
            given = Review(connection, pacing, database, record.relation, record.table_name)
            try:
                warnings.extend(pacer.review(given))
            except Refused as refusal:
                # Once work is queued, a runner that cannot honour an option warns and goes on, where `enqueue` refuses.
                warnings.append(str(refusal))


def _require_workable(connection: Connection, record: Record, imported: Imported) -> None:
    if record.requires and record.requires not in imported.code:
        raise Refused(
            f"it needs {record.requires}, which is not imported; name its module with --import, or in imports"
        )
    connection.run(set_local(record.settings))
    if (step := starting.as_it_would_start(connection, record)) is None:
        return
    if why := step.incompatibility(imported.code):
        raise Refused(why)
    step.require_runnable(connection)
