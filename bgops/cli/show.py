"""`bgops show`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from bgops.cli import output
from bgops.cli.arguments import Target, connect, connecting_to_several, json_flag, operation_argument
from bgops.cli.output import timestamp
from bgops.text import one_line
from bgops.units import format_size

if TYPE_CHECKING:
    from bgops.store.reports import Operation

_MOST_BAD_ROWS = 100


@click.command()
@operation_argument
@json_flag
@connecting_to_several
def show(target: Target, reference: str, as_json: bool) -> None:
    """Show one operation: its state, what it wrote, its bad keys and its history."""
    from bgops.api.status import refused_entries
    from bgops.planning import kinds
    from bgops.store import jobs, operations, overview, reports

    found = []
    for database, number in target.operations(reference):
        with connect(database) as connection:
            operation = reports.report(connection, number, database.name)
            record = operations.load(connection, number)
            has_stopped = record.kind and operation.status in ("failed", "cancelled")
            left = kinds.load(record).keys_left(connection) if has_stopped else []
            canary = jobs.canary_keys(connection, record) if record.paused_by == "canary" else []
            undo = overview.circumstances(connection, [number]).get(number, {}).get("undo_status")
            found.append((operation, reports.history(connection, number), left, canary, undo))
            refused = [
                each for each in refused_entries(connection, database) if each["operation_id"] == number
            ]
            output.warn([output.refused_entry(each, database.name) for each in refused])
    if as_json:
        whole = [
            dataclasses.asdict(each) | {"history": history, "keys_left": left, "canary_keys": canary}
            for each, history, left, canary, _ in found
        ]
        output.say_json(whole if target.several else whole[0])
    else:
        output.say("\n\n".join(section for each in found for section in _sections(*each)))


def _saved(operation: "Operation") -> str | None:
    if operation.undo_bytes is None:
        return None
    until = (
        f"until {timestamp(operation.undo_until)}"
        if operation.undo_until
        else "until some time after it ends"
    )
    return f"{format_size(operation.undo_bytes)}, kept {until}"


def _sections(
    operation: "Operation",
    history: Sequence[Mapping[str, Any]],
    left: Sequence[str],
    canary: Sequence[str],
    undo_status: str | None,
) -> Iterator[str]:
    from bgops.db.keys import format_key

    rate = operation.rows_per_second and f"{operation.rows_per_second:,.0f} rows/s"
    yield output.facts(
        [
            ("Operation", f"{operation.database}:{operation.id}"),
            ("Name", operation.name),
            ("Table", not operation.steps and operation.table),
            ("Method", operation.method),
            ("Queued", f"{timestamp(operation.created_at)} by {operation.queued_by or 'an unknown user'}"),
            ("Staged at", timestamp(operation.snapshot_at)),
            ("Ended", timestamp(operation.finished_at)),
            ("Status", operation.status),
            ("Why", not operation.error and operation.waiting_for),
            ("Progress", ", ".join(filter(None, [output.percent(operation), rate or None]))),
            ("Duty cycle", operation.duty_cycle and f"{operation.duty_cycle:.0%}"),
            ("Time left", output.time_left(operation)),
            ("Rows", output.counts(operation)),
            ("Options", ", ".join(f"{name} = {text}" for name, text in operation.options.items())),
            ("Saved rows", _saved(operation)),
            (
                "Undone by" if undo_status in (None, "finished") else "Undo",
                operation.undone_by
                and f"operation {operation.undone_by}, which is {undo_status or 'finished'}",
            ),
            ("Canary keys", ", ".join(canary)),
            ("Error", operation.error),
            ("Work", not operation.steps and (operation.statement or "(erased, as its retention has ended)")),
            ("Keys left", "\nOR ".join(left)),
        ]
    )
    if operation.steps:
        steps = (
            [
                str(number),
                str(step.get("line") or ""),
                step.get("kind", "batches"),
                step["table"] or "",
                step["status"],
                f"{step['rows_changed']:,}",
                one_line(step["statement"], 100),
            ]
            for number, step in enumerate(operation.steps, 1)
        )
        yield output.table(
            ["STEP", "LINE", "KIND", "TABLE", "STATUS", "CHANGED", "STATEMENT"], steps, right=(0, 1, 5)
        )
    if operation.tables and operation.rows_written:
        yield output.tables_written(operation)
    if shown := operation.bad_rows[:_MOST_BAD_ROWS]:
        is_elsewhere = any(row.get("table", operation.table) != operation.table for row in shown)
        bad = (
            [
                format_key(row["key"]),
                row["sqlstate"],
                *([row.get("table", "")] if is_elsewhere else []),
                row["error"],
            ]
            for row in shown
        )
        yield output.table(["BAD KEY", "SQLSTATE", *(["TABLE"] if is_elsewhere else []), "ERROR"], bad)
        if more := len(operation.bad_rows) - len(shown):
            yield f"and {more:,} more, which --json lists"
    if history:
        events = ([timestamp(e["at"]), e["event"], e["actor"], e["detail"] or ""] for e in history)
        yield output.table(["WHEN", "WHAT", "WHO", "WHY"], events)


COMMANDS = [show]
