"""`bgops plan`."""

from typing import Any

import click

from bgops.cli import output
from bgops.cli.arguments import Target, connect, connecting, json_flag, read_work, work_options
from bgops.cli.help import GroupedCommand


@click.command(cls=GroupedCommand)
@work_options
@json_flag
@connecting
def plan(target: Target, as_json: bool, **given: Any) -> None:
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

    walker, span = made.step.walker, made.span
    if as_json:
        output.say_json(
            {
                "database": database.name,
                "table": made.table.label,
                "key": walker.names,
                "index": walker.index,
                "bounds": span and {"first": span.low, "last": span.high},
                "estimated_rows": made.rows,
                "estimated_matches": matching,
                "estimated_batches": made.batches,
                "batch_sql": made.first_batch,
                "explain": explained,
                "warnings": made.warnings,
            }
        )
        return
    size = made.pacing.batch_size
    sized = f"{size:,} rows" if size else f"{planning.TYPICAL_BATCH:,} rows (the size is adjusted as it runs)"
    matches = "" if matching is None else f", of which about {min(matching, made.rows):,} match"
    output.say(
        output.facts(
            [
                ("Table", made.table.label),
                ("Key", f"{format_key(walker.names)}, by the index {walker.index}"),
                (
                    "Bounds",
                    f"{format_key(span.low)} to {format_key(span.high)}"
                    if span
                    else "none: no row is in range",
                ),
                ("Narrowed by", " AND ".join(walker.bounding)),
                ("Rows", span and f"about {made.rows:,} to examine{matches}"),
                ("Batches", span and f"about {made.batches:,} of {sized}"),
                ("Batch SQL", ";\n".join(text.strip() for text in made.first_batch)),
                ("EXPLAIN", "\n".join(explained)),
                *(("Warning", warning) for warning in made.warnings),
            ]
        )
    )


COMMANDS = [plan]
