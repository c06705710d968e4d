"""Goes through the imports and each database. A failure in one part does not keep the others from being checked."""

from collections.abc import Iterator, Sequence

from bgops.check import keys, server, work
from bgops.check.findings import Finding, Report
from bgops.config import Config, Database
from bgops.db.session import Connection
from bgops.errors import InvalidOption
from bgops.planning.imported import Imported, attributes


def findings(config: Config, name: str | None, url: str | None, modules: Sequence[str]) -> Iterator[Finding]:
    """`name` and `url` are `--database` and `--url`. It raises only if those are wrong."""
    names = [database.name for database in config.databases]
    if url is not None or name not in (None, *names):
        names = [config.select(name, url)[0].name]
    elif name is not None:
        names = [name]

    report = Report()
    imported = _import(report, modules)
    if config.notify:
        with report.about("notify"):
            config.notify.address()
    yield from report.findings
    for each in names:
        report, connection = Report(each), None
        with report.about("connection"):
            # Each is selected alone, as the variable in another's URL may not be set.
            (database,) = config.select(each if url is None else name, url)
            connection = Connection(database.url or "")
        if connection:
            with connection:
                _check(report, connection, database, imported.within(database))
        yield from report.findings


def _import(report: Report, modules: Sequence[str]) -> Imported:
    objects: list[object] = []
    imported = Imported()
    for module in dict.fromkeys(modules):
        with report.about(f"import {module}"):
            try:
                found = [*objects, *attributes([module])]
            except SystemExit:
                raise InvalidOption(
                    f"{module} exits when it is imported; move that into a function"
                ) from None
            imported, objects = Imported.of(found), found
    return imported


def _check(report: Report, connection: Connection, database: Database, imported: Imported) -> None:
    server.check_primary(report, connection)
    is_installed = server.check_schema(report, connection)
    server.check_replica(report, database)
    server.check_health(report, connection, database)
    keys.check_keys(report, connection)
    work.check_recurring(report, connection, database, imported)
    work.check_services(report, connection, imported)
    if is_installed and database.notify:
        server.check_notifications(report, connection)
    if is_installed:
        work.check_operations(report, connection, database, imported)
