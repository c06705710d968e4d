"""`bgops run --dry-run`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bgops.cli import output
from bgops.cli.arguments import connect
from bgops.cli.locks import retry_while_locked
from bgops.config import Database
from bgops.options import Options
from bgops.text import one_line, plural
from bgops.units import format_duration, format_size

if TYPE_CHECKING:
    from bgops.dry_run.findings import Findings, RowChange
    from bgops.planning.requests import Request, Script
    from bgops.steps.protocol import Code

_WIDEST_VALUE = 60
_NOT_TAKEN_BACK = (
    "A rollback does not take back values drawn from sequences, or what triggers and handlers do outside the database. "
    "Only the rows that were tried are known not to fail."
)


def dry_run(
    request: "Request | Script",
    options: Options,
    databases: Sequence[Database],
    code: "Code",
    *,
    sample: int,
    as_json: bool,
    several: bool,
) -> int:
    from bgops.api import dry_run as run

    def try_in(database: Database) -> tuple["Findings", list[str]]:
        with connect(database, installed=False) as connection:
            prepared = retry_while_locked(
                connection, lambda: run.prepare(connection, request, options, database), only_looks=True
            )
            return run.run(connection, prepared, code, sample), prepared.warnings

    found = {database.name: try_in(database) for database in databases}
    output.warn(dict.fromkeys(warning for _, warnings in found.values() for warning in warnings))
    if as_json:
        whole = [_as_json(name, findings, sample) for name, (findings, _) in found.items()]
        output.say_json(whole if several else whole[0])
    else:
        for name, (findings, _) in found.items():
            output.say("\n\n".join(_sections(f" in {name}" if several else "", findings, sample)))
    return output.NOT_DONE if any(findings.errors for findings, _ in found.values()) else 0


def _as_json(database: str, findings: "Findings", sample: int) -> dict[str, Any]:
    def whole(value: float | None) -> int | None:
        return None if value is None else round(value)

    return {
        "database": database,
        "sample": [vars(change) for change in findings.sample(sample)],
        "errors": [dataclasses.asdict(error) for error in findings.errors],
        "estimated_rows_changed": whole(findings.rows_changed),
        "estimated_share": _share(findings),
        "estimated_seconds": findings.seconds and round(findings.seconds, 2),
        "estimated_wal_bytes": whole(findings.wal_bytes),
        "estimated_growth_bytes": whole(findings.growth_bytes),
        "not_estimated": findings.unknown,
    }


def _share(findings: "Findings") -> float | None:
    if findings.rows_changed is None or not findings.table_rows:
        return None
    return min(findings.rows_changed / findings.table_rows, 1.0)


def _sections(where: str, findings: "Findings", sample: int) -> Iterator[str]:
    from bgops.db.keys import format_key

    def about(value: float | None, text: Callable[[float], str]) -> str:
        return "unknown" if value is None else f"about {text(value)}" if value else "none"

    yield f"Dry run{where}: {plural(findings.batches, 'batch')} tried and rolled back. Nothing was changed or queued."
    if rows := [row for change in findings.sample(sample) for row in _lines(change)]:
        yield output.table(["TABLE", "KEY", "COLUMN", "BEFORE", "AFTER"], rows)
    if findings.errors:
        errors = ([e.table, format_key(e.key) if e.key else "", e.sqlstate, e.error] for e in findings.errors)
        yield output.table(["TABLE", "BAD KEY", "SQLSTATE", "ERROR"], errors)
    share = f", which is {100 * fraction:.3g}% of the table" if (fraction := _share(findings)) else ""
    others = ", ".join(f"{branch.rows:,} in {branch.table}" for branch in findings.tables[1:] if branch.rows)
    yield output.facts(
        [
            ("Rows changed", about(findings.rows_changed, lambda rows: f"{round(rows):,}") + share),
            ("With them", others),
            ("Time", about(findings.seconds, lambda seconds: format_duration(max(round(seconds), 1)))),
            ("WAL", about(findings.wal_bytes, format_size)),
            ("Growth", about(findings.growth_bytes, lambda size: f"{format_size(size)}, until a vacuum")),
            *(("Not known", note) for note in findings.unknown),
            ("Note", _NOT_TAKEN_BACK),
        ]
    )


def _lines(change: "RowChange") -> Iterator[list[str]]:
    """An updated row has a line for each column that differs. Any other has one line."""
    from bgops.db.keys import format_key

    def cell(value: str | None) -> str:
        return "NULL" if value is None else one_line(value, _WIDEST_VALUE) or "''"

    named = [change.table, format_key([str(part) for part in change.key]) if change.key else ""]
    if change.before is None or change.after is None:
        row = one_line(
            ", ".join(
                f"{name}={cell(value)}" for name, value in (change.before or change.after or {}).items()
            ),
            100,
        )
        yield [*named, "", *(("(no row)", row) if change.before is None else (row, "(deleted)"))]
        return
    differing = [name for name in change.before if change.before[name] != change.after[name]]
    for name in differing or change.before:
        yield [
            *named,
            name,
            cell(change.before[name]),
            cell(change.after[name]) if differing else "(the same)",
        ]
        named = ["", ""]
