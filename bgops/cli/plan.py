"""`bgops plan`."""

from typing import Any

import click

from bgops.cli import output
from bgops.cli.arguments import Target, connect, connecting, json_flag, read_work, work_options


@click.command()
@work_options
@json_flag
@connecting
def plan(target: Target, as_json: bool, **given: Any) -> None:
    """Show how a statement would be run, and write nothing."""
    from bgops.cli.queue import patiently
    from bgops.engine import planning
    from bgops.keys.walk import show

    request, options, database = read_work(target, given)
    with connect(database, installed=False) as connection:

        def look() -> tuple[planning.Plan, list[str], int | None]:
            settings = planning.enter(connection, options)
            made = planning.make(connection, request.locate(connection, options), settings, options, database)
            return made, planning.explain(connection, made), planning.matching_rows(connection, made)

        made, explained, matching = patiently(connection, look, read_only=True)

    walk, span = made.prepared.walk, made.span
    if as_json:
        output.say_json(
            {
                "database": database.name,
                "table": made.subject.table.label,
                "key": walk.names,
                "index": walk.index,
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
    sized = f"{size:,} rows" if size else f"{planning.TYPICAL_BATCH:,} rows (they will size themselves)"
    matches = "" if matching is None else f", of which about {min(matching, made.rows):,} match"
    output.say(
        output.facts(
            [
                ("Table", made.subject.table.label),
                ("Key", f"{show(tuple(walk.names))}, by the index {walk.index}"),
                ("Bounds", f"{show(span.low)} to {show(span.high)}" if span else "none: no row is in range"),
                ("Narrowed by", " AND ".join(walk.bounding)),
                ("Rows", span and f"about {made.rows:,} to examine{matches}"),
                ("Batches", span and f"about {made.batches:,} of {sized}"),
                ("Batch SQL", ";\n".join(text.strip() for text in made.first_batch)),
                ("EXPLAIN", "\n".join(explained)),
                *(("Warning", warning) for warning in made.warnings),
            ]
        )
    )


COMMANDS = [plan]
