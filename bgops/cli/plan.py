"""`bgops plan`."""

from typing import Any

import click

from bgops.cli import output
from bgops.cli.arguments import Target, connect, connecting, json_flag, read_work, work_options
from bgops.cli.help import GroupedCommand

_MOST_LINES, _MOST_CHARACTERS = 8, 1200


@click.command(cls=GroupedCommand)
@work_options
@click.option("--explain", "in_full", is_flag=True, help="Print long SQL and query plans in full.")
@json_flag
@connecting
def plan(target: Target, in_full: bool, as_json: bool, **given: Any) -> None:
    """Show how a statement would be run, without changing anything."""
    from bgops.cli.queue import retry_while_locked
    from bgops.db.keys import format_key
    from bgops.planning import plan as planning

    request, options, database = read_work(target, given)
    with connect(database, installed=False) as connection:

        def look() -> tuple[planning.Plan, list[str], int | None]:
            settings = planning.enter(connection, options)
            made = planning.make(connection, request.locate(connection, options), settings, options, database)
            return made, planning.explain(connection, made), planning.matching_rows(connection, made)

        made, explained, matching = retry_while_locked(connection, look, read_only=True)

    walker, span = made.step.walker, None if made.listing else made.span
    if as_json:
        output.say_json(
            {
                "database": database.name,
                "table": made.table.label,
                "method": made.step.method,
                "reason": made.compiled.reason,
                "key": [column.name for column in walker.columns],
                "index": walker.index or None,
                "bounds": span and {"first": span.low, "last": span.high},
                "estimated_rows": made.rows,
                "estimated_matches": matching,
                "estimated_batches": made.batches,
                "staging_sql": made.listing,
                "batch_sql": made.first_batch,
                "explain": explained,
                "warnings": made.warnings,
            }
        )
        return
    size = made.pacing.batch_size
    sized = f"{size:,} rows" if size else f"{planning.TYPICAL_BATCH:,} rows (the size is adjusted as it runs)"
    matches = (
        "" if matching is None or made.listing else f", of which about {min(matching, made.rows):,} match"
    )
    bounds = f"{format_key(span.low)} to {format_key(span.high)}" if span else "none: no row is in range"
    summary = [
        ("Table", made.table.label),
        ("Method", f"{made.step.method}, because {made.compiled.reason}"),
        ("Reads", made.compiled.reads),
        ("Rows", made.span and f"about {made.rows:,} to {'stage' if made.listing else 'examine'}{matches}"),
        ("Batches", made.span and f"about {made.batches:,} of {sized}"),
        *(("Warning", warning) for warning in made.warnings),
    ]
    details = [
        ("Key", walker.index and f"{format_key(walker.names)}, by the index {walker.index}"),
        ("Bounds", not made.listing and bounds),
        ("Narrowed by", " AND ".join(walker.bounding)),
        ("Staging SQL", made.listing),
        ("Batch SQL", ";\n".join(text.strip() for text in made.first_batch)),
        ("EXPLAIN", "\n".join(explained)),
    ]
    shown = [(label, value if in_full else _shortened(str(value or ""))) for label, value in details]
    output.say(f"{output.facts(summary)}\n\n{output.facts(shown)}")


def _shortened(text: str) -> str:
    short = "\n".join(text[:_MOST_CHARACTERS].splitlines()[:_MOST_LINES])
    return text if short == text else f"{short}\n... (--explain shows the rest)"


COMMANDS = [plan]
